"""Promise 5: a trainer, or another ckptfs, changes the checkpoint."""

import errno
import os
import shutil

import numpy as np
import pytest

from ckptfs.errors import Stale
from ckptfs.operations.commit import commit
from ckptfs.storage import disk
from ckptfs.vfs.mounted import MountedCheckpoint
from tests.support import cli, mounting, processes, staging
from tests.support.kinds import KINDS, every_kind, kinds
from tests.support.tf_oracle import bits

OLD, TRAINED = staging.values(), staging.values(seed=1)
MINE = np.float32([1, 2, 3, 4])
TENSORFLOW = KINDS["tensorflow"]


def train(kind, run, in_place=False):
    """Other values under the same names, shapes and file sizes."""
    kind.save(run.with_name("next"), TRAINED)
    for path in [path for path in run.with_name("next").rglob("*") if path.is_file()]:
        old = run / path.relative_to(run.with_name("next"))
        shutil.copyfile(path, old) if in_place else path.replace(old)


@every_kind
@pytest.mark.parametrize("in_place", [False, True], ids=["replaced", "overwritten"])
def test_a_change_between_commands_stops_commit_and_the_staged_values_can_be_saved(tmp_path, kind, in_place):
    target = kind.save(tmp_path / "run", OLD)
    staging.stage(target, put={"a": MINE}, move={"b": "z"})
    train(kind, tmp_path / "run", in_place)
    for words in [("commit",), ("commit", "--to", tmp_path / "out" / kind.file_name), ("rm", "big"), ("cat", "z")]:
        assert "another program changed" in cli.fails(words[0], target, *words[1:])
    assert "another program changed" in cli.ok("status", target)
    cli.ok("save", target, "a", tmp_path / "a.npy")
    assert np.load(tmp_path / "a.npy").tolist() == MINE.tolist()
    cli.ok("discard", target)
    assert bits(staging.staged(target)) == kind.bits(target) == bits(TRAINED)


@every_kind
@pytest.mark.parametrize("in_place", [False, True], ids=["replaced", "overwritten"])
def test_an_open_checkpoint_gives_its_original_bytes_or_says_that_it_is_stale(tmp_path, kind, in_place):
    target = kind.save(tmp_path / "run", OLD)
    with staging.workspace(target) as workspace:
        filesystem = MountedCheckpoint(workspace)
        staging.write_file(filesystem, "a.npy", staging.npy(MINE))
        train(kind, tmp_path / "run", in_place)
        if in_place:
            with pytest.raises(Stale):
                staging.read_file(filesystem, "big.npy")
        else:
            assert staging.read_file(filesystem, "big.npy") == staging.npy(OLD["big"])
        with pytest.raises(Stale):
            commit(workspace)
        assert staging.read_file(filesystem, "a.npy") == staging.npy(MINE)
    assert kind.bits(target) == bits(TRAINED)


def test_a_mount_reports_an_overwrite_as_estale_and_discard_shows_the_new_checkpoint(tmp_path, mount):
    point = mount(TENSORFLOW.save(tmp_path / "run", OLD))
    np.save(point / "a.npy", MINE)
    train(TENSORFLOW, tmp_path / "run", in_place=True)
    with mounting.refused(errno.ESTALE):
        (point / "big.npy").read_bytes()
    with mounting.refused(errno.ESTALE):
        mounting.control(point, "commit")
    assert np.load(point / "a.npy").tolist() == MINE.tolist()
    mounting.control(point, "discard")
    assert bits(mounting.arrays_in(point)) == bits(TRAINED)


def test_a_checkpoint_that_is_deleted_under_a_mount_can_still_be_written_elsewhere_whole(tmp_path, mount):
    point = mount(TENSORFLOW.save(tmp_path / "run", OLD))
    np.save(point / "a.npy", MINE)
    shutil.rmtree(tmp_path / "run")
    assert "another program changed" in cli.fails("commit", point)
    cli.fails("discard", point)
    cli.ok("commit", point, "--to", tmp_path / "rescued")
    assert TENSORFLOW.bits(tmp_path / "rescued") == bits(OLD | {"a": MINE})
    assert not (tmp_path / "run").exists()


def test_a_checkpoint_that_was_only_touched_does_not_cost_the_edits(tmp_path, mount):
    target = TENSORFLOW.save(tmp_path / "run", OLD)
    np.save((point := mount(target)) / "a.npy", MINE)
    os.utime(target + ".index", ns=(0, 0))
    for verb in ("discard", "undo", "commit"):
        cli.ok(verb, point)
    assert TENSORFLOW.bits(target) == bits(OLD | {"a": MINE})


@kinds("tensorflow", "safetensors-shards", "npz")
@pytest.mark.parametrize("call", ["open_new", "sync"])
@pytest.mark.parametrize("to", [False, True], ids=["in place", "to"])
def test_a_trainer_that_saves_in_the_middle_of_a_commit_wins(tmp_path, monkeypatch, kind, call, to):
    target = kind.save(tmp_path / "run", OLD)
    staging.stage(target, put={"a": MINE})
    real, once, place = getattr(disk, call), iter([True]), tmp_path / ("out" if to else "run")

    def interfere(*arguments):
        if next(once, False):
            train(kind, place)
        return real(*arguments)

    monkeypatch.setattr(disk, call, interfere)
    assert "another program" in cli.fails("commit", target, *["--to", place / kind.file_name] * to)
    assert kind.bits(place / kind.file_name) == bits(TRAINED)
    assert not [name for name in os.listdir(place) if name.startswith(".")]
    assert staging.staged(target)["a"].tolist() == MINE.tolist()


def test_a_second_mount_is_refused_and_commands_go_to_the_first(tmp_path, mount):
    target = TENSORFLOW.save(tmp_path / "run", OLD)
    point = mount(target)
    assert f"is mounted at {point}" in cli.fails("mount", target + ".index", tmp_path / "second")
    assert not (tmp_path / "second").exists()
    cli.ok("rm", target, "a")
    assert not (point / "a.npy").exists()


def test_commits_of_one_stage_at_once_apply_it_once(tmp_path):
    target = TENSORFLOW.save(tmp_path, OLD)
    staging.stage(target, move={"a": "b", "b": "a"})
    results = list(map(processes.finish, [processes.start("commit", target) for _ in range(3)]))
    assert sorted((status, out.split()[0]) for status, out, _ in results) == [(0, "Committed"), *[(0, "Nothing")] * 2]
    assert TENSORFLOW.bits(target) == bits(OLD | {"a": OLD["b"], "b": OLD["a"]})


@kinds("tensorflow", "safetensors-shards")
def test_of_two_users_who_commit_at_once_one_is_refused_and_keeps_the_stage(tmp_path, monkeypatch, kind):
    target, running = kind.save(tmp_path / "run", OLD), {}
    announce = "from ckptfs.storage import disk\nlocked = disk.locked\n"
    announce += "disk.locked = lambda path: print(flush=True) or locked(path)"
    with disk.locked(str(tmp_path / "run")):
        for path in ("a", "b"):
            monkeypatch.setenv("CKPTFS_STATE_DIR", str(tmp_path / path))
            staging.stage(target, put={path: MINE})
            running[path] = processes.start("commit", target, before=announce)
            running[path].stdout.readline()
    statuses = {processes.finish(process)[0]: path for path, process in running.items()}
    assert kind.bits(target) == bits(OLD | {statuses[0]: MINE})
    monkeypatch.setenv("CKPTFS_STATE_DIR", str(tmp_path / statuses[2]))
    assert staging.staged(target)[statuses[2]].tolist() == MINE.tolist()
