"""Side files and metadata are staged, taken back and committed together with tensors."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from ckptfs.formats.metadata import REMOVED
from ckptfs.workspace.batch import Batch
from tests.support import cli, staging

CONFIG = '{\n  "hidden": 4,\n  "layers": 2,\n  "rope": {\n    "theta": 1e4\n  }\n}\n'


@pytest.fixture
def model(tmp_path):
    (directory := tmp_path / "model").mkdir()
    save_file({"a": np.zeros(2), "b": np.ones(2)}, directory / "model.safetensors", {"note": "old"})
    (directory / "config.json").write_text(CONFIG)
    (directory / "merges.txt").write_text("a b\n")
    return directory


def stage(model, **parts):
    with staging.workspace(str(model)) as workspace:
        return Batch(workspace, **parts).stage(dry_run=False)


def status(model):
    data = json.loads(cli.run("status", model, "--json").out)
    return {(row["op"], row["path"]) for kind in ("changes", "metadata", "side_files") for row in data[kind]}


def loaded(directory):
    with safe_open(directory / "model.safetensors", "np") as file:
        return sorted(file.keys()), file.metadata()


EDIT = {"removals": ["b"], "metadata": {"config.json/layers": 1, "format": "pt"}, "side_files": {"merges.txt": b"c"}}
SHOWN = {("deleted", "b"), ("modified", "config.json/layers"), ("added", "format"), ("modified", "merges.txt")}


def test_they_share_undo_steps_and_snapshots_with_tensors(model):
    stage(model, **EDIT)
    assert status(model) == SHOWN
    cli.ok("snapshot", model, "all")
    cli.ok("undo", model)
    assert status(model) == set()
    cli.ok("restore", model, "all")
    for path in ("config.json/layers", "merges.txt"):
        cli.ok("discard", model, path)
    assert status(model) == {("deleted", "b"), ("added", "format")}
    cli.ok("discard", model)
    assert status(model) == set()


def test_a_commit_writes_them_with_the_tensors(model):
    stage(model, **EDIT)
    cli.ok("commit", model)
    assert loaded(model) == (["a"], {"note": "old", "format": "pt"})
    assert (model / "config.json").read_text() == CONFIG.replace("2,", "1,")
    assert (model / "merges.txt").read_text() == "c"
    assert status(model) == set()
    assert staging.names_under(model) == ["config.json", "merges.txt", "model.safetensors"]


def test_side_files_alone_are_committed_without_touching_the_tensors(model):
    before = (model / "model.safetensors").stat().st_ino
    stage(model, metadata={"config.json/rope": REMOVED}, side_files={"merges.txt": None, "added_tokens.json": b"{}"})
    cli.ok("commit", model)
    assert json.loads((model / "config.json").read_text()) == {"hidden": 4, "layers": 2}
    assert staging.names_under(model) == ["added_tokens.json", "config.json", "model.safetensors"]
    assert ((model / "model.safetensors").stat().st_ino, status(model)) == (before, set())


def test_a_removal_alone_is_committed(model):
    stage(model, side_files={"merges.txt": None})
    cli.ok("commit", model)
    assert staging.names_under(model) == ["config.json", "model.safetensors"]
    assert loaded(model) == (["a", "b"], {"note": "old"})


def test_a_side_file_that_another_program_changed_is_not_overwritten(model):
    stage(model, **EDIT)
    (model / "config.json").write_text(theirs := CONFIG.replace("4,", "8,"))
    stage(model, metadata={"config.json/layers": 3})
    assert "another program changed it" in cli.fails("commit", model)
    cli.ok("discard", model, "config.json")
    cli.ok("commit", model)
    assert (model / "config.json").read_text() == theirs


def test_a_json_side_file_must_stay_valid(model):
    assert "not valid JSON" in stage(model, side_files={"config.json": b"{"})[0]
    assert "not valid JSON" in cli.fails("commit", model)


def test_a_copy_gets_the_edits_and_the_original_does_not(model, tmp_path):
    stage(model, **EDIT)
    cli.ok("commit", model, "--to", tmp_path / "out/model.safetensors")
    assert loaded(tmp_path / "out") == (["a"], {"note": "old", "format": "pt"})
    assert json.loads((tmp_path / "out/config.json").read_text())["layers"] == 1
    assert "staged edits of config.json" in cli.run("commit", model, "--to", model / "other.safetensors").out
    assert (model / "config.json").read_text() == CONFIG
