"""What format 1 of the stage and of the commit record left on disk must keep opening. Never regenerate these.

The .json files other than the record map file names to their bytes in hexadecimal.
"""

import json
from pathlib import Path

from ckptfs.stage import home
from ckptfs.vfs.mounted import MountedCheckpoint
from tests.support import cli, staging, tf_oracle
from tests.support.crashing import load_journal

FIXTURES = Path(__file__).with_name("format_1")


def unpack(files, directory):
    for name, digits in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(bytes.fromhex(digits))


def listed(arrays):
    return {path: array.tolist() for path, array in arrays.items()}


def test_a_stage_opens_with_its_edits_history_snapshot_freeze_and_scratch_file(tmp_path):
    files, target = json.loads((FIXTURES / "stage.json").read_text()), str(tmp_path / "model.ckpt")
    unpack(files["checkpoint"], tmp_path)
    unpack(files["stage"], stage := Path(home.stage_directory(target)))
    load_journal(stage / "stage.db", (FIXTURES / "stage.sql").read_text())
    assert cli.changes(target) == {("modified", "a"), ("renamed", "b", "s/b"), ("deleted", "c")}
    assert listed(staging.staged(target)) == {"a": [10, 21], "s/b": [3, 4], "d": [7, 8]}
    with staging.workspace(target) as workspace:
        assert staging.read_file(MountedCheckpoint(workspace), "notes.txt") == b"scratch"
    assert "frozen" in cli.fails("rm", target, "d")
    cli.ok("undo", target)
    assert listed(staging.staged(target)) == {"a": [10, 20], "s/b": [3, 4], "d": [7, 8]}
    cli.ok("restore", target, "early")
    cli.ok("commit", target)
    assert listed(tf_oracle.load(target)) == {"a": [10, 20], "b": [3, 4], "c": [5, 6], "d": [7, 8]}


def test_a_stage_is_still_looked_for_in_the_same_place():
    assert Path(home.stage_directory("/runs/bert/model.ckpt")).name == "1b1b320057a6e1c1"


def test_an_interrupted_commit_is_finished_from_its_record_alone(tmp_path):
    unpack(json.loads((FIXTURES / "interrupted.json").read_text()), tmp_path)
    (tmp_path / ".model.ckpt.index.ckptfs-commit").write_text((FIXTURES / "record.json").read_text())
    assert "was finished" in cli.run("commit", tmp_path / "model.ckpt").err
    assert staging.names_under(tmp_path) == ["model.ckpt.data-00000-of-00001", "model.ckpt.index"]
    assert listed(tf_oracle.load(tmp_path / "model.ckpt")) == {"a": [10, 20], "b": [3, 4], "d": [7, 8]}
