import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ckptfs.errors import Unavailable
from ckptfs.mount import doctor, mounts
from tests.support import cli
from tests.support.mounting import arrays_in, control, shell
from tests.support.tf_oracle import bits, load, tensorflow


def test_mount_and_umount_say_what_is_staged(mount, prefix):
    mnt = mount(os.path.dirname(prefix))
    assert mount.said.startswith(f"Mounted {prefix} (5 tensors, 1.2 MB) at {mnt}\n")
    os.rename(mnt / "enc", mnt / "dec")
    assert "3 edits remain staged" in cli.ok("umount", mnt)
    assert os.listdir(mnt) == []
    mount(prefix, at=mnt)
    assert "Resumed 3 staged edits" in mount.said


def test_a_mount_that_staged_nothing_leaves_no_stage(mnt, state_dir):
    assert "No edits remain staged" in cli.ok("umount", mnt)
    assert os.listdir(state_dir) == []


def test_odd_directory_names_work(mount, prefix, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTFS_STATE_DIR", str(tmp_path / ("state, é\\%41" + "x" * 150)))
    mnt = mount(prefix, at=tmp_path / "new" / "a b,c\\é\udcff")
    os.unlink(mnt / "step.npy")
    assert cli.changes(mnt) == {("deleted", "step")}
    assert "1 edit remains staged" in cli.ok("umount", mnt)


def test_umount_refuses_while_a_file_is_open(mnt):
    with open(mnt / "step.npy"):
        assert "is in use" in cli.fails("umount", mnt)
    assert np.load(mnt / "step.npy") == 9000


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_foreground_mount_ends_cleanly_on_a_signal(mount, prefix, tmp_path, number):
    point = tmp_path / "fore"
    command = [sys.executable, "-m", "ckptfs", "mount", "--foreground", prefix, point]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert daemon.stdout.readline().startswith(f"Mounted {prefix} ")
            os.unlink(point / "step.npy")
        finally:
            daemon.send_signal(number)
        assert (daemon.wait(60), daemon.stderr.read()) == (0, "")
    assert mounts.mount_at(str(point)) is None
    assert cli.changes(prefix) == {("deleted", "step")}


def test_either_binding_runs_on_libfuse_2(mount, prefix, monkeypatch, tensors):
    monkeypatch.setenv("FUSE_LIBRARY_NAME", "fuse")
    monkeypatch.delenv("FUSE_LIBRARY_PATH", raising=False)
    assert "libfuse 2" in shell("ckptfs doctor", "/")
    mnt = mount(prefix)
    np.save(mnt / "step.npy", np.array(1))
    os.rename(mnt / "step.npy", mnt / "n.npy")
    control(mnt, "commit")
    assert load(prefix)["n"] == 1


def test_a_bad_checkpoint_is_one_line_and_changes_nothing(mount, prefix, tmp_path, state_dir):
    index, shard = Path(f"{prefix}.index"), Path(f"{prefix}.data-00000-of-00001")
    (tmp_path / "notes.txt").write_text("hello")

    def complaint(checkpoint=prefix):
        line = cli.fails("mount", checkpoint, tmp_path / "mnt")
        assert not (tmp_path / "mnt").exists() and not list(state_dir.glob("*"))
        return line

    assert "no such checkpoint" in complaint(tmp_path / "nothing")
    assert "not a checkpoint" in complaint(tmp_path / "notes.txt")
    os.truncate(shard, 1000)
    assert f"{shard}: truncated" in complaint()
    shard.rename(tmp_path / "shard")
    assert f"{shard}: this shard is missing" in complaint()
    (tmp_path / "shard").rename(shard)
    os.truncate(index, 100)
    assert f"{index}: it is cut short" in complaint()
    index.unlink()
    assert str(index) in complaint()


def test_a_bad_mount_point_is_refused(mount, mnt, prefix, tmp_path, state_dir):
    other = tmp_path / "other"
    cli.ok("commit", mnt, "--to", other / "m")
    assert "already mounted" in cli.fails("mount", other, mnt)
    assert "would hide" in cli.fails("mount", other, other)
    assert "would hide" in cli.fails("mount", other, state_dir)
    assert "not an empty directory" in cli.fails("mount", other, os.path.dirname(prefix))
    assert f"is mounted at {mnt}" in cli.fails("mount", prefix, tmp_path / "second")
    assert "no ckptfs mount" in cli.fails("umount", other)


def test_without_libfuse_mount_and_doctor_give_the_cure(mount, prefix, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSE_LIBRARY_PATH", "libfuse-absent.so")
    assert "install fuse3" in cli.fails("mount", prefix, tmp_path / "mnt")
    assert "install fuse3" in shell("! ckptfs doctor", tmp_path)


def test_without_the_device_the_cure_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "DEVICE", str(tmp_path / "fuse"))
    with pytest.raises(Unavailable, match=r"is missing.*modprobe fuse.*--device /dev/fuse"):
        doctor.check_device()


@pytest.mark.parametrize(
    "case", ["adam-rl", "windows-path-state", "double-slash-names", "estimator-three-steps", "session-bundle-v2"]
)
def test_real_checkpoints_read_as_tensorflow_reads_them_and_a_saver_restores_the_edits(mount, corpus, case):
    mnt = mount(corpus(f"tf1-{case}"))
    prefix = cli.data("status", mnt)["checkpoint"]
    expected = load(prefix)
    keys = {row["path"]: row["key"] for row in cli.data("tensors", mnt)}
    assert bits({keys[path]: array for path, array in arrays_in(mnt).items()}) == bits(expected)

    first, *_, last = keys
    shell(f"mkdir new; mv '{first}.npy' new/moved.npy; cp '{last}.npy' new/copy.npy; rm '{last}.npy'", mnt)
    expected["new/copy"], expected["new/moved"] = expected.pop(keys[last]), expected.pop(keys[first]) * 2
    np.save(mnt / "new/moved.npy", expected["new/moved"])
    shell("echo commit > .ckptfs/control", mnt)

    v1 = tensorflow().compat.v1
    with v1.Graph().as_default(), v1.Session() as session:
        variables = {key: v1.Variable(np.zeros_like(array)) for key, array in expected.items()}
        v1.train.Saver(variables).restore(session, prefix)
        assert bits(session.run(variables)) == bits(expected) == bits(load(prefix))
