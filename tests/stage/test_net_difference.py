"""Which tensor is which, after edits that took a roundabout way."""

import numpy as np
import pytest

from ckptfs.vfs.mounted import MountedCheckpoint
from tests.support import cli, staging
from tests.support.kinds import KINDS


def changes_after(tmp_path, script):
    target = KINDS["npz"].save(tmp_path, staging.values())
    with staging.workspace(target) as workspace:
        filesystem = MountedCheckpoint(workspace)
        for call, *names in map(str.split, script.split(";")):
            if call == "write":
                staging.write_file(filesystem, *names, staging.npy(np.ones(4, np.float32)))
            else:
                {"mv": filesystem.rename, "rm": filesystem.unlink}[call](*names)
    return target, cli.changes(target)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("mv a.npy z.npy; mv z.npy a.npy", set()),
        ("mv a.npy a.npy~; write a.npy; rm a.npy~", {("modified", "a")}),
        ("mv a.npy a.npy~; write a.npy; rm a.npy~; mv a.npy z.npy", {("renamed", "a", "z")}),
        ("rm a.npy; write a.npy; mv a.npy z.npy", {("renamed", "a", "z")}),
        ("mv a.npy t; mv b.npy a.npy; mv t b.npy; mv a.npy z.npy", {("renamed", "a", "z"), ("modified", "b")}),
        ("mv a.npy b.npy; mv b.npy z.npy", {("renamed", "a", "z"), ("deleted", "b")}),
        ("mv a.npy z.npy; write a.npy; mv a.npy c.npy", {("renamed", "a", "z"), ("added", "c")}),
    ],
)
def test_a_path_that_is_filled_again_is_the_same_tensor(tmp_path, script, expected):
    assert changes_after(tmp_path, script)[1] == expected


def test_commands_agree_that_it_is(tmp_path):
    target, _ = changes_after(tmp_path, "rm a.npy; write a.npy")
    cli.ok("mv", target, "a", "z")
    assert cli.changes(target) == {("renamed", "a", "z")}


@pytest.mark.parametrize("end", ["a", "z"])
def test_discarding_either_end_of_a_move_takes_it_back_and_leaves_the_rest(tmp_path, end):
    target, _ = changes_after(tmp_path, "mv a.npy z.npy; write z.npy; rm b.npy")
    cli.ok("discard", target, end)
    assert cli.changes(target) == {("deleted", "b")}
    cli.ok("undo", target)
    assert cli.changes(target) == {("renamed", "a", "z"), ("deleted", "b")}


def test_an_editors_backup_keeps_its_bytes_through_a_commit(tmp_path):
    target, _ = changes_after(tmp_path, "mv a.npy a.npy~; write a.npy")
    cli.ok("commit", target)
    with staging.workspace(target) as workspace:
        assert staging.read_file(MountedCheckpoint(workspace), "a.npy~") == staging.npy(staging.values()["a"])
