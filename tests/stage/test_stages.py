"""The `stages` command, and stages that cannot be used."""

import os
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from ckptfs.vfs.mounted import MountedCheckpoint
from tests.support import cli, staging
from tests.support.kinds import KINDS

MINE = np.arange(5000, dtype=np.float32)


@pytest.fixture
def target(tmp_path):
    target = KINDS["npz"].save(tmp_path, staging.values())
    staging.stage(target, put={"s/mine": MINE}, move={"a": "z"})
    return target


def only_stage():
    (stage,) = cli.data("stages")
    return stage


def test_a_stage_is_listed_with_its_checkpoint_and_size(target):
    stage = only_stage()
    assert (stage["checkpoint"], stage["gone"], stage["bytes"] > MINE.nbytes) == (target, False, True)
    assert target in cli.ok("stages")


def test_a_stage_whose_checkpoint_is_gone_gives_up_its_values_and_can_be_dropped(tmp_path, target, state_dir):
    os.unlink(target)
    assert "the checkpoint is gone" in cli.ok("stages")
    cli.ok("stages", "--export", target, "--to", tmp_path / "out")
    assert staging.names_under(tmp_path / "out") == ["s", "s/mine.npy"]
    assert np.load(tmp_path / "out/s/mine.npy").tobytes() == MINE.tobytes()
    assert "already exists" in cli.fails("stages", "--export", target, "--to", tmp_path / "out")
    cli.ok("stages", "--drop", only_stage()["id"])
    assert not list(state_dir.iterdir())


def test_edits_and_drafts_of_a_checkpoint_that_is_still_there_cannot_be_dropped(target):
    assert "Commit or discard" in cli.fails("stages", "--drop", target)
    cli.ok("discard", target)
    with staging.workspace(target) as workspace:
        staging.write_file(MountedCheckpoint(workspace), "half.npy", staging.npy(MINE)[:-1])
    assert "Commit or discard" in cli.fails("stages", "--drop", target)
    cli.ok("discard", target)
    cli.ok("stages", "--drop", target)
    assert cli.data("stages") == []


def test_a_mounted_stage_is_shown_and_cannot_be_dropped(target, mount):
    cli.ok("discard", target)
    point = mount(target)
    assert only_stage()["mounted_at"] == str(point)
    assert "is mounted at" in cli.fails("stages", "--drop", target)


def test_a_stage_of_a_newer_format_is_refused_and_left_as_it_is(target, state_dir):
    with closing(sqlite3.connect(next(state_dir.glob("*/stage.db")))) as database:
        database.execute("PRAGMA user_version = 3")
    before = {name: data for name, (data, *_) in staging.files_under(state_dir).items()}
    for words in [
        ("status", target),
        ("commit", target),
        ("discard", target),
        ("stages", "--drop", only_stage()["id"]),
    ]:
        assert "a newer ckptfs" in cli.fails(*words)
    assert {name: data for name, (data, *_) in staging.files_under(state_dir).items()} == before


@pytest.mark.parametrize(
    "harm",
    [
        b"not a database, though long enough to be taken for one" * 9,
        b"",
        "DROP TABLE loose",
        "UPDATE tensors SET node = '[1'",
        "UPDATE tensors SET node = '[]'",
        "UPDATE settings SET value = '{'",
        """UPDATE tensors SET node = '[{"size": 1, "pieces": [[0, 1, "../../outside"]]}]'""",
    ],
    ids=lambda harm: str(harm[:30]),
)
def test_a_damaged_stage_is_one_line_that_says_how_to_drop_it(target, state_dir, harm):
    journal = next(state_dir.glob("*/stage.db"))
    if isinstance(harm, bytes):
        journal.write_bytes(harm)
    else:
        with closing(sqlite3.connect(journal, isolation_level=None)) as database:
            database.execute(harm)
    for verb in ("status", "commit"):
        assert f"ckptfs stages --drop {journal.parent.name}" in cli.fails(verb, target)
    cli.ok("stages", "--drop", journal.parent.name)
    assert cli.changes(target) == set()
