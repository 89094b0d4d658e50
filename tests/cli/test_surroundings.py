"""Full and foreign disks, missing permissions, locales, closed streams and Ctrl-C."""

import errno
import json
import os
import subprocess
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ckptfs.mount import client
from ckptfs.storage import disk
from tests.support import cli
from tests.support.filesystems import ckptfs, eventually, exfat, mounted, require, without_privileges

ONES = np.ones(4, np.float32)


@pytest.fixture
def model(tmp_path):
    save_file({"a": ONES, "é": ONES}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("last", ["discard", "commit"])
def test_a_full_stage_disk_still_lets_edits_be_seen_and_got_rid_of(model, tmp_path, monkeypatch, last):
    with mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=8m", "tmpfs") as small:
        monkeypatch.setenv("CKPTFS_STATE_DIR", str(small / "state"))
        cli.ok("mv", model, "a", "b")
        with pytest.raises(OSError, match="No space"):
            (small / "filler").write_bytes(bytes(8 << 20))
        assert "b" in cli.ok("ls", model)
        assert cli.changes(model) == {("renamed", "a", "b")}
        cli.ok("commit", model, "--to", tmp_path / "copy.safetensors")
        assert set(load_file(tmp_path / "copy.safetensors")) == {"b", "é"}
        assert "full" in cli.fails("rm", tmp_path / "copy.safetensors", "b")
        cli.ok(last, model)
        assert (cli.changes(model), "b" in load_file(model)) == (set(), last == "commit")


def test_a_home_that_cannot_be_entered_stops_only_edits(model, tmp_path):
    (home := tmp_path / "home").mkdir(mode=0)
    place = {"before": without_privileges(), "HOME": str(home), "CKPTFS_STATE_DIR": "", "XDG_STATE_HOME": ""}
    assert ckptfs("ls", model, **place).returncode == 0
    assert b"Set CKPTFS_STATE_DIR" in ckptfs("rm", model, "a", **place).stderr
    home.chmod(0o700)


def test_stages_on_exfat_work_but_a_mount_and_doctor_say_why_not(model, tmp_path, monkeypatch):
    with exfat(tmp_path / "stick") as stick:
        monkeypatch.setenv("CKPTFS_STATE_DIR", str(stick / "state"))
        cli.ok("mv", model, "a", "b")
        assert "cannot hold the socket" in cli.fails("mount", model, tmp_path / "mnt")
        doctor = ckptfs("doctor")  # it sets variables of its process
        assert doctor.returncode == 1 and b"cannot hold the socket" in doctor.stdout
        cli.ok("commit", model)
    assert "b" in load_file(model)


@pytest.mark.parametrize("is_late", [False, True])
def test_ctrl_c_says_whether_the_commit_took_effect(model, monkeypatch, is_late):
    def rename(source, target):
        if is_late:
            os.replace(source, target)
        raise KeyboardInterrupt

    cli.ok("mv", model, "a", "b")
    with monkeypatch.context() as patch:
        patch.setattr(disk, "rename", rename)
        result = cli.run("commit", model)
    assert result.status == 130
    assert ("had been written" in result.err, "b" in load_file(model), not cli.changes(model)) == (is_late,) * 3


@pytest.mark.parametrize("is_late", [False, True])
def test_ctrl_c_hears_from_a_mount_whether_the_commit_took_effect(model, mount, monkeypatch, is_late):
    point, receive, once = mount(model), client.receive, threading.Lock()
    cli.ok("mv", point, "a", "b")

    def interrupted(stream):
        if once.acquire(blocking=False):
            eventually(lambda: not is_late or "b" in load_file(model))
            raise KeyboardInterrupt
        return receive(stream)

    monkeypatch.setattr(client, "receive", interrupted)
    result = cli.run("commit", point)
    assert (result.status, "had been written" in result.err) == (130, "b" in load_file(model))


def test_a_script_whose_commit_fails_says_once_where_its_edits_are(model, monkeypatch):
    def rename(source, target):
        if target == str(model):
            raise OSError(errno.EIO, "Input/output error")
        os.replace(source, target)

    monkeypatch.setattr(disk, "rename", rename)
    said = cli.run("shell", model, "-c", "mv a b; commit").err
    assert "is unchanged" in said and "taken back" in said and "still staged" not in said
    assert cli.changes(model) == set()


@pytest.mark.parametrize("locale", ["C", "latin1"])
def test_names_and_stages_are_the_same_in_any_locale(model, tmp_path, locale):
    require("localedef")
    if locale != "C":
        subprocess.run(["localedef", "-i", "en_US", "-f", "ISO-8859-1", tmp_path / locale], check=True)
    place = {"LC_ALL": locale, "LOCPATH": str(tmp_path), "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    model = model.rename(tmp_path / "modèle.safetensors")
    cli.ok("mv", model, "a", "日")
    assert ckptfs("save", model, "/", f"{tmp_path}/out/", **place).returncode == 0
    assert set(os.listdir(tmp_path / "out")) == {"日.npy", "é.npy"}


@pytest.mark.parametrize(
    ("redirection", "status", "said"), [(">&-", 0, b""), ("<&- >&- 2>&-", 0, b""), (">/dev/full", 2, b"been written\n")]
)
def test_a_commit_whose_output_goes_nowhere(model, redirection, status, said):
    cli.ok("mv", model, "a", "b")
    result = ckptfs("commit", model, before=["sh", "-c", f'"$@" {redirection}', "sh"])
    assert (result.returncode, result.stderr[-13:], "b" in load_file(model)) == (status, said, True)


def make_run(directory):
    for number in (1, 2, 3):
        (step := directory / f"checkpoint-{number}").mkdir(parents=True)
        save_file({"a": ONES}, step / "model.safetensors")
        (step / "notes.txt").write_text("notes")
    return directory


def test_gc_keeps_what_it_may_not_delete_and_goes_on(tmp_path):
    run = make_run(tmp_path / "run")
    (trash := run / ".ckptfs-trash-00").mkdir()
    (trash / "file").write_text("left by an earlier gc")
    for directory in (trash, run / "checkpoint-1"):
        directory.chmod(0o555)
    result = ckptfs("gc", run, "--keep-last", "1", "--apply", "--json", before=without_privileges())
    report = json.loads(result.stdout)
    assert report["steps"][0]["reasons"] == ["you may not delete it"]
    assert report["freed"] == report["steps"][1]["bytes"] and trash.name in report["warnings"][0]
    assert sorted(os.listdir(run)) == [trash.name, "checkpoint-1", "checkpoint-3"]


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_gc_deletes_steps_of_an_overlays_lower_layer(tmp_path, monkeypatch, is_interrupted):
    def stop(path):
        raise KeyboardInterrupt

    with mounted(tmp_path / "layers", "-t", "tmpfs", "tmpfs") as layers:
        make_run(layers / "lower")
        for name in ("upper", "work"):
            (layers / name).mkdir()
        options = f"lowerdir={layers}/lower,upperdir={layers}/upper,workdir={layers}/work,redirect_dir=off"
        with mounted(tmp_path / "run", "-t", "overlay", "-o", options, "overlay") as run:
            if is_interrupted:
                with monkeypatch.context() as patch:
                    patch.setattr(disk, "remove_tree", stop)
                    assert cli.run("gc", run, "--keep-last", "1", "--apply").status == 130
            cli.ok("gc", run, "--keep-last", "1", "--apply")
            assert os.listdir(run) == ["checkpoint-3"]
