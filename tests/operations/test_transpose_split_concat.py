"""Rearranged tensors are what NumPy makes of them, bit for bit."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ckptfs
from tests.support import cli

W = np.random.default_rng(0).normal(size=(6, 4, 5)).astype(ml_dtypes.bfloat16)


@pytest.fixture
def path(tmp_path):
    save_file({"w": W, "bias": W[0, 0].copy(), "n": np.arange(5)}, path := str(tmp_path / "m.safetensors"))
    return path


def assert_commits(path, **expected):
    cli.ok("commit", path)
    found = load_file(path)
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape)
        assert found[name].tobytes() == array.tobytes()
    return found


@pytest.mark.parametrize(("words", "axes"), [((), None), (("--axes", "1,-1,0"), (1, 2, 0))])
def test_transpose_leaves_alone_what_has_other_axes(path, words, axes):
    assert "bias" in cli.ok("transpose", path, "/", *words).splitlines()[-1]
    assert "transposed" in cli.run("status", path).out
    assert_commits(path, w=W.transpose(axes), bias=W[0, 0])


def test_slots_are_transposed_with_their_variable(tmp_path):
    np.savez(path := tmp_path / "m.npz", **{"w": np.eye(2, 3), "w/Adam": np.eye(2, 3)})
    cli.ok("transpose", path, "w")
    cli.ok("commit", path)
    assert np.load(path)["w/Adam"].tolist() == np.eye(3, 2).tolist()


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_parts_are_split_off_and_joined_in_another_order(path, axis):
    cli.ok("split", path, "w", "a", "b", "--axis", axis, "--sizes", f"1,{W.shape[axis] - 1}")
    cli.ok("concat", path, "b", "a", "--to", "rolled", "--axis", axis, "--keep")
    a, b = np.split(W, [1], axis)
    assert "w" not in assert_commits(path, a=a, b=b, rolled=np.concatenate([b, a], axis))


def test_joining_the_parts_again_is_no_change(path):
    cli.ok("split", path, "w", "q", "k", "v", "--axis", 0)
    cli.ok("concat", path, "q", "k", "v", "--to", "w", "--axis", 0)
    assert cli.changes(path) == set()


@pytest.mark.parametrize("index", ["[2]", "[1:4]", "[::-2, 1]", "[..., 1:3]", "[1, 2, 3]", "[3:3]", "[:, ::-1]"])
def test_cp_and_save_take_slices(path, tmp_path, index):
    expected = np.asarray(eval("W" + index))
    cli.ok("save", path, "w" + index, tmp_path / "part.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "part.npy"), expected.astype(np.float32), strict=True)
    cli.ok("cp", path, "w" + index, "part")
    assert_commits(path, part=expected, w=W)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("transpose bias", "two or more axes"),
        ("transpose w --axes 0,0,1", "each axis once"),
        ("split w a b c d --axis 0", "--sizes"),
        ("split w a b --axis 0 --sizes 2,2", "add up to 6"),
        ("split w a a --axis 0", "all different"),
        ("split w a bias --axis 0", "already exists"),
        ("concat w bias --to x --axis 0", "differ only in axis 0"),
        ("concat bias n --to x --axis 0", "one dtype"),
        ("cp w[9] x", "outside the shape"),
        ("cp w[0] bias", "--overwrite"),
    ],
)
def test_what_makes_no_sense_stages_nothing(path, words, reason):
    verb, *rest = words.split()
    assert reason in cli.fails(verb, path, *rest)
    assert cli.changes(path) == set()


def test_the_python_methods(path):
    with ckptfs.open(path) as checkpoint:
        checkpoint.transpose("w", axes=[1, 0, 2])
        checkpoint.split("w", ["a", "b"], axis=0)
        checkpoint.concat(["a", "b"], to="c", axis=-1)
        checkpoint.copy("c[0]", "d")
        checkpoint.commit()
    assert load_file(path)["d"].tobytes() == np.concatenate(np.split(W.transpose(1, 0, 2), 2), -1)[0].tobytes()
