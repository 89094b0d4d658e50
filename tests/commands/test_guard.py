import numpy as np
import pytest

from tests.support import cli, explorer


@pytest.fixture
def path(tmp_path):
    return explorer.saved(tmp_path)


def test_a_snapshot_brings_back_values_and_copies_none(path, state_dir):
    cli.ok("shell", path, "-c", "set head/bias 4; mv enc net")
    staged, blobs = cli.changes(path), set(state_dir.glob("*/blobs/*"))
    cli.ok("snapshot", path, "good")
    assert set(state_dir.glob("*/blobs/*")) == blobs
    cli.ok("shell", path, "-c", "undo; undo; rm notes")
    cli.ok("restore", path, "good")
    assert (cli.changes(path), explorer.values(path, "head/bias")) == (staged, [4, 4])
    cli.ok("undo", path)
    assert cli.changes(path) == {("deleted", "notes")}


def test_a_snapshot_is_replaced_or_dropped_only_on_request(path):
    cli.ok("snapshot", path, "a")
    assert "--overwrite" in cli.fails("snapshot", path, "a")
    cli.ok("snapshot", path, "a", "--overwrite")
    cli.ok("snapshot", path, "a", "--drop")
    assert "no such snapshot" in cli.fails("restore", path, "a")


def test_only_a_commit_in_place_drops_snapshots(path, tmp_path):
    cli.ok("shell", path, "-c", f"snapshot a; rm notes; commit --to {tmp_path}/new.npz")
    assert [row["name"] for row in cli.data("snapshots", path)] == ["a"]
    assert "Dropped 1 snapshot: a" in cli.ok("commit", path)
    assert cli.data("snapshots", path) == []


@pytest.mark.parametrize(
    "command",
    ["rm -r head", "mv head x", "zero /", "set head/bias 1", "rename bias b", "load head/bias x.npy", "edit notes"],
)
def test_a_frozen_tensor_refuses_every_edit_until_thawed(path, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EDITOR", "echo new >")
    np.save("x.npy", np.float32([1, 2]))
    cli.ok("shell", path, "-c", "freeze head; freeze --role other")
    assert "is frozen" in cli.fails("shell", path, "-c", command)
    assert not cli.changes(path)
    cli.ok("shell", path, "-c", f"thaw /; {command}")
    assert cli.changes(path)


def test_a_freeze_outlasts_a_commit(path):
    cli.ok("shell", path, "-c", "freeze head; rm notes; commit")
    assert cli.data("ls", path, "head", "-l")[0]["frozen"]
    assert "nothing that is frozen" in cli.fails("thaw", path, "enc")
