import errno
import re

import numpy as np
import pytest

from ckptfs.storage import disk
from tests.support import cli, tf_oracle
from tests.support.tf_oracle import bits

A, B, C = (np.float32([number]) for number in range(3))


@pytest.fixture
def prefix(tmp_path):
    prefix = tf_oracle.save(tmp_path / "model", {"x//a": A, "x///b//c": B, "other": C})
    cli.ok("mv", prefix, "other", "kept")
    return prefix


def assert_only_the_move_is_staged(prefix):
    assert cli.changes(prefix) == {("renamed", "other", "kept")}
    assert "x//a" in tf_oracle.load(prefix)
    assert "kept" in cli.ok("undo", prefix)


def test_repair_collapses_slashes_along_with_the_staged_edits(prefix):
    cli.ok("set", prefix, "x//a", "2")
    cli.ok("commit", prefix, "--repair")
    assert bits(tf_oracle.load(prefix)) == bits({"x/a": C, "x/b/c": B, "kept": C})
    assert not cli.changes(prefix)


def test_a_dry_run_and_a_new_checkpoint_leave_the_stage(prefix, tmp_path):
    assert len(cli.data("commit", prefix, "--repair", "--dry-run")["changes"]) == 3
    cli.ok("commit", prefix, "--repair", "--to", tmp_path / "new")
    assert bits(tf_oracle.load(tmp_path / "new")) == bits({"x/a": A, "x/b/c": B, "kept": C})
    assert_only_the_move_is_staged(prefix)


def test_a_new_checkpoint_says_that_edits_are_staged_only_if_some_are(prefix, tmp_path):
    assert "its edits are still staged" in cli.ok("commit", prefix, "--repair", "--to", tmp_path / "first")
    cli.ok("discard", prefix)
    assert (
        "The original is unchanged." in cli.ok("commit", prefix, "--repair", "--to", tmp_path / "second").splitlines()
    )


def test_a_collision_is_refused_until_the_name_is_free(tmp_path):
    prefix = tf_oracle.save(tmp_path / "model", {"x//a": A, "x/a": B})
    assert "x//a: would collide with x/a" in cli.fails("commit", prefix, "--repair")
    assert not cli.changes(prefix)
    cli.ok("shell", prefix, "-c", "rm x/a; commit --repair")
    assert bits(tf_oracle.load(prefix)) == bits({"x/a": A})


def test_a_failure_leaves_the_stage(prefix, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(disk, "write_at", full)
        assert "No space" in cli.fails("commit", prefix, "--repair")
    assert_only_the_move_is_staged(prefix)


def test_a_real_checkpoint_is_repaired(corpus):
    directory = corpus("tf1-double-slash-names")
    before = tf_oracle.load(directory)
    cli.ok("commit", directory, "--repair")
    assert bits(tf_oracle.load(directory)) == bits({re.sub("/+", "/", key): value for key, value in before.items()})
