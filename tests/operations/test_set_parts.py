"""`set` and `zero` on a part of a tensor do what NumPy's assignment does."""

import ml_dtypes
import numpy as np
import pytest

import ckptfs
from tests.support import cli, tf_oracle


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int64])
@pytest.mark.parametrize(
    ("index", "where", "value"),
    [
        ("[1,2,3]", np.s_[1, 2, 3], 0),
        ("[-1]", np.s_[-1], 0),
        ("[..., ::-150]", np.s_[..., ::-150], [1, 2]),
        ("[1:, 5, 7:9]", np.s_[1:, 5, 7:9], [[1], [2]]),
    ],
)
def test_a_slice_is_set_and_the_rest_stays(tmp_path, dtype, index, where, value):
    array = np.random.default_rng(0).integers(3, 99, (3, 200, 300)).astype(dtype)
    path = ckptfs.create(tmp_path / "m.ckpt", {"w": array})
    cli.ok(*(("set", path, f"w{index}", str(value)) if value else ("zero", path, f"w{index}")))
    cli.ok("commit", path)
    array[where] = value
    assert tf_oracle.bits(tf_oracle.load(path)) == tf_oracle.bits({"w": array})


def test_where_sets_only_the_values_that_are_so(tmp_path):
    path = ckptfs.create(tmp_path / "m.ckpt", {"w": np.float32([np.nan, 1, np.inf, np.nan]), "n": np.int32([1])})
    cli.ok("set", path, "w[1:]", "-2", "--where", "nan")
    assert cli.data("cat", path, "w")["values"] == ["NaN", 1, "Infinity", -2]
    cli.ok("set", path, "w", "0", "--where", "nonfinite")
    assert cli.data("cat", path, "w")["values"] == [0, 1, 0, -2]
    assert "never NaN" in cli.fails("set", path, "n", "0", "--where", "nan")
    assert "outside the shape" in cli.fails("zero", path, "w[4]")


def test_brackets_are_a_glob_or_a_slice_and_never_guessed(tmp_path):
    path = ckptfs.create(tmp_path / "m.ckpt", dict.fromkeys(["w", "w1", "b1", "b2"], np.ones(3)))
    assert cli.data("zero", path, "b[12]")["paths"] == ["b1", "b2"]
    assert "w.npy[1]" in cli.fails("zero", path, "w[1]")
    cli.ok("zero", path, "w.npy[1]")
    assert cli.data("cat", path, "w")["values"] == [1, 0, 1]
