"""A replaced file keeps its space on disk for as long as anything has it open."""

import gc
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import ckptfs
from ckptfs.commands.request import Request
from ckptfs.commands.table import find_verb
from ckptfs.vfs.mounted import MountedCheckpoint
from tests.support import cli, mounting, staging
from tests.support.kinds import KINDS, every_kind


@pytest.fixture(autouse=True)
def no_collections():
    """A collection that happened to run would hide a leak."""
    gc.disable()
    yield
    gc.enable()


def open_under(directory, pid="self"):
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.append(os.readlink(link))
    return [path for path in found if path.startswith(f"{directory}/")]


def replaced_under(directory, pid="self"):
    return [path for path in open_under(directory, pid) if path.endswith(" (deleted)")]


@every_kind
def test_a_commit_on_a_mount_lets_go_of_the_files_that_it_replaced(tmp_path, kind):
    with staging.workspace(kind.save(tmp_path, staging.values())) as workspace:
        filesystem = MountedCheckpoint(workspace)
        staging.read_file(filesystem, ".ckptfs/base/big.npy")
        reader = filesystem.open("big2.npy", os.O_RDONLY)
        staging.write_file(filesystem, "a.npy", staging.npy(np.ones(4, "f4")))
        filesystem.runner.run(Request(find_verb("commit"), {"compact": True}))
        assert replaced_under(tmp_path) == []
        filesystem.unlink("big2.npy")
        filesystem.runner.run(Request(find_verb("commit")))
        reader.read_into(0, memoryview(bytearray(4096)))
        reader.release()
        del reader
        assert replaced_under(tmp_path) == []


@pytest.mark.parametrize("name", ["a.npy", ".ckptfs/base/a.npy"])
def test_a_reader_keeps_a_replaced_file_only_until_it_closes(mount, tmp_path, name):
    mnt = mount(KINDS["pytorch"].save(tmp_path / "run", old := staging.values()))
    daemon = mounting.daemon_pid(mnt)
    with open(mnt / name, "rb") as reader:
        (mnt / "a.npy").unlink()
        cli.ok("commit", mnt)
        assert replaced_under(tmp_path / "run", daemon)
        assert reader.read() == staging.npy(old["a"])
    mounting.wait_until(lambda: not replaced_under(tmp_path / "run", daemon))


@every_kind
def test_the_api_leaves_nothing_open(tmp_path, state_dir, kind):
    target, other = (kind.save(tmp_path / name, staging.values()) for name in ("run", "other"))
    checkpoint = ckptfs.open(target)
    kept = checkpoint["big"]
    checkpoint["a"] = np.ones(4, "f4")
    checkpoint.commit(compact=True)
    assert replaced_under(tmp_path) == []
    checkpoint.diff(other)
    checkpoint["b"] = kept[:4]
    checkpoint.commit(to=tmp_path / f"copy-{kind.file_name}")
    with pytest.raises(KeyError) as error:  # its traceback refers to the open checkpoint
        checkpoint["missing"]
    checkpoint.close()
    assert open_under(tmp_path) + open_under(state_dir) == [], error
    assert kept.tolist() == staging.values()["big"].tolist()


def test_the_shell_keeps_no_file_between_commands(tmp_path):
    cli.ok("shell", KINDS["pytorch"].save(tmp_path, staging.values()), "-c", "rm a; commit")
    assert open_under(tmp_path) == []


@every_kind
def test_the_api_lets_go_of_files_without_a_collection(tmp_path, kind, monkeypatch):
    """A collection takes a second in a process that has loaded a framework."""
    path, other = (kind.save(tmp_path / name, staging.values()) for name in ("run", "other"))
    monkeypatch.setattr(gc, "collect", lambda: pytest.fail("it ran a collection"))
    with ckptfs.open(path) as checkpoint:
        checkpoint.diff(other)
        checkpoint.check()
        checkpoint.graft(other, "a", overwrite=True, link=True)
        checkpoint["big"] = checkpoint["big"] + 1
        checkpoint.commit(compact=True)
        assert replaced_under(tmp_path) == []
    assert open_under(tmp_path / "run") == []
