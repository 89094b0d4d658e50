"""Promise 4 for the stage itself: crashes and full disks while edits are being made."""

import errno
import os

import numpy as np
import pytest

from ckptfs.errors import CkptfsError
from ckptfs.vfs.mounted import MountedCheckpoint
from tests.support import cli, staging
from tests.support.crashing import SimulatedDisk, rebooted
from tests.support.kinds import KINDS
from tests.support.tf_oracle import bits

KIND, OLD = KINDS["npz"], staging.values()
FIRST, SECOND = np.float32([1, 2, 3, 4]), np.float32([5, 6, 7, 8])


@pytest.fixture
def target(tmp_path):
    return KIND.save(tmp_path, OLD)


@pytest.fixture
def opened(target):
    """Starts a mount that ends as a killed one does: with nothing synced or cleared up."""
    workspaces = []

    def start():
        workspaces.append(staging.workspace(target))
        return MountedCheckpoint(workspaces[-1])

    def die():
        while workspaces:
            (workspace := workspaces.pop()).stage.close()
            workspace.hold.release()

    start.die = die
    yield start
    die()


def committed(target):
    """After undoing whatever cannot be trusted."""
    while cli.data("status", target)["blockers"]:
        cli.ok("undo", target)
    cli.ok("commit", target)
    return KIND.bits(target)


def test_a_power_loss_never_commits_wrong_bytes_and_keeps_what_was_synced(tmp_path, state_dir, target, opened):
    states = [OLD, OLD | {"a": FIRST}, staging.edited(OLD | {"a": FIRST}, move={"b": "z"})]
    states = [bits(state) for state in (*states, states[-1] | {"a": SECOND})]

    def edit():
        filesystem = opened()
        staging.write_file(filesystem, "a.npy", staging.npy(FIRST))
        filesystem.rename("b.npy", "z.npy")
        filesystem.sync()
        staging.write_file(filesystem, "a.npy", staging.npy(SECOND))

    def check(allowed):
        opened.die()
        assert committed(target) in allowed

    with SimulatedDisk(tmp_path, state_dir) as simulated:
        assert simulated.crash_everywhere(edit, lambda: check(states), check_done=lambda: check(states[2:])) > 10


def test_a_file_survives_a_power_loss_once_its_fsync_has_returned(tmp_path, state_dir, target, opened):
    def check():
        opened.die()
        assert cli.data("status", target)["blockers"] == []
        assert committed(target) == bits(OLD | {"a": FIRST})

    with SimulatedDisk(tmp_path, state_dir) as simulated:
        simulated.crash_everywhere(
            lambda: staging.write_file(opened(), "a.npy", staging.npy(FIRST), sync=True), None, check_done=check
        )


@pytest.mark.parametrize("edits", [{"put": {"a": FIRST, "b": SECOND}, "delete": ["big"]}, {"move": {"a": "z"}}])
def test_a_command_is_all_or_nothing_and_durable_when_it_returns(tmp_path, state_dir, target, edits):
    old, new = bits(OLD), bits(staging.edited(OLD, **edits))

    def check(allowed):
        assert committed(target) in allowed

    with SimulatedDisk(tmp_path, state_dir) as simulated:
        simulated.crash_everywhere(
            lambda: staging.stage(target, **edits), lambda: check([old, new]), check_done=lambda: check([new])
        )


def test_a_value_that_was_not_synced_is_trusted_after_a_kill_but_not_after_a_restart(target, opened):
    staging.write_file(opened(), "a.npy", staging.npy(FIRST))
    opened.die()
    assert cli.data("status", target)["blockers"] == []
    with rebooted():
        assert "a: the machine went down" in cli.fails("commit", target)
        staging.stage(target, put={"a": FIRST})
        cli.ok("commit", target)
    assert KIND.bits(target) == bits(OLD | {"a": FIRST})


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO], ids=errno.errorcode.get)
def test_a_write_that_the_disk_refuses_says_so_and_keeps_earlier_edits(tmp_path, state_dir, target, opened, code):
    staging.stage(target, put={"a": FIRST})

    def write():
        try:
            staging.write_file(opened(), "a.npy", staging.npy(SECOND), sync=True)
        except CkptfsError as error:
            return error
        finally:
            opened.die()
        return None

    def check(error):
        assert error is None or os.fspath(state_dir) in str(error)
        if cli.data("status", target)["drafts"]:  # it hides the earlier value, and only that comes back
            cli.ok("discard", target, "a")
            cli.ok("undo", target)
        assert committed(target) in [bits(OLD | {"a": value}) for value in [SECOND, *[FIRST] * bool(error)]]

    with SimulatedDisk(tmp_path, state_dir) as simulated:
        assert simulated.fail_everywhere(write, check, code) > 4
