import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckptfs
from ckptfs.runs.average import mean
from ckptfs.tensors.arrays import from_array
from tests.support import cli, runs, staging, tf_oracle


def saved(directory, *contents):
    return [tf_oracle.save(directory / f"m-{step}", tensors) for step, tensors in enumerate(contents, 9)]


def averaged(tmp_path, *words):
    cli.ok("average", *words, "--to", tmp_path / "out/mean", "--overwrite")
    return tf_oracle.load(tmp_path / "out/mean")


def test_floats_are_averaged_in_float64_and_the_rest_is_the_newests(tmp_path):
    chance = np.random.default_rng(0)
    floats = {"half": "f2", "single": "f4", "brain": ml_dtypes.bfloat16, "complex": "c8"}
    contents = [
        {name: (chance.normal(size=300_000) * 1e4).astype(dtype) for name, dtype in floats.items()}
        | {"step": np.int64(step), "flag": np.bool_(step == 3), "note": b"%d" % step, "empty": np.zeros(0, "f4")}
        for step in range(4)
    ]
    contents[0]["complex"] *= 1j
    first, second, third, newest = saved(tmp_path, *contents)
    expected = contents[3] | {
        name: np.mean([tensors[name].astype("c16" if dtype == "c8" else "f8") for tensors in contents], 0).astype(dtype)
        for name, dtype in floats.items()
    }
    assert tf_oracle.bits(averaged(tmp_path, second, newest, third, first)) == tf_oracle.bits(expected)


def test_float64_neither_overflows_nor_moves_when_frozen(tmp_path):
    inputs = saved(tmp_path, *({"w": np.array([0.1, -0.0, np.inf, large])} for large in (1.5e308, 1.6e308, 1.7e308)))
    result = averaged(tmp_path, *inputs)["w"]
    assert result[:3].tobytes() == np.array([0.1, -0.0, np.inf]).tobytes()
    assert result[3] == pytest.approx(1.6e308)


def test_weights_follow_the_order_given_and_a_zero_leaves_a_nan_out(tmp_path):
    inputs = saved(tmp_path, {"w": [np.nan]}, {"w": [4.0]}, {"w": [8.0]})
    assert averaged(tmp_path, *reversed(inputs), "--weights", "1,3,0")["w"] == [5]
    assert averaged(tmp_path, tmp_path, "--last", 2, "--weights", "1,3")["w"] == [7]
    for weights in ("1,2", "1,2,x", "1,-1,1", "0,0,0", "1,nan,1", "1,inf,1"):
        assert "weight" in cli.fails("average", *inputs, "--weights", weights, "--to", tmp_path / "bad")


def test_the_last_whole_steps_restore_into_the_same_objects(tmp_path):
    run = runs.managed(tmp_path / "run", 2, 9, 10, 20, 30)
    (run / "ckpt-30.index").unlink()
    assert "ckpt-30: is incomplete" in cli.ok("average", run, "--last", 3, "--to", tmp_path / "mean")
    trainer = runs.Trainer(tmp_path / "unused")
    trainer.checkpoint.restore(str(tmp_path / "mean")).assert_consumed()
    assert (trainer.w.numpy().tolist(), int(trainer.count)) == ([13, 13, 13], 20)
    assert "has 4 whole steps" in cli.fails("average", run, "--last", 5, "--to", tmp_path / "more")


def test_a_shell_glob_counts_each_step_once(tmp_path):
    saved(tmp_path, {"w": [0.0]}, {"w": [6.0]})
    (tmp_path / "m-9.meta").touch()
    assert averaged(tmp_path, *tmp_path.glob("m-*"))["w"] == [3]


@pytest.mark.parametrize(
    "other", [{"w": np.ones(3, "f4")}, {"w": np.ones(2, "f8")}, {"v": [1.0]}, {"w": np.ones(2, "f4"), "extra": 1}]
)
def test_a_mismatch_names_the_tensor_and_writes_nothing(tmp_path, other):
    inputs = saved(tmp_path, other, {"w": np.ones(2, "f4")})
    assert cli.fails("average", *inputs, "--to", tmp_path / "out/m").startswith(("ckptfs: w:", "ckptfs: extra:"))
    assert not (tmp_path / "out").exists()


