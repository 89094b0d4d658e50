"""Staged bytes are kept while anything can bring them back, and no longer."""

import os
from contextlib import suppress

import numpy as np
import pytest

from ckptfs.commands.request import Request
from ckptfs.commands.table import find_verb
from ckptfs.errors import StorageError
from ckptfs.stage import history
from ckptfs.storage import disk
from ckptfs.vfs.mounted import MountedCheckpoint
from tests.support import cli, staging
from tests.support.kinds import KINDS


@pytest.fixture
def target(tmp_path):
    return KINDS["npz"].save(tmp_path, staging.values())


def blobs(state_dir):
    return len(list(state_dir.glob("*/blobs/*")))


def put(target, number):
    staging.stage(target, put={"a": np.full(4, number, np.float32)})


def test_a_replaced_value_is_kept_for_undo_and_an_undone_one_is_freed(target, state_dir):
    put(target, 1)
    put(target, 2)
    assert blobs(state_dir) == 2
    cli.ok("undo", target)
    assert blobs(state_dir) == 1
    cli.ok("undo", target)
    assert not list(state_dir.iterdir())


def test_a_snapshot_keeps_its_values(target, state_dir):
    put(target, 1)
    cli.ok("snapshot", target, "one")
    cli.ok("undo", target)
    cli.ok("restore", target, "one")
    assert staging.staged(target)["a"].tolist() == [1] * 4


@pytest.mark.parametrize("verbs", [["commit"], ["discard", "commit"]], ids=" ".join)
def test_a_commit_leaves_no_stage(target, state_dir, verbs):
    put(target, 1)
    for verb in verbs:
        cli.ok(verb, target)
    assert not list(state_dir.iterdir())


def test_a_mount_frees_bytes_as_it_goes(target, state_dir):
    with staging.workspace(target) as workspace:
        filesystem = MountedCheckpoint(workspace)
        for _ in range(5):
            staging.write_file(filesystem, "notes.txt", b"again")
        assert blobs(state_dir) <= 2
        filesystem.unlink("notes.txt")
        assert blobs(state_dir) == 0
        for verb in ("undo", "commit"):
            staging.write_file(filesystem, "a.npy", staging.npy(np.ones(4, np.float32)))
            filesystem.runner.run(Request(find_verb(verb)))
            assert blobs(state_dir) == 0, verb


def test_the_oldest_undo_steps_give_way_when_they_hold_too_much(target, state_dir, monkeypatch):
    monkeypatch.setattr(history, "MOST_UNDO_BYTES", 300)
    for number in range(6):
        put(target, number)
    assert blobs(state_dir) == 3
    cli.ok("undo", target)
    cli.ok("undo", target)
    assert "nothing to undo" in cli.fails("undo", target)
    assert staging.staged(target)["a"].tolist() == [3] * 4


def test_an_edit_that_would_fill_the_disk_is_refused_and_leaves_no_bytes(target, state_dir, monkeypatch):
    put(target, 1)
    monkeypatch.setattr(disk, "free_space", lambda _: 5_000_000)
    with pytest.raises(StorageError, match="No space left"):
        staging.stage(target, put={"b": np.zeros(4, np.float32), "big": np.zeros(1_000_000, np.float32)})
    assert (blobs(state_dir), cli.changes(target)) == (1, {("modified", "a")})


def test_removing_a_file_that_filled_the_disk_frees_its_bytes_at_once(target, state_dir, monkeypatch):
    with staging.workspace(target) as workspace:
        filesystem = MountedCheckpoint(workspace)
        handle = filesystem.create("notes.txt", os.O_WRONLY)
        handle.write(0, memoryview(b"fits"))
        monkeypatch.setattr(disk, "free_space", lambda _: 0)
        with suppress(StorageError):
            handle.write(4, memoryview(b"does not"))
        handle.release()
        del handle
        filesystem.unlink("notes.txt")
        assert blobs(state_dir) == 0


def test_bytes_that_a_killed_process_never_staged_are_freed(target, state_dir):
    put(target, 1)
    (next(state_dir.glob("*/blobs")) / "0123456789abcdef").write_bytes(b"half a tensor")
    cli.ok("rm", target, "b")
    assert blobs(state_dir) == 1


def test_staged_bytes_that_someone_deleted_block_commit_until_they_are_discarded(target, state_dir):
    put(target, 1)
    cli.ok("rm", target, "b")
    next(state_dir.glob("*/blobs/*")).unlink()
    assert "a: its staged bytes" in cli.fails("commit", target)
    cli.ok("discard", target, "a")
    cli.ok("commit", target)
    assert "b" not in KINDS["npz"].load(target)
