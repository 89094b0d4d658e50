import os
import shutil

import numpy as np
import pytest

import ckptfs
from tests.support import cli, runs, tf_oracle


def repaired(directory):
    """The fixes. They are first only announced, and afterwards none is left."""
    before, announced = runs.contents(directory), cli.data("repair", directory)["faults"]
    assert runs.contents(directory) == before
    assert ckptfs.repair(directory, apply=True)["faults"] == announced
    assert "Nothing to repair" in cli.ok("repair", directory)
    return [fault["fix"] for fault in announced]


def latest(directory):
    return tf_oracle.tensorflow().train.latest_checkpoint(str(directory))


@pytest.mark.parametrize("make", [runs.managed, runs.saved_by_tf1])
def test_a_sound_run_is_left_alone(tmp_path, make):
    before = runs.contents(make(tmp_path, 1, 2))
    assert repaired(tmp_path) == []
    assert runs.contents(tmp_path) == before


@pytest.mark.parametrize("carry", [shutil.copytree, shutil.move])
def test_a_run_that_was_copied_or_moved_resumes_from_itself(tmp_path, carry):
    carry(runs.saved_by_tf1(tmp_path / "old", 1, 2), new := tmp_path / "new")
    assert repaired(new) == ["relocate", "relocate"]
    assert (latest(new), runs.listed(new)) == (str(new / "model.ckpt-2"), ["model.ckpt-1", "model.ckpt-2"])


def test_missing_and_incomplete_steps_are_dropped_with_their_timestamps(tmp_path):
    times = runs.state_of(runs.managed(tmp_path, 1, 2, 3, 4)).all_model_checkpoint_timestamps
    for path in tmp_path.glob("ckpt-2.*"):
        path.unlink()
    os.truncate(tmp_path / "ckpt-4.data-00000-of-00001", 3)
    assert repaired(tmp_path) == ["drop", "drop"]
    assert list(runs.state_of(tmp_path).all_model_checkpoint_timestamps) == times[::2]
    assert runs.resumed_step(tmp_path) == 3
    assert (tmp_path / "ckpt-4.index").exists()


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b'model_checkpoint_path: "ckp',
        b'model_checkpoint_path: "/gone/ckpt-7"\n',
        b'\xef\xbb\xbfmodel_checkpoint_path: "ckpt-10"\n',
        b'model_checkpoint_path: "ckpt-10"\nnovel: 1\n',
    ],
)
def test_a_state_file_that_tensorflow_cannot_use_is_written_anew(tmp_path, text):
    (runs.managed(tmp_path, 9, 10) / "checkpoint").write_bytes(text)
    assert repaired(tmp_path)
    assert runs.resumed_step(tmp_path) == 10


def test_shards_of_another_count_go_unless_a_writer_may_need_them(tmp_path):
    tensors = {"a": np.ones(2, "f4"), "b": np.zeros(2, "f4")}
    for step in (1, 2, 3):
        tf_oracle.save(tmp_path / f"m-{step}", tensors, shards=2)
        tf_oracle.save(tmp_path / f"m-{step}", tensors)
    (tmp_path / ".m-2.index.ckptfs-commit").touch()
    (tmp_path / "m-3.data-00000-of-00001").unlink()
    before = runs.contents(tmp_path)
    assert repaired(tmp_path) == ["create", "delete", "delete"]
    strays = {f"m-1.data-0000{shard}-of-00002" for shard in (0, 1)}
    assert before.keys() ^ runs.contents(tmp_path).keys() == {"checkpoint", *strays}
    assert tf_oracle.bits(tf_oracle.load(tmp_path / "m-1")) == tf_oracle.bits(tensors)


def test_the_real_runs(corpus):
    windows = corpus("tf1-windows-path-state")
    assert latest(windows) is None
    assert repaired(windows) == ["relocate"]
    assert latest(windows) == str(windows / "model")
    assert "no whole step" in cli.fails("repair", corpus("broken-missing-shard-bf16"), "--apply")
