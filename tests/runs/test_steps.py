import os
import shutil

import numpy as np
import pytest

import ckptfs
from tests.support import cli, runs, staging, tf_oracle


def numbers(directory, *flags):
    return {name: row["step"] for name, row in runs.steps(directory, *flags).items()}


def having(directory, field):
    return [name for name, row in runs.steps(directory).items() if row[field]]


def test_a_managers_steps_sort_as_numbers_with_its_times_and_their_sizes(tmp_path):
    rows = runs.steps(runs.managed(tmp_path, 0, 9, 10, 100))
    assert list(rows) == ["ckpt-0", "ckpt-9", "ckpt-10", "ckpt-100"]
    assert [row["time"] for row in rows.values()] == list(runs.state_of(tmp_path).all_model_checkpoint_timestamps)
    assert rows["ckpt-9"]["bytes"] == sum(path.stat().st_size for path in tmp_path.glob("ckpt-9.*"))
    assert having(tmp_path, "latest") == ["ckpt-100"]
    assert ckptfs.steps(tmp_path) == list(rows.values())


def test_the_latest_is_the_one_that_tensorflow_resumes_from(tmp_path):
    runs.managed(tmp_path, 50, 20)
    tf_oracle.save(tmp_path / "ckpt-90", {"w": [1.0]})
    assert having(tmp_path, "latest") == [f"ckpt-{runs.resumed_step(tmp_path)}"] == ["ckpt-20"]
    assert having(tmp_path, "listed") == ["ckpt-20", "ckpt-50"]
    assert cli.ok("steps", tmp_path).splitlines()[-1].endswith("not listed")


@pytest.mark.parametrize("options", [{}, {"write_version": 1}, {"write_version": 1, "sharded": True}])
def test_all_files_of_a_tf1_step_are_one_step(tmp_path, options):
    rows = runs.steps(runs.saved_by_tf1(tmp_path, 2, 10, **options))
    assert [(name, row["listed"], row["incomplete"]) for name, row in rows.items()] == [
        ("model.ckpt-2", True, False),
        ("model.ckpt-10", True, False),
    ]
    assert sum(row["bytes"] for row in rows.values()) == sum(path.stat().st_size for path in tmp_path.glob("model*"))


def test_each_way_of_being_half_written_is_incomplete(tmp_path):
    runs.managed(tmp_path, 1, 2, 3, 4, 5)
    (tmp_path / "ckpt-2.index").unlink()
    (tmp_path / "ckpt-3.data-00000-of-00001").unlink()
    os.truncate(tmp_path / "ckpt-4.index", 30)
    os.truncate(tmp_path / "ckpt-5.data-00000-of-00001", 10)
    (tmp_path / "ckpt-6_temp").mkdir()
    (tmp_path / "ckpt-7.data-00000-of-00001.tempstate123").touch()
    assert having(tmp_path, "incomplete") == [f"ckpt-{step}" for step in range(2, 8)]
    assert having(tmp_path, "latest") == ["ckpt-1"]


def test_staged_edits_are_shown(tmp_path):
    runs.managed(tmp_path, 1, 2)
    staging.stage(tmp_path / "ckpt-1", put={"w": np.zeros(3, "f4")})
    assert having(tmp_path, "staged") == ["ckpt-1"]


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("model-100.safetensors", 100),
        ("epoch_3.safetensors", 3),
        ("weights.05-0.23.safetensors", 5),
        ("epoch=2-step=400.safetensors", 400),
        ("checkpoint12.safetensors", 12),
        ("snapshot_7", 7),
        ("resnet50.safetensors", None),
        ("best-0.93.safetensors", None),
        ("mp_rank_01.safetensors", None),
    ],
)
def test_a_number_is_read_from_the_usual_names(tmp_path, name, number):
    assert numbers(runs.safetensors_at(tmp_path, name)) == {name: number}


def test_a_pattern_reads_other_names(tmp_path):
    runs.safetensors_at(tmp_path, "a9x20k.safetensors", "a1x100k.safetensors", "best.safetensors")
    assert list(numbers(tmp_path, "--step-pattern", r"x(\d+)k").values()) == [20, 100, None]
    assert "not a regular expression" in cli.fails("steps", tmp_path, "--step-pattern", "(")
    assert "not a number" in cli.fails("steps", tmp_path, "--step-pattern", r"x\d+")
    assert "matches no step" in cli.fails("steps", tmp_path, "--step-pattern", r"z(\d+)")


