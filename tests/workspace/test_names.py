"""The names that a program gave its weights are accepted and shown besides their paths."""

import os

import h5py
import numpy as np
import pytest

import ckptfs
from tests.support import cli, keras_oracle

HEAD = "layers/dense_1/vars/0"


@pytest.fixture
def path(tmp_path):
    """As Keras 3 saves the layers `body` and `head`."""
    shapes = {"dense/vars/0": (3, 4), "dense/vars/1": (4,), "dense_1/vars/0": (4, 2), "dense_1/vars/1": (2,)}
    saved = keras_oracle.save(tmp_path / "m.weights.h5", {f"layers/{k}": np.ones(s, "f4") for k, s in shapes.items()})
    name(saved, {"layers/dense/vars": "body", "layers/dense_1/vars": "head"})
    return saved


def name(path, names):
    with h5py.File(path, "a") as file:
        for group, text in names.items():
            file[group].attrs["name"] = text


def test_a_name_is_accepted_as_a_path_scope_or_pattern_and_is_shown(path):
    assert [row["name"] for row in cli.data("tensors", path, "*/bias")] == ["body/bias", "head/bias"]
    assert cli.ok("ls", path, "head", "--names").split() == ["vars/0", "head/kernel", "vars/1", "head/bias"]
    assert cli.ok("completion", "fish", "--line", f"ckptfs cat {path} head/k").split() == ["words", "head/kernel"]
    cli.ok("zero", path, "head/kernel")
    assert [(row["path"], row["name"]) for row in cli.data("status", path)["changes"]] == [(HEAD, "head/kernel")]
    assert "head/kernel" in cli.run("diff", path).out
    cli.ok("rm", path, "-r", "head")
    cli.ok("discard", path, "head")
    assert not cli.changes(path)
    with ckptfs.open(path) as checkpoint:
        assert checkpoint["head/kernel"].shape == (4, 2)
        assert checkpoint.select("*/kernel") == ["layers/dense/vars/0", HEAD]
        assert checkpoint.describe(HEAD).name == "head/kernel"


def test_a_path_wins_and_an_ambiguous_name_is_refused(path):
    name(path, {"layers/dense/vars": "layers"})
    assert len(cli.data("tensors", path, "layers")) == 4
    name(path, {"layers/dense/vars": "head"})
    assert "ambiguous" in cli.fails("zero", path, "head/kernel")
    assert "ambiguous" in cli.fails("rm", path, "-r", "head")


def test_a_name_moves_with_its_layer(path):
    cli.ok("rm", path, "-r", "body")
    cli.ok("mv", path, "head", "layers/dense")
    for _ in range(2):
        assert [row["name"] for row in cli.data("tensors", path)] == ["head/kernel", "head/bias"]
        cli.run("commit", path)


def test_a_weight_that_a_saved_model_holds_twice_has_one_name(corpus):
    assert cli.data("shape", corpus("savedmodel-keras-duplicates"), "head/kernel")["path"] == "variables/2"


def test_the_mount_links_names_to_files(path, mount):
    point = mount(path)
    link = f"{point}/.ckptfs/names/head/kernel.npy"
    assert sorted(os.listdir(f"{point}/.ckptfs/names")) == ["body", "head"]
    np.save(link, np.full((4, 2), 2, "f4"))
    assert cli.changes(point) == {("modified", HEAD)}
    os.rename(f"{point}/layers/dense_1", f"{point}/layers/dense_7")
    assert os.readlink(link) == "../../../layers/dense_7/vars/0.npy"
    assert (np.load(link) == 2).all()
