import errno
import os
import shutil
import signal
import threading
import time

import numpy as np
import pytest

from ckptfs import formats
from ckptfs.formats.interface import Options
from ckptfs.mount import mounts
from ckptfs.runs import in_use
from ckptfs.runs.discovery import Watch
from ckptfs.stage import home
from ckptfs.vfs.all_steps import AllSteps
from tests.support import cli, mounting, runs, staging


def names(point):
    return sorted(os.listdir(point))


def surviving_gc(run):
    cli.ok("gc", run, "--keep-last", 1, "--apply")
    return list(runs.steps(run))


def test_each_step_is_a_read_only_directory_beside_latest(tmp_path, mount, state_dir):
    point = mount(runs.managed(tmp_path / "run", 1, 2), "--all-steps")
    assert "(2 steps" in mount.said
    assert (names(point), os.readlink(point / "latest")) == (["ckpt-1", "ckpt-2", "latest"], "ckpt-2")
    assert np.load(point / "ckpt-1/w.npy", mmap_mode="r").tolist() == [1, 1, 1]
    assert np.load(point / "latest/count.npy") == 2
    assert os.getxattr(point / "ckpt-1/w.npy", "user.ckptfs.dtype") == b"float32"
    with pytest.raises(OSError) as refusal:
        (point / "ckpt-1/w.npy").unlink()
    assert refusal.value.errno == errno.EROFS
    assert "ckpt-2" in cli.fails("status", point)
    cli.ok("umount", point)
    assert os.listdir(state_dir) == []


def test_steps_come_and_go_with_a_running_trainer_and_all_that_show_are_whole(tmp_path, mount):
    (run := tmp_path / "run").mkdir()
    point, trainer = mount(run, "--all-steps"), runs.Trainer(run, max_to_keep=3)
    assert names(point) == []
    trainer.save(0)
    saving = threading.Thread(target=trainer.save, args=range(1, 30))
    saving.start()
    while saving.is_alive():
        for name in set(names(point)) - {"latest"}:
            try:
                assert np.load(point / name / "w.npy")[0] == int(name.removeprefix("ckpt-"))
            except OSError:
                assert not (run / f"{name}.index").exists()
    shutil.copy(run / "ckpt-29.index", run / "ckpt-30.index")
    (run / "ckpt-30.data-00000-of-00001").write_bytes(b"half")
    assert (names(point), os.readlink(point / "latest")) == (["ckpt-27", "ckpt-28", "ckpt-29", "latest"], "ckpt-29")
    assert not (point / "ckpt-30").exists()
    shutil.copy(run / "ckpt-29.data-00000-of-00001", run / "ckpt-30.data-00000-of-00001")
    assert "ckpt-30" in names(point)


def test_a_step_can_be_committed_to_and_an_open_file_keeps_its_bytes(tmp_path, mount):
    run = runs.safetensors_at(tmp_path / "run", "m-1.safetensors", value=1)
    file = mount(run, "--all-steps") / "m-1.safetensors/w.npy"
    with file.open("rb") as old:
        staging.stage(run / "m-1.safetensors", put={"w": np.full(3, 7, "f4")})
        cli.ok("commit", run / "m-1.safetensors")
        assert (np.load(file)[0], np.load(old)[0], np.load(file)[0]) == (7, 1, 7)


def test_gc_spares_a_step_that_is_being_read_until_the_mount_is_dead(tmp_path, mount):
    run = runs.managed(tmp_path / "run", 1, 2, 3)
    point = mount(run, "--all-steps", at=run / "view")
    assert names(point / "ckpt-2")
    with (point / "ckpt-1/w.npy").open("rb"):
        assert surviving_gc(run) == ["ckpt-1", "ckpt-3"]
    assert names(point) == ["ckpt-1", "ckpt-3", "latest"]
    os.kill(mounting.daemon_pid(point), signal.SIGKILL)
    while not (dying := mounts.mount_at(str(point))).is_dead() or home.mounted_at(dying.home):
        time.sleep(0.01)
    assert surviving_gc(run) == ["ckpt-3"]


def test_a_claim_ends_a_while_after_the_last_close(tmp_path, monkeypatch):
    run = runs.safetensors_at(tmp_path / "run", "m-1.safetensors")
    filesystem = AllSteps(Watch(str(run), None), Options(), str(tmp_path))
    handle = filesystem.open("m-1.safetensors/w.npy", os.O_RDONLY)

    def is_claimed(linger):
        monkeypatch.setattr(in_use, "LINGER_SECONDS", linger)
        filesystem.tidy()
        return bool(os.listdir(tmp_path / in_use.DIRECTORY))

    assert is_claimed(linger=0)
    handle.release()
    assert is_claimed(linger=3600)
    assert not is_claimed(linger=0)


def test_a_thousand_steps_are_listed_by_opening_one_and_read_with_few_descriptors(tmp_path, monkeypatch):
    run, opened, open_checkpoint = runs.managed(tmp_path / "run", 0), [], formats.open_checkpoint
    for step in range(1, 1000):
        for suffix in (".index", ".data-00000-of-00001"):
            os.link(run / f"ckpt-0{suffix}", run / f"ckpt-{step}{suffix}")
    monkeypatch.setattr(formats, "open_checkpoint", lambda *given: opened.append(1) or open_checkpoint(*given))
    filesystem, descriptors = AllSteps(Watch(str(run), None), Options(), str(tmp_path)), len(os.listdir("/dev/fd"))
    assert (len(filesystem.listing("")), len(opened)) == (1001, 1)
    assert all("w.npy" in filesystem.listing(f"ckpt-{step}") for step in range(1000))
    assert len(os.listdir("/dev/fd")) < descriptors + 500


def test_the_real_serving_directory(corpus, mount):
    point = mount(corpus("savedmodel-tf1-two-versions"), "--all-steps")
    assert (names(point), os.readlink(point / "latest")) == (["00000123", "00000124", "latest"], "00000124")
    assert np.load(point / "00000123/a.npy") == 0.5