def test_files_of_pytorch_are_steps_and_other_files_are_not(tmp_path):
    import torch

    for name in ("epoch_1.pt", "epoch_2.ckpt", "epoch_3.pt", "model-00001-of-00002.bin"):
        torch.save({"w": torch.zeros(3)}, tmp_path / name)
    os.truncate(tmp_path / "epoch_3.pt", 200)
    (tmp_path / "epoch_4.pt").touch()
    (tmp_path / "tokens_5.bin").write_bytes(bytes(range(100)))
    shutil.copy(tmp_path / "epoch_1.pt", tmp_path / "epoch_6.pt.tmp")
    np.savez(tmp_path / "samples_7.npz", x=[1])
    assert list(numbers(tmp_path).values()) == [1, 2, 3, 4]
    assert having(tmp_path, "incomplete") == ["epoch_3.pt", "epoch_4.pt"]


def test_a_sharded_set_is_one_step(tmp_path):
    for step in (1, 2):
        ckptfs.create(tmp_path / f"m-{step}.safetensors", {"a": np.ones(9), "b": np.ones(9)}, max_shard_size=80)
    (tmp_path / "m-2.safetensors.index.json").unlink()
    assert numbers(tmp_path) == {"m-1.safetensors": 1, "m-2.safetensors": 2}
    assert having(tmp_path, "incomplete") == ["m-2.safetensors"]


def test_a_directory_is_a_step_only_if_its_name_and_contents_say_so(tmp_path):
    steps = ["checkpoint-500/model", "checkpoint-1000/net", "checkpoint-1000/optimizer", "best/model"]
    others = ["checkpoint-500.bak/model", "tmp-checkpoint-1500/model", "7/m-1", "7/m-2", "run-3/model"]
    runs.safetensors_at(tmp_path, *(name + ".safetensors" for name in steps + others))
    (tmp_path / "checkpoint-2000").mkdir()
    (tmp_path / "logs").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    expected = {"checkpoint-500": 500, "checkpoint-1000": 1000, "checkpoint-2000": 2000, "best": None, "run-3": None}
    assert numbers(tmp_path) == expected
    assert having(tmp_path, "incomplete") == ["checkpoint-2000"]
    assert runs.steps(tmp_path)["checkpoint-1000"]["path"].endswith("net.safetensors")


def test_what_is_not_a_run_is_refused_with_the_way_out(tmp_path):
    run = runs.managed(tmp_path / "run", 1)
    assert "Name one below it: run" in cli.fails("steps", tmp_path)
    assert f"Name {run}" in cli.fails("steps", run / "ckpt-1")
    assert "no such directory" in cli.fails("steps", tmp_path / "absent")


def test_the_real_runs(corpus):
    assert list(numbers(corpus("tf1-estimator-three-steps")).values()) == [0, 999, 1000]
    assert numbers(corpus("savedmodel-tf1-two-versions")) == {"00000123": 123, "00000124": 124}
    assert having(corpus("broken-missing-shard-bf16"), "incomplete") == ["model.ckpt-0"]


def test_tracking_gives_norm_and_distances_and_the_first_nan(tmp_path):
    chance = np.random.default_rng(0)
    values = {step: chance.normal(size=200_000).astype("f4") for step in (1, 2, 10, 11, 12)}
    values[11][-1] = values[12][0] = np.nan
    for step, value in values.items():
        tf_oracle.save(tmp_path / f"m-{step}", {"a/w": value, "s": b"text"})
    tf_oracle.save(tmp_path / "m-0", {"other": [1.0]})
    tracked = cli.data("steps", tmp_path, "--track", "a/w", "-o", tmp_path / "w.png")
    absent, _, _, tenth, broken, _ = tracked["steps"]
    wide = {step: value.astype("f8") for step, value in values.items()}
    expected = [np.linalg.norm(wide[10] - other) for other in (0, wide[2], wide[1])]
    assert [tenth["norm"], tenth["change"], tenth["drift"]] == pytest.approx(expected, rel=1e-12)
    assert (tracked["first_nan"], broken["nan"], broken["norm"]) == ("m-11", 1, None)
    assert absent["problem"] == "no such tensor"
    assert (tmp_path / "w.png").read_bytes().startswith(b"\x89PNG")
    assert "Did you mean a/w" in cli.fails("steps", tmp_path, "--track", "a/ww")
    assert "no numbers" in cli.fails("steps", tmp_path, "--track", "s")


def test_tracking_goes_on_past_damage_and_a_change_of_dtype_or_shape(tmp_path):
    values = [np.ones(4, "f2"), np.full(4, 3, "f8"), np.ones(4, "f4"), np.ones(9, "f4")]
    for step, value in enumerate(values):
        tf_oracle.save(tmp_path / f"m-{step}", {"w": value})
    (tmp_path / "m-2.data-00000-of-00001").write_bytes(bytes(16))
    rows = cli.data("steps", tmp_path, "--track", "w")["steps"]
    assert [(row["norm"], row["change"]) for row in rows] == [(2, None), (6, 4), (None, None), (3, None)]
    assert "checksum" in rows[2]["problem"]
