"""Only the owner reaches staged edits, and a name never speaks to the terminal."""

import os
import re
import stat
from pathlib import Path

import numpy as np
import pytest

from tests.support import cli, staging
from tests.support.kinds import KINDS

NASTY = "red\x1b[31m\tcell\nline\r\x07\x9b\u202e"


@pytest.fixture
def generous_umask():
    previous = os.umask(0)
    yield
    os.umask(previous)


def test_the_stage_the_socket_and_the_mount_are_the_owners_alone(tmp_path, state_dir, generous_umask, mount):
    point = mount(KINDS["npz"].save(tmp_path, staging.values()))
    np.save(point / "a.npy", np.ones(4, np.float32))
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (state_dir, *state_dir.rglob("*"))}
    assert {"socket", "stage.db", "blobs"} <= set(modes)
    assert {name: oct(mode) for name, mode in modes.items() if mode & 0o077} == {}
    (line,) = (line for line in Path("/proc/self/mountinfo").read_text().splitlines() if f" {point} " in line)
    assert f"user_id={os.getuid()}," in line and "allow_" not in line


def test_a_stage_that_belongs_to_another_user_is_refused(tmp_path, monkeypatch):
    target = KINDS["npz"].save(tmp_path, staging.values())
    cli.ok("rm", target, "a")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    for verb in ("status", "commit"):
        assert "another user's" in cli.fails(verb, target)


def test_control_characters_in_names_are_escaped_in_everything_that_is_printed(tmp_path):
    values = {f"{NASTY}/{name}": np.ones(2, np.float32) for name in (NASTY, "w")}
    target = KINDS["tensorflow"].save(tmp_path / NASTY, values)
    for words in [
        ("ls", target),
        ("tensors", target),
        ("stats", target),
        ("mv", target, f"{NASTY}/w", f"{NASTY}/{NASTY}2"),
        ("status", target),
        ("diff", target),
        ("stages",),
        ("cat", target, NASTY + "?"),
        ("commit", target, "--dry-run"),
        ("undo", target),
    ]:
        result = cli.run(*words)
        printed = result.out + result.err
        assert r"red\x1b[31m\tcell\nline" in printed, words
        assert not re.search("[\x1b\r\x07\x9b\u202e]|\tcell|\nline", printed), words
