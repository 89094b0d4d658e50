"""`stages --rebase` carries edits over to a checkpoint that was touched, copied back or moved, and to no conflict."""

import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from tests.support import cli, staging
from tests.support.kinds import KINDS, every_kind, kinds
from tests.support.tf_oracle import bits

OLD = staging.values() | {"big": np.arange(20_000, dtype=np.float32)}
MINE = np.float32([1, 2, 3, 4])
EDITS = {"put": {"big": MINE, "new": MINE}, "move": {"a": "z"}, "delete": ["s/c"]}
SAFETENSORS = KINDS["safetensors"]


def staged_upon(kind, directory, **edits):
    target = kind.save(directory, OLD)
    staging.stage(target, **edits or EDITS)
    return target


def touch(directory):
    for path in directory.iterdir():
        os.utime(path, ns=(0, 0))


def save_again(kind, directory, values):
    shutil.rmtree(directory)
    kind.save(directory, values)
    touch(directory)


def as_the_first_release_left_it(state_dir):
    with closing(sqlite3.connect(next(state_dir.glob("*/stage.db")), isolation_level=None)) as database:
        database.executescript("DROP TABLE originals; DELETE FROM settings WHERE key = 'originals_of'")


@every_kind
@pytest.mark.parametrize("is_moved", [False, True], ids=["touched", "moved"])
def test_edits_follow_a_checkpoint_with_the_same_tensors(tmp_path, state_dir, kind, is_moved):
    target = now = staged_upon(kind, tmp_path / "run")
    touch(tmp_path / "run")
    if is_moved:
        now = (tmp_path / "run").rename(tmp_path / "moved") / kind.file_name
        assert "--to CHECKPOINT" in cli.fails("stages", "--rebase", target)
    result = cli.data("stages", "--rebase", target, *["--to", now] * is_moved)
    assert (result["checkpoint"], result["unverified"], result["warnings"]) == (str(now), [], [])
    cli.ok("commit", now)
    assert kind.bits(now) == bits(staging.edited(OLD, **EDITS))
    assert not list(state_dir.iterdir())


@kinds("tensorflow", "safetensors-shards", "pytorch", "npz", "hdf5")
def test_tensors_that_were_not_edited_may_have_changed(tmp_path, kind):
    target = staged_upon(kind, tmp_path / "run")
    save_again(kind, tmp_path / "run", trained := OLD | {"b": MINE})
    cli.ok("stages", "--rebase", target)
    cli.ok("commit", target)
    assert kind.bits(target) == bits(staging.edited(trained, **EDITS))


ONE_ELEMENT = OLD["big"].copy()
ONE_ELEMENT[5000] = -1
CONFLICTS = {
    "big: has changed": OLD | {"big": ONE_ELEMENT},
    "a: has changed": OLD | {"a": MINE},
    "s/c: was float32[6]": OLD | {"s/c": MINE},
    "z: was a new name": OLD | {"z": MINE},
    "a: is no longer": {path: value for path, value in OLD.items() if path != "a"},
}


@kinds("tensorflow", "safetensors", "pytorch")
@pytest.mark.parametrize("problem", CONFLICTS)
def test_a_conflict_is_refused_even_with_force_and_the_edits_are_kept(tmp_path, kind, problem):
    target = staged_upon(kind, tmp_path / "run")
    save_again(kind, tmp_path / "run", CONFLICTS[problem])
    assert problem in cli.fails("stages", "--rebase", target, "--force")
    assert "another program changed" in cli.fails("commit", target)
    save_again(kind, tmp_path / "run", OLD)
    cli.ok("stages", "--rebase", target)
    cli.ok("commit", target)
    assert kind.bits(target) == bits(staging.edited(OLD, **EDITS))


def test_undo_and_snapshots_outlive_a_rebase_and_a_second_one(tmp_path):
    target = staged_upon(SAFETENSORS, tmp_path)
    cli.ok("snapshot", target, "one")
    cli.ok("rm", target, "b")
    for time in (1, 2):
        os.utime(target, (time, time))
        assert cli.data("stages", "--rebase", target)["warnings"] == []
    assert [cli.data("undo", target)["paths"][0] for _ in range(2)] == ["b", "a"]
    cli.ok("restore", target, "one")
    assert bits(staging.staged(target)) == bits(staging.edited(OLD, **EDITS))


def test_undo_cannot_bring_back_a_discarded_edit_of_a_tensor_that_has_changed(tmp_path):
    target = staged_upon(SAFETENSORS, tmp_path / "run", put={"b": MINE}, move={"a": "z"})
    cli.ok("discard", target, "b")
    save_again(SAFETENSORS, tmp_path / "run", OLD | {"b": MINE * 2})
    assert "undo history was dropped" in cli.ok("stages", "--rebase", target)
    assert "nothing to undo" in cli.fails("undo", target)


def test_a_stage_does_not_move_onto_other_edits(tmp_path):
    first, second = (staged_upon(SAFETENSORS, tmp_path / name) for name in ("first", "second"))
    assert "has a stage of its own" in cli.fails("stages", "--rebase", first, "--to", second)
    cli.ok("discard", second)
    cli.ok("stages", "--rebase", first, "--to", second)
    assert (cli.changes(first), len(cli.changes(second))) == (set(), 4)


def test_an_old_stage_of_renames_is_carried_over_with_a_word_on_what_is_not_known(tmp_path, state_dir):
    target = staged_upon(SAFETENSORS, tmp_path, move={"a": "z"})
    as_the_first_release_left_it(state_dir)
    touch(tmp_path)
    assert cli.data("stages", "--rebase", target)["unverified"] == ["a"]
    assert cli.data("undo", target)["paths"] == ["a", "z"]


def test_an_old_stage_that_replaces_values_needs_force_unless_the_file_is_known_to_be_the_same(tmp_path, state_dir):
    target = staged_upon(SAFETENSORS, tmp_path / "run")
    as_the_first_release_left_it(state_dir)
    moved = (tmp_path / "run").rename(tmp_path / "moved") / SAFETENSORS.file_name
    cli.ok("stages", "--rebase", target, "--to", moved)
    touch(tmp_path / "moved")
    assert "big, s/c: would be replaced or deleted" in cli.fails("stages", "--rebase", moved)
    cli.ok("stages", "--rebase", moved, "--force")
    cli.ok("commit", moved)
    assert SAFETENSORS.bits(moved) == bits(staging.edited(OLD, **EDITS))


def test_edits_made_on_a_mount_are_carried_over_once_it_is_unmounted(tmp_path, mount):
    target = SAFETENSORS.save(tmp_path / "run", OLD)
    np.save((point := mount(target)) / "big.npy", MINE)
    (point / "a.npy").rename(point / "z.npy")
    touch(tmp_path / "run")
    assert "Unmount it first" in cli.fails("stages", "--rebase", target)
    cli.ok("umount", point)
    assert cli.data("stages", "--rebase", target)["unverified"] == []
    cli.ok("commit", target)
    assert SAFETENSORS.bits(target) == bits(staging.edited(OLD, put={"big": MINE}, move={"a": "z"}))


def test_export_names_the_edits_that_it_cannot_write(tmp_path):
    target = staged_upon(SAFETENSORS, tmp_path / "run")
    assert cli.data("stages", "--export", target, "--to", tmp_path / "out")["left_out"] == [
        "deleted s/c",
        "renamed a -> z",
    ]
