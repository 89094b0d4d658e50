import numpy as np
import pytest
from safetensors.numpy import load_file

import ckptfs
from tests.support import cli, runs

LAYOUTS = pytest.mark.parametrize("layout", ["epoch_{}.safetensors", "checkpoint-{}/model.safetensors"])


def run_of(directory, layout, *steps):
    for step in steps:
        runs.safetensors_at(directory, layout.format(step), value=step)
    return directory


@LAYOUTS
def test_a_directory_means_the_step_that_steps_calls_latest_and_says_so(tmp_path, layout):
    run = run_of(tmp_path / "run", layout, 100, 9, 20)
    runs.safetensors_at(run, "best" + layout.partition("}")[2])
    (run / "train.log").write_text("loss 0.1")
    (latest,) = (row for row in runs.steps(run).values() if row["latest"])
    with ckptfs.open(run) as checkpoint:
        assert checkpoint["w"][0] == latest["step"] == 100
    assert layout.format(100) in cli.run("zero", run, "w").err
    cli.ok("commit", run)
    assert [load_file(run / layout.format(step))["w"][0] for step in (9, 20, 100)] == [9, 20, 0]


@LAYOUTS
def test_a_half_written_step_is_passed_over_by_name(tmp_path, layout):
    last = run_of(tmp_path, layout, 1, 2, 3) / layout.format(3)
    last.write_bytes(last.read_bytes()[:-4])
    using, remark = cli.run("tensors", tmp_path).err.splitlines()
    assert using.endswith(layout.format(2)) and remark.endswith(layout.format(3).partition("/")[0])


@LAYOUTS
def test_edits_staged_on_an_earlier_step_are_not_hidden(tmp_path, layout):
    cli.ok("zero", run_of(tmp_path, layout, 1, 2), "w")
    error = cli.fails("commit", run_of(tmp_path, layout, 3))
    assert f"latest step is {layout.format(3)}, but edits are staged on {tmp_path / layout.format(2)}" in error


@pytest.mark.parametrize(
    "names", [("G_1", "G_2", "D_2"), ("epoch_1", "epoch_2", "last"), ("rank_0", "rank_1"), ("run-1/m", "run-2/m")]
)
def test_nothing_is_guessed_among_what_is_not_one_series(tmp_path, names):
    runs.safetensors_at(tmp_path, *(f"{name}.safetensors" for name in names))
    assert "Name " in cli.fails("tensors", tmp_path)


def test_a_final_model_beside_the_steps_comes_first(tmp_path):
    runs.safetensors_at(run_of(tmp_path, "checkpoint-{}/model.safetensors", 5), "model.safetensors", value=7)
    with ckptfs.open(tmp_path) as checkpoint:
        assert np.all(checkpoint["w"] == 7)