def test_a_missing_damaged_or_endangered_input_is_an_error(tmp_path):
    first, second = saved(tmp_path, {"w": [1.0]}, {"w": [2.0]})
    (tmp_path / "m-9.data-00000-of-00001").write_bytes(bytes(4))
    before, out = runs.contents(tmp_path), tmp_path / "out"
    assert "no such checkpoint" in cli.fails("average", second, tmp_path / "m-11", "--to", out)
    assert "two or more" in cli.fails("average", tmp_path, "--to", out)
    assert "checksum" in cli.fails("average", first, second, "--to", out)
    assert "one of the checkpoints" in cli.fails("average", first, second, "--to", first, "--overwrite")
    assert runs.contents(tmp_path) == before


def test_staged_edits_are_left_out_and_said_to_be(tmp_path):
    inputs = saved(tmp_path, {"w": [1.0]}, {"w": [3.0]})
    staging.stage(inputs[0], put={"w": np.array([100], "f4")})
    assert "staged edits" in ckptfs.average(inputs, tmp_path / "mean")["warnings"][0]
    assert tf_oracle.load(tmp_path / "mean")["w"] == [2]


def test_pytorch_keeps_its_ties_and_all_that_is_not_a_tensor(tmp_path):
    import torch
    from safetensors.torch import load_file

    for epoch in (1, 2):
        tied = torch.full((2, 3), float(epoch), dtype=torch.bfloat16)
        torch.save({"model": {"in": tied, "out": tied}, "epoch": epoch}, tmp_path / f"epoch_{epoch}.pt")
    for name in ("mean.pt", "mean.safetensors"):
        ckptfs.average(tmp_path, tmp_path / "out" / name, last=2)
    loaded = torch.load(tmp_path / "out/mean.pt")
    assert (loaded["epoch"], loaded["model"]["in"].tolist()) == (2, [[1.5] * 3] * 2)
    assert loaded["model"]["in"].data_ptr() == loaded["model"]["out"].data_ptr()
    assert torch.equal(load_file(tmp_path / "out/mean.safetensors")["model.out"], loaded["model"]["out"])


def test_among_directories_the_newest_is_told_by_number_not_by_time(tmp_path):
    for name in ("checkpoint-10", "checkpoint-9"):
        runs.safetensors_at(tmp_path / name, "model.safetensors")
    os.utime(tmp_path / "checkpoint-10/model.safetensors", (1, 1))
    inputs = ckptfs.average([tmp_path / "checkpoint-10", tmp_path / "checkpoint-9"], tmp_path / "m.npz")["inputs"]
    assert [row["newest"] for row in inputs] == [True, False]


@pytest.mark.parametrize(("count", "values"), [(2, 8_000_000), (100, 150_000)])
def test_memory_follows_neither_the_size_nor_the_number_of_inputs(tmp_path, count, values):
    inputs = saved(tmp_path, *({"w": np.full(values, step, "f4")} for step in range(count)))
    tracemalloc.start()
    try:
        ckptfs.average(inputs, tmp_path / "mean")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12e6
    assert set(np.unique(tf_oracle.load(tmp_path / "mean")["w"])) == {(count - 1) / 2}


@given(st.integers(0, 80), st.integers(0, 80))
def test_any_range_of_a_mean_can_be_read(offset, size):
    values = np.arange(10, dtype="f8")
    result = mean([from_array(values), from_array(values * 3)], [1, 1])
    assert result.data.read(offset, size) == (values * 2).tobytes()[offset : offset + size]


def test_the_real_runs(tmp_path, corpus):
    run = corpus("tf1-estimator-three-steps")
    steps = [tf_oracle.load(run / f"model.ckpt-{step}") for step in (0, 999, 1000)]
    expected = {
        key: np.mean([step[key] for step in steps], 0, "f8").astype("f4") if value.dtype == "f4" else value
        for key, value in steps[-1].items()
    }
    assert tf_oracle.bits(averaged(tmp_path, run, "--last", 3)) == tf_oracle.bits(expected)
    assert (tmp_path / "out/mean.meta").read_bytes() == (run / "model.ckpt-1000.meta").read_bytes()
    serving = corpus("savedmodel-tf1-two-versions")
    old, new = (tf_oracle.load(serving / version / "variables/variables") for version in ("00000123", "00000124"))
    assert averaged(tmp_path, serving, "--last", 2) == {key: (old[key] + new[key]) / 2 for key in new}
