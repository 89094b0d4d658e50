"""Another program saves after a commit was killed, or a reader opens the checkpoint in the middle of one."""

import json
import os
import shutil
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ckptfs
from ckptfs import storage
from ckptfs.commit import publish
from ckptfs.errors import Stale
from ckptfs.storage import disk
from tests.support import cli, staging
from tests.support.kinds import KINDS, kinds
from tests.support.tf_oracle import bits

SHARDS = KINDS["safetensors-shards"]
OLD, LATER = staging.values(), staging.values(seed=1)
MOVE = {"a": "a2"}


class Killed(BaseException):
    pass


def killed_before_rename(number, *words):
    """Whether the command got that far."""
    numbers, rename = count(), disk.rename

    def dying(source, target):
        if next(numbers) == number:
            raise Killed
        rename(source, target)

    with (
        mock.patch.object(disk, "rename", dying),
        mock.patch.object(publish, "recover_locked"),
        mock.patch("ckptfs.commit.in_place.take_back"),
    ):
        try:
            cli.ok(*words)
        except Killed:
            return True
    return False


def as_version_1(directory):
    for path in directory.glob(".*.ckptfs-commit"):
        fields = json.loads(path.read_text())
        del fields["marks"], fields["inode"]
        path.write_text(json.dumps(fields | {"version": 1}))


def later_save(root):
    """The files of a save with other values, whose index is the one that the commit of MOVE writes."""
    with ckptfs.open(SHARDS.save(root, LATER)) as ck:
        ck.move("a", "a2")
        ck.commit()
    return sorted(root.iterdir())


@pytest.mark.parametrize("version", [1, 2])
def test_recovery_spares_a_later_save_whose_index_has_the_same_bytes(tmp_path, version):
    files = later_save(tmp_path / "later")
    for number in count():
        run = tmp_path / str(number)
        staging.stage(target := SHARDS.save(run, OLD), move=MOVE)
        if not killed_before_rename(number, "commit", target):
            assert Path(target).read_bytes() == (tmp_path / "later" / SHARDS.file_name).read_bytes() and number > 3
            break
        if version == 1:
            as_version_1(run)
        for file in files:
            shutil.copy(file, run)
        cli.ok("discard", target)
        assert SHARDS.bits(target) == bits(staging.edited(LATER, move=MOVE))
        assert staging.names_under(run) == [file.name for file in files]


def test_recovery_spares_the_shards_of_a_save_that_has_yet_to_write_its_index(tmp_path):
    *shards, index = later_save(tmp_path / "later")
    staging.stage(target := SHARDS.save(tmp_path / "run", OLD), move=MOVE)
    assert killed_before_rename(2, "commit", target)
    for shard in shards:
        shutil.copy(shard, tmp_path / "run")
    assert "another program has saved since" in cli.run("discard", target).err
    shutil.copy(index, tmp_path / "run")
    assert SHARDS.bits(target) == bits(staging.edited(LATER, move=MOVE))


def test_recovery_does_not_remove_a_later_save_under_an_obsolete_name(tmp_path):
    lone = KINDS["safetensors"]
    source, old = lone.save(tmp_path / "source", OLD), lone.save(tmp_path / "run", OLD)
    words = ("convert", source, tmp_path / "run" / SHARDS.file_name, "--overwrite")
    with mock.patch.object(publish, "go_forward", side_effect=Killed):
        assert killed_before_rename(-1, *words)
    lone.save(tmp_path / "run", LATER)
    assert "was finished" in cli.run("commit", words[2]).err
    assert lone.bits(old) == bits(LATER)


def test_an_interrupted_commit_is_finished_in_a_copy_of_the_directory(tmp_path):
    staging.stage(target := SHARDS.save(tmp_path / "run", OLD), move=MOVE)
    assert killed_before_rename(2, "commit", target)
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=shutil.copy) / SHARDS.file_name
    assert "was finished" in cli.run("commit", copy).err
    assert SHARDS.bits(copy) == bits(staging.edited(OLD, move=MOVE)) and not list(copy.parent.glob(".*"))


def commit_values(target, values):
    with ckptfs.open(target) as ck:
        ck.update(values)
        ck.commit(compact=True)


@kinds("safetensors-shards", "tensorflow", "tensorflow-shards", "tensorflow-objects")
@pytest.mark.parametrize("by_directory", [False, True])
def test_an_open_that_overlaps_a_commit_gets_one_version(kind, tmp_path, by_directory):
    target, open_file = kind.save(tmp_path / "run", OLD), storage.open_file
    for moment in count():
        calls, new = count(), staging.values(seed=moment + 1)

        def overtaken(path, among=1, calls=calls, moment=moment, new=new):
            if next(calls) == moment:
                commit_values(target, new)
            return open_file(path, among)

        with (
            mock.patch.object(storage, "open_file", overtaken),
            ckptfs.open(tmp_path / "run" if by_directory else target) as ck,
        ):
            found = bits({path: np.array(ck[path]) for path in OLD})
        if next(calls) <= moment:
            break
        assert found == bits(new)
    assert moment > 2


def test_a_check_that_overlaps_a_commit_does_not_blame_the_checkpoint(tmp_path):
    target = KINDS["tensorflow"].save(tmp_path, OLD)

    def overtaken(_):
        with ckptfs.open(target) as ck:
            del ck["a"]
            ck.commit()
        return [("a", "not found in checkpoint")]

    with mock.patch("ckptfs.operations.check_tensorflow.complaints", overtaken):
        assert "changed it during the check" in cli.fails("check", target, "--tensorflow")


def test_a_checkpoint_that_is_replaced_at_every_try_is_said_to_be_changing(tmp_path):
    target, open_file = SHARDS.save(tmp_path, OLD), storage.open_file

    def overtaken(path, among=1):
        if path.endswith(".safetensors"):
            os.replace(shutil.copy(target, tmp_path / "next"), target)
        return open_file(path, among)

    with mock.patch.object(storage, "open_file", overtaken), pytest.raises(Stale, match="changed"):
        ckptfs.open(target)
