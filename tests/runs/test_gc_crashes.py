"""gc and repair, stopped or failed at every durable call."""

import errno
import os
import shutil

import pytest

from tests.support import cli, runs, tf_oracle
from tests.support.crashing import SimulatedDisk


def survives(run, words, check):
    """After any crash or error `check` holds, and running the command again ends as an undisturbed run does."""
    with SimulatedDisk(run) as simulated:
        cli.ok(*words)
        finished = runs.contents(run), sorted(os.listdir(run))

        def check_and_finish(result=None):
            assert result is None or (result.status, len(result.err.splitlines())) == (2, 1)
            check()
            cli.ok(*words)
            assert (runs.contents(run), sorted(os.listdir(run))) == finished

        assert simulated.crash_everywhere(lambda: cli.ok(*words), check_and_finish, recover=lambda: cli.ok(*words)) > 3
        assert simulated.fail_everywhere(lambda: cli.run(*words), check_and_finish, errno.ENOSPC) > 3


def test_the_manager_resumes_after_a_crash_at_any_point(tmp_path):
    run = runs.managed(tmp_path / "run", 1, 2, 3, 4)
    (run / "ckpt-1.meta").write_bytes(b"graph")
    times = dict(zip(runs.listed(run), runs.state_of(run).all_model_checkpoint_timestamps, strict=True))

    def check():
        assert runs.resumed_step(run) == 4
        assert runs.listed(run) in (list(times), ["ckpt-2", "ckpt-4"])
        assert list(runs.state_of(run).all_model_checkpoint_timestamps) == [times[name] for name in runs.listed(run)]
        for name in runs.listed(run):
            assert tf_oracle.load(run / name)

    survives(run, ["gc", run, "--keep-every", 2, "--apply"], check)


def test_a_directory_is_whole_or_gone_after_a_crash(tmp_path):
    run = tmp_path / "run"
    for step in (1, 2, 3):
        runs.safetensors_at(run / f"step_{step}", "model.safetensors", "assets/a.safetensors")
    whole = runs.contents(run / "step_3")

    def check():
        assert (run / "step_3").exists()
        assert all(runs.contents(path) == whole for path in run.glob("step_*"))

    survives(run, ["gc", run, "--keep-last", 1, "--apply"], check)


def test_a_new_save_under_a_half_deleted_name_is_not_taken_for_the_old(tmp_path, monkeypatch):
    run, unlink = runs.managed(tmp_path / "run", 1, 2), os.unlink

    def die_at_the_data(path):
        if ".data-" in path:
            raise SystemExit
        unlink(path)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "unlink", die_at_the_data)
        cli.run("gc", run, "--keep-last", 1, "--apply")
    (run / "ckpt-1.data-00000-of-00001").write_bytes(b"being saved")
    cli.ok("gc", run, "--keep-last", 1, "--apply")
    assert (run / "ckpt-1.data-00000-of-00001").read_bytes() == b"being saved"


def test_repair_leaves_the_old_state_file_or_the_new(tmp_path):
    run = shutil.copytree(runs.saved_by_tf1(tmp_path / "original", 1, 2), tmp_path / "run")
    (run / "model.ckpt-1.data-00001-of-00002").write_bytes(b"stray")

    def check():
        assert tf_oracle.load(runs.state_of(run).model_checkpoint_path)["w"].tolist() == [2, 2, 2]

    survives(run, ["repair", run, "--apply"], check)
