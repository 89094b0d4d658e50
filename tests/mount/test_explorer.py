"""The explorer's verbs, sent to a mount."""

import errno
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import cli, explorer, mounting


def test_the_shell_works_on_a_mount_and_beside_it(mount, tmp_path, monkeypatch):
    path = explorer.saved(tmp_path)
    point = mount(path)
    monkeypatch.setenv("EDITOR", "echo second >")
    cli.ok("shell", point, "-c", "mv head out; edit notes")
    assert cli.run("shell", path, "-c", "zero out; rm -r enc; rm missing").status == 2
    assert np.load(point / "out/bias.npy").tolist() == [0.5, -1]
    assert np.load(point / "notes.npy") == b"second"
    assert sorted(os.listdir(point)) == ["enc", "global_step.npy", "notes.npy", "out"]


def test_the_control_file_takes_the_verbs_but_has_no_editor(mount, tmp_path):
    point = mount(explorer.saved(tmp_path, explorer.model() | {"big": np.zeros(1_200_000, np.float32)}))
    assert mounting.control(point, "set global_step -3\ncat global_step") == "Set global_step\n-3\n"
    for command, cause in [("edit notes", "needs a terminal"), ("cat big --all", "too much")]:
        with pytest.raises(OSError, match="Invalid argument"):
            mounting.control(point, command)
        assert cause in (point / ".ckptfs/control").read_text()


def test_a_frozen_tensor_is_read_only_in_the_mount(mount, tmp_path):
    point = mount(explorer.saved(tmp_path))
    file = point / "head/bias.npy"
    assert file.stat().st_mode & 0o200
    cli.ok("freeze", point, "head")
    assert not file.stat().st_mode & 0o222
    for edit in (file.unlink, lambda: file.parent.rename(point / "x"), lambda: np.save(file, np.float32([1, 2]))):
        with pytest.raises(PermissionError) as refusal:
            edit()
        assert refusal.value.errno == errno.EPERM
    cli.ok("thaw", point, "head")
    file.unlink()


def test_a_read_only_mount_takes_no_snapshot(mount, tmp_path):
    assert "read-only" in cli.fails("snapshot", mount(explorer.saved(tmp_path), "--read-only"), "a")


def test_cat_streams_from_a_mount_and_a_stalled_reader_holds_nothing_up(mount, tmp_path):
    array = np.arange(20_000_000, dtype=np.int32)
    point = mount(explorer.saved(tmp_path, {"w": array}))
    assert explorer.values(point, "w[::500]") == array[::500].tolist()
    command = [sys.executable, "-m", "ckptfs", "cat", point, "w", "--all"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as reader:
        assert reader.stdout.read(1_000_000).split()[1:3] == [b"0", b"1"]
        for pid in (reader.pid, mounting.daemon_pid(point)):
            assert int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) < 100_000
        cli.ok("rm", point, "w")
        cli.ok("umount", point)
        assert b"ended without answering" in reader.communicate()[1]
