"""Edits that reach the mount as several calls: a crash between any two commits the old state, the new, or nothing."""

import os
import threading
from contextlib import suppress

import numpy as np
import pytest

from ckptfs.errors import CkptfsError
from ckptfs.vfs.interface import Kernel
from ckptfs.vfs.mounted import MountedCheckpoint
from tests.support import cli, mounting, staging
from tests.support.crashing import SimulatedDisk
from tests.support.kinds import KINDS
from tests.support.tf_oracle import bits

KIND, OLD = KINDS["npz"], staging.values()
NEW = np.float32([1, 2, 3, 4])
HIDDEN = ".fuse_hidden0000000200000001"


class ScriptedKernel(Kernel):
    """The test says which system call is under way, and when it has been answered."""

    def __init__(self, can_tell):
        self.can_tell, self.call = can_tell, None

    def system_call(self):
        return self.call if self.can_tell else None

    def watch_answer(self):
        return lambda: self.call is None


def hide(filesystem, kernel, call):
    filesystem.open("a.npy", os.O_RDONLY)
    kernel.call = call
    filesystem.rename("a.npy", HIDDEN)


def replace_open_file(filesystem, kernel):
    staging.write_file(filesystem, "tmp", staging.npy(NEW), sync=True)
    hide(filesystem, kernel, "rename")
    filesystem.rename("tmp", "a.npy")


def exchange_with_open_file(filesystem, kernel):
    hide(filesystem, kernel, "rename")
    filesystem.rename("b.npy", "a.npy", exchange=True)


def refused_rename(filesystem, kernel):
    hide(filesystem, kernel, "rename")
    with pytest.raises(CkptfsError):
        filesystem.rename("missing", "a.npy")


def unlink_open_file(filesystem, kernel):
    hide(filesystem, kernel, "unlink")


def save_as_an_editor(filesystem, _):
    filesystem.rename("a.npy", "a.npy~")
    staging.write_file(filesystem, "a.npy", staging.npy(NEW), sync=True)
    filesystem.unlink("a.npy~")


def fill_a_new_map(filesystem, _):
    data, handle = memoryview(staging.npy(NEW)), filesystem.open("a.npy", os.O_RDWR | os.O_TRUNC)
    handle.write(0, data[:128])
    handle.flush()
    handle.truncate(len(data))
    handle.flush()
    filesystem.sync()  # another program's
    handle.write(128, data[128:])
    handle.release()


# What each leads to, and whether a crash may leave something that blocks commit even where the system call is known.
EDITS = {
    replace_open_file: (OLD | {"a": NEW}, False),
    exchange_with_open_file: (OLD | {"a": OLD["b"], "b": OLD["a"]}, False),
    refused_rename: (OLD, False),
    unlink_open_file: (staging.edited(OLD, delete=["a"]), False),
    save_as_an_editor: (OLD | {"a": NEW}, True),
    fill_a_new_map: (OLD | {"a": NEW}, True),
}


@pytest.fixture
def target(tmp_path):
    return KIND.save(tmp_path / "run", OLD)


@pytest.mark.parametrize(
    ("edit", "can_tell"), [(edit, can_tell) for edit in EDITS for can_tell in {True, EDITS[edit][1]}]
)
def test_a_crash_between_calls_never_commits_a_third_state(tmp_path, state_dir, target, edit, can_tell):
    (new, may_block), opened = EDITS[edit], []

    def act():
        opened.append(staging.workspace(target))
        filesystem = MountedCheckpoint(opened[-1], kernel := ScriptedKernel(can_tell))
        edit(filesystem, kernel)
        kernel.call = None
        filesystem.sync()

    def check(allowed, may_block):
        if opened:
            (workspace := opened.pop()).stage.close()
            workspace.hold.release()
        status = cli.data("status", target)
        if status["drafts"] or status["blockers"]:
            assert may_block and cli.fails("commit", target).count("a: ")
        else:
            assert bits(staging.staged(target)) in map(bits, allowed)

    with SimulatedDisk(tmp_path, state_dir) as simulated:
        simulated.crash_everywhere(
            act, lambda: check([OLD, new], may_block or not can_tell), check_done=lambda: check([new], False)
        )


def test_an_unlink_that_is_known_as_one_holds_up_nobody(target):
    with staging.workspace(target) as workspace:
        filesystem = MountedCheckpoint(workspace, kernel := ScriptedKernel(can_tell=True))
        unlink_open_file(filesystem, kernel)
        (other := threading.Thread(target=filesystem.unlink, args=["b.npy"], daemon=True)).start()
        other.join(60)
        assert {change.path for change in workspace.plan().changes} == {"a", "b"}


def test_an_unlink_that_might_have_been_a_rename_is_one_undo_step(target):
    with staging.workspace(target) as workspace:
        unlink_open_file(filesystem := MountedCheckpoint(workspace, kernel := ScriptedKernel(can_tell=False)), kernel)
        kernel.call = None
        assert "a.npy" not in filesystem.listing("")
    assert cli.changes(target) == {("deleted", "a")}
    cli.ok("undo", target)
    assert bits(staging.staged(target)) == bits(OLD)


def test_a_kill_just_after_an_open_file_is_unlinked_does_not_bring_it_back_unnoticed(mount, target):
    mnt = mount(target)
    daemon, file = mounting.daemon_pid(mnt), os.open(mnt / "a.npy", os.O_RDONLY)
    os.unlink(mnt / "a.npy")
    mounting.kill_daemon(mnt, daemon)
    with suppress(OSError):
        os.close(file)
    cli.ok("umount", mnt)
    status = cli.data("status", target)
    assert [entry["path"] for entry in (*status["changes"], *status["drafts"])] == ["a"]
