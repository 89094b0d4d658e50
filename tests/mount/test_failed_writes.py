"""A write that fails leaves a draft, even if its writer is told nothing and the file looks whole."""

import errno
import os
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest

from ckptfs.errors import CkptfsError
from ckptfs.storage import disk
from ckptfs.vfs.mounted import MountedCheckpoint
from tests.conftest import skip_unless_ci
from tests.support import cli, mounting, staging
from tests.support.crashing import SimulatedDisk
from tests.support.kinds import KINDS
from tests.support.tf_oracle import bits

KIND, OLD = KINDS["npz"], staging.values()
NEW = np.full(600, 2, np.float32)
FILL = "import numpy as np, sys; np.lib.format.open_memmap(sys.argv[1], sys.argv[2], 'f4', (2_000_000,))[:] = 2"


@pytest.fixture
def target(tmp_path):
    return KIND.save(tmp_path / "run", OLD)


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    """The stage gets a disk of its own, with room for half of an 8 MB tensor beside the journal's reserve."""
    (directory := tmp_path / "small").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", directory], check=False).returncode:
        skip_unless_ci("mounting a tmpfs needs root")
    monkeypatch.setenv("CKPTFS_STATE_DIR", str(directory / "state"))
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


@pytest.mark.parametrize("mode", ["w+", "r+"])
@pytest.mark.parametrize("journal_fails", [False, True], ids=["nearly full", "full"])
def test_a_map_that_does_not_fit_the_stage_leaves_a_draft(small_disk, mount, tmp_path, mode, journal_fails):
    old = {"w": np.ones(2_000_000, "f4")}
    target = KIND.save(tmp_path / "run", old)
    mnt = mount(target)
    if journal_fails:
        with suppress(OSError):
            (small_disk / "filler").write_bytes(bytes(9 << 20))
    subprocess.run([sys.executable, "-c", FILL, mnt / "w.npy", mode], capture_output=True, timeout=60, check=False)
    (draft,) = mounting.status(mnt)["drafts"]
    assert draft["path"] == "w" and "No space left on device" in draft["reason"]
    (small_disk / "filler").unlink(missing_ok=True)
    assert "w: is a draft" in cli.fails("commit", mnt)
    cli.ok("umount", mnt)
    assert "No space left on device" in cli.fails("commit", target)
    cli.ok("discard", target, "w")
    cli.ok("commit", target)
    assert KIND.bits(target) == bits(old)


def test_the_bytes_of_a_failed_save_do_not_keep_the_next_from_fitting(small_disk, mount, target):
    mnt, smaller = mount(target), np.full(500_000, 2, np.float32)
    with pytest.raises(OSError):
        np.save(mnt / "big.npy", np.ones(2_000_000, np.float32))
    np.save(mnt / "big.npy", smaller)
    cli.ok("commit", mnt)
    assert KIND.bits(target) == bits(OLD | {"big": smaller})


def test_they_are_freed_before_the_kernel_releases_the_failed_file(small_disk, mount, target):
    """It does that after `close` has returned. Here the file is kept open instead."""
    mnt, smaller = mount(target), np.full(500_000, 2, np.float32)
    with suppress(OSError), open(mnt / "big.npy", "wb", buffering=0) as failed:
        with pytest.raises(OSError):
            np.save(failed, np.ones(2_000_000, np.float32))
        np.save(mnt / "big.npy", smaller)
    cli.ok("commit", mnt)
    assert KIND.bits(target) == bits(OLD | {"big": smaller})


def through_a_map(filesystem, flags):
    """The calls that `open_memmap(...)[:] = 2` makes. Whether any failed, which that program would not learn."""
    data = memoryview(staging.npy(NEW))
    handle, has_failed = filesystem.open("big.npy", os.O_RDWR | flags), False
    sizing = [(handle.write, 0, data[:128]), (handle.flush,), (handle.truncate, len(data)), (handle.flush,)]
    pages = [(handle.write, start, data[start : start + 1000]) for start in range(0, len(data), 1000)]
    for call, *arguments in [*(sizing if flags else []), *pages, (handle.sync,), (handle.release,)]:
        try:
            call(*arguments)
        except CkptfsError:
            has_failed = True
    return has_failed


@pytest.mark.parametrize("flags", [os.O_TRUNC, 0], ids=["w+", "r+"])
@pytest.mark.parametrize(("code", "lasting"), [(errno.EDQUOT, False), (errno.EIO, True)], ids=["once", "from then on"])
def test_whichever_call_fails_the_file_is_a_draft_or_the_new_value(tmp_path, state_dir, target, flags, code, lasting):
    opened = []

    def check(has_failed):
        with opened.pop() as workspace:
            drafts = workspace.plan().net.drafts
        if drafts or has_failed:
            assert "a write to it failed" in drafts["big"]
            assert "big: is a draft (a write to it failed" in cli.fails("commit", target)
        else:
            assert bits(staging.staged(target)) == bits(OLD | {"big": NEW})

    def write():
        with mock.patch.object(simulated, "_before_call", None):
            opened.append(staging.workspace(target))
        return through_a_map(MountedCheckpoint(opened[-1]), flags)

    with SimulatedDisk(tmp_path, state_dir) as simulated:
        assert simulated.fail_everywhere(write, check, code, lasting) > 8
        opened.pop().close()


def test_a_failed_file_stays_a_draft_under_any_name_until_it_is_saved_again(target, monkeypatch):
    data = memoryview(staging.npy(NEW))
    with staging.workspace(target) as workspace:
        filesystem = MountedCheckpoint(workspace)
        staging.write_file(filesystem, "tmp", data)
        handle = filesystem.open("tmp", os.O_RDWR)
        with monkeypatch.context() as patch, pytest.raises(CkptfsError):
            patch.setattr(disk, "free_space", lambda _: 0)
            handle.write(200, data[:8])
        handle.release()
        filesystem.rename("tmp", "big.npy")
        handle = filesystem.open("big.npy", os.O_RDWR)
        handle.write(300, data[300:400])
        handle.release()
        assert list(workspace.plan().net.drafts) == ["big"]
        staging.write_file(filesystem, "big.npy", data)
    cli.ok("commit", target)
    assert KIND.bits(target) == bits(OLD | {"big": NEW})


def test_a_new_map_that_is_left_partly_unfilled_on_purpose_commits(mount, target):
    mnt = mount(target)
    mapped = np.lib.format.open_memmap(mnt / "big.npy", "w+", "f4", (9000,))
    mapped[5] = 1
    del mapped
    cli.ok("commit", mnt)
    assert KIND.load(target)["big"].nonzero()[0].tolist() == [5]
