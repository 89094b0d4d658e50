"""Promises 3 and 4, with real processes and SIGKILL."""

import signal
import threading
from contextlib import suppress

import numpy as np
import pytest

from ckptfs.mount import mounts
from ckptfs.stage import home
from tests.support import cli, mounting, processes, staging
from tests.support.kinds import KINDS
from tests.support.mounting import kill_daemon, wait_until
from tests.support.tf_oracle import bits

KIND = KINDS["tensorflow"]
EDITS = {"move": {"a": "b", "b": "a"}, "delete": ["s/c"]}
DIE_AT_RENAME = """
import os
from ckptfs.storage import disk
countdown, rename = iter(range({})), disk.rename
disk.rename = lambda *names: os.kill(os.getpid(), 9) if next(countdown, None) is None else rename(*names)
"""


@pytest.mark.parametrize(("renames", "has_landed"), [(0, False), (1, False), (2, True), (3, True)])
def test_a_killed_commit_is_reported_and_then_finished_or_rolled_back(tmp_path, renames, has_landed):
    old, new = staging.values(), staging.edited(staging.values(), **EDITS)
    target = KIND.save(tmp_path, old)
    names = staging.names_under(tmp_path)
    staging.stage(target, **EDITS)
    status, _, _ = processes.finish(processes.start("commit", target, before=DIE_AT_RENAME.format(renames)))
    assert status == -signal.SIGKILL
    assert KIND.bits(target) == bits(new if has_landed else old)
    assert "interrupted" in cli.ok("status", target)
    assert ("finished" if has_landed else "rolled back") in cli.run("commit", target).err
    assert (KIND.bits(target), staging.names_under(tmp_path), cli.changes(target)) == (bits(new), names, set())


def test_edits_outlive_a_killed_daemon_and_mount_clears_what_it_left(tmp_path, mount):
    target = KIND.save(tmp_path / "run", staging.values())
    point = mount(target)
    np.save(point / "a.npy", np.ones(4, np.float32))
    (point / "s").rename(point / "t")
    (point / "notes.txt").write_text("kept")
    kill_daemon(point)
    assert "Staged edits are kept" in cli.fails("status", point)
    mount(target, at=point)
    assert "Resumed 3 staged edits" in mount.said
    assert (point / "notes.txt").read_text() == "kept"
    kill_daemon(point)
    assert "Cleared the dead mount" in cli.ok("umount", point)
    assert not list(point.iterdir())
    cli.ok("commit", target)
    expected = staging.edited(staging.values(), {"a": np.ones(4, np.float32)}, {"s/c": "t/c", "s/d": "t/d"})
    assert KIND.bits(target) == bits(expected)


def test_a_daemon_killed_while_it_commits_loses_nothing(tmp_path, mount):
    old = staging.values() | {"huge": np.arange(10_000_000, dtype=np.float32)}
    new, run = staging.edited(old, **EDITS), tmp_path / "run"
    target = KIND.save(run, old)
    names = staging.names_under(run)
    staging.stage(target, **EDITS)
    point = mount(target)
    pid = mounting.daemon_pid(point)

    def commit():
        with suppress(OSError):
            mounting.control(point, "commit")

    (thread := threading.Thread(target=commit)).start()
    wait_until(lambda: staging.names_under(run) != names or not thread.is_alive())
    kill_daemon(point, pid)
    thread.join()
    assert KIND.bits(target) in (bits(old), bits(new))
    mounting.control(mount(target, at=point), "commit")
    assert (KIND.bits(target), staging.names_under(run)) == (bits(new), names)


def test_umount_of_a_dead_mount_returns_only_once_its_stage_is_free(tmp_path, mount):
    target = KIND.save(tmp_path / "run", staging.values())
    kill_daemon(point := mount(target))
    # As a daemon does that is slow to die.
    hold = home.Hold.exclusive(mounts.mount_at(str(point)).home, target)
    hold.name_mount_point(str(point))
    (timer := threading.Timer(0.5, hold.release)).start()
    cli.ok("umount", point)
    assert home.mounted_at(hold.directory) is None
    timer.join()
