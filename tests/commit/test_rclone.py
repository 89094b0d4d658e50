"""Commits on a real rclone mount, judged by what reaches the store behind it."""

import errno
import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ckptfs
from ckptfs.errors import Stale
from ckptfs.storage import disk
from tests.support import cli, mounting
from tests.support.filesystems import eventually, rclone

ONES = np.ones(4, np.float32)
both_modes = pytest.mark.parametrize("mode", ["off", "writes"])


@pytest.fixture
def store(tmp_path):
    (sharded := tmp_path / "store/sharded").mkdir(parents=True)
    save_file({"a": ONES, "b": ONES}, sharded.parent / "one.safetensors")
    shards = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    for key, name in shards.items():
        save_file({key: ONES}, sharded / name)
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return sharded.parent


def sums(*files):
    try:
        return {key: value.sum() for file in files for key, value in load_file(file).items()}
    except Exception:  # an upload is under way
        return None


def sharded_sums(directory):
    index = json.loads((directory / "model.safetensors.index.json").read_text())
    return sums(*(directory / name for name in index["weight_map"].values()))


@both_modes
def test_one_file_is_committed_again_and_again_and_rolled_back(store, mode):
    with rclone(store, mode) as point:
        file = point / "one.safetensors"
        cli.ok("zero", file, "a")
        cli.ok("commit", file, "--backup")
        cli.ok("mv", file, "b", "c")
        cli.ok("commit", file)
        assert cli.changes(file) == set()
        eventually(lambda: sums(store / file.name) == {"a": 0, "c": 4})
        eventually(lambda: sums(store / "one.safetensors.bak" / file.name) == {"a": 4, "b": 4})
        cli.ok("rollback", file)
        eventually(lambda: sums(store / file.name) == {"a": 4, "b": 4})
        assert not list(point.glob(".*"))


@pytest.mark.parametrize("mode", ["off", "writes", "full"])
def test_one_mount_commits_again_and_again(store, tmp_path, mode):
    with rclone(store, mode) as point, mounting.Mounts(tmp_path) as mount:
        mounted = mount(point / "one.safetensors")
        for number in range(2, 6):
            np.save(mounted / "a.npy", ONES * number)
            cli.ok("commit", mounted)
            assert [np.load(mounted / name).sum() for name in ("a.npy", "b.npy")] == [4 * number, 4]
        eventually(lambda: sums(store / "one.safetensors") == {"a": 20, "b": 4})


def test_a_changed_time_is_a_change_only_with_other_bytes(store):
    with rclone(store, "writes") as point, ckptfs.open(file := point / "one.safetensors") as checkpoint:
        for number in (2, 3, 4):
            before = file.stat().st_mtime_ns
            checkpoint["a"] = ONES * number
            checkpoint.commit()
            os.utime(file, ns=(before, before))  # as rclone does when another program closes the replaced file
            assert checkpoint["a"].sum() == 4 * number
        checkpoint["b"] = ONES * 5
        file.write_bytes(theirs := file.read_bytes()[:-4] + bytes(4))
        with pytest.raises(Stale):
            checkpoint.commit()
        assert file.read_bytes() == theirs
        checkpoint.discard()


@both_modes
def test_shards_are_replaced_only_where_they_reach_the_store_in_order(store, mode):
    with rclone(store, mode) as point:
        model, names = point / "sharded", sorted(os.listdir(store / "sharded"))
        cli.ok("zero", model, "*")
        cli.ok("commit", model, "--to", f"{point}/copy/")
        eventually(lambda: sums(*(store / "copy").glob("*.safetensors")) == {"a": 0, "b": 0})
        if mode == "off":
            cli.ok("commit", model)
            assert (sharded_sums(store / "sharded"), cli.changes(model)) == ({"a": 0, "b": 0}, set())
        else:
            assert "rclone's write cache" in cli.fails("commit", model)
            assert (sharded_sums(store / "sharded"), len(cli.changes(model))) == ({"a": 4, "b": 4}, 2)
        assert sorted(os.listdir(model)) == names


def test_a_bundle_is_rewritten_where_it_cannot_be_appended_to(store, tmp_path):
    cli.ok("convert", store / "one.safetensors", store / "tf/model.ckpt", "--format", "tensorflow")
    np.save(tmp_path / "new.npy", ONES * 2)
    with rclone(store, "off") as point:
        cli.ok("load", point / "tf/model.ckpt", "c", tmp_path / "new.npy")
        assert cli.data("commit", point / "tf/model.ckpt")["method"] == "rewritten"
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(store / "tf/model.ckpt"))
    assert [reader.get_tensor(key).sum() for key in "abc"] == [4, 4, 8]


@pytest.mark.parametrize("failures", [1, 9])
def test_a_rename_that_deletes_its_target_and_then_fails_loses_nothing(store, monkeypatch, failures):
    attempts = []

    def rename(source, target):
        if target.endswith("/one.safetensors") and len(attempts) < failures:
            attempts.append(source)
            disk.unlink(target)
            raise OSError(errno.EIO, "Input/output error")
        os.replace(source, target)

    with rclone(store, "off") as point:
        file = point / "one.safetensors"
        cli.ok("zero", file, "a")
        monkeypatch.setattr(disk, "rename", rename)
        if failures == 1:
            cli.ok("commit", file)
        else:
            said = cli.fails("commit", file)
            assert f"Rename {attempts[0]} to it" in said
            shutil.move(attempts[0], file)
        assert (sums(store / file.name), cli.changes(file)) == ({"a": 0, "b": 4}, set())
