"""commit --backup, and putting a backup back."""

import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptfs
from ckptfs.commit.backup import MANIFEST, read_manifest
from ckptfs.errors import Refused
from ckptfs.storage import disk
from tests.support import cli, staging
from tests.support.kinds import KINDS, SAVED_MODEL, kinds
from tests.support.tf_oracle import bits

OLD = staging.values()
ZEROS = {"a": np.zeros(4, "f4")}
SHARDS, NPZ = KINDS["safetensors-shards"], KINDS["npz"]
all_kinds = pytest.mark.parametrize("kind", [*KINDS.values(), SAVED_MODEL], ids=[*KINDS, "SavedModel"])


def committed(kind, directory, **edits):
    """A checkpoint that has been changed, and its backup."""
    staging.stage(target := kind.save(directory, OLD), **(edits or {"put": ZEROS}))
    return target, Path(cli.data("commit", target, "--backup")["backup"])


def contents(directory, backups=False):
    paths = (path for path in directory.rglob("*") if path.is_file())
    names = (str(path.relative_to(directory)) for path in paths)
    return {name: (directory / name).read_bytes() for name in names if backups or ".bak" not in name}


def all_files_stand_alone(directory):
    return all(path.stat().st_nlink == 1 for path in directory.rglob("*") if path.is_file())


def first_release_backup(target, directory):
    """Hard links, and no manifest."""
    files = list(directory.iterdir())
    (backup := Path(target + ".bak")).mkdir()
    for file in files:
        os.link(file, backup / file.name)
    staging.stage(target, put=ZEROS)
    cli.ok("commit", target)
    return backup


def refusal(root, *words):
    before = staging.files_under(root)
    line = cli.fails("rollback", *words)
    assert staging.files_under(root) == before
    return line


@all_kinds
def test_a_rollback_gives_back_every_byte_and_can_itself_be_taken_back(kind, tmp_path):
    target = kind.save(run := tmp_path / "run", OLD)
    old = contents(run)
    staging.stage(target, put=ZEROS)
    backup = Path(cli.data("commit", target, "--backup")["backup"])
    assert all_files_stand_alone(run)
    new, kept, files = contents(run), staging.files_under(backup), staging.files_under(run)
    assert "Would roll" in cli.ok("rollback", target, "--dry-run") and staging.files_under(run) == files
    data = cli.data("rollback", target)
    assert (data["from"], data["backup"]) == (str(backup), f"{backup}2")
    assert contents(run) == old and kind.bits(target) == bits(OLD)
    assert staging.files_under(backup) == kept and all_files_stand_alone(run)
    assert "Nothing to roll back" in cli.ok("rollback", target)
    assert cli.data("rollback", target, data["backup"], "--no-backup")["backup"] is None
    assert contents(run) == new


@kinds("safetensors-shards", "tensorflow-shards")
def test_shards_that_the_commit_removed_come_back_and_its_own_go(kind, tmp_path):
    target, backup = committed(kind, run := tmp_path / "run", delete=[path for path in OLD if path != "a"])
    cli.ok("rollback", target)
    assert contents(run).keys() == contents(backup).keys() - {MANIFEST} and kind.bits(target) == bits(OLD)


@all_kinds
def test_a_backup_with_a_flipped_bit_is_refused(kind, tmp_path):
    target, backup = committed(kind, run := tmp_path / "run")
    for name, data in contents(backup).items():
        if name != MANIFEST:
            middle = len(data) // 2
            (backup / name).write_bytes(data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])
            assert "damaged" in refusal(run, target)
            (backup / name).unlink()
            assert "damaged" in refusal(run, target)
            (backup / name).write_bytes(data)


@kinds("safetensors-shards", "tensorflow-shards", "pytorch", "npz")
def test_a_backup_of_the_first_release_is_put_back_and_loses_its_links(kind, tmp_path):
    target = kind.save(run := tmp_path / "run", OLD)
    old = contents(run)
    first_release_backup(target, run)
    assert "has no manifest" in cli.ok("rollback", target)
    assert contents(run) == old and all_files_stand_alone(run)


@kinds("tensorflow", "pytorch", "npz")
def test_with_no_manifest_the_formats_own_checksums_find_damage(kind, tmp_path):
    backup = first_release_backup(target := kind.save(run := tmp_path / "run", OLD), run)
    largest = max(backup.iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes().replace(OLD["big"].tobytes()[:8], bytes(8)))
    os.utime(largest, (0, 0))
    assert "checksum" in refusal(run, target)


def test_copying_newer_files_over_the_checkpoint_spares_a_backup_and_is_noticed_in_a_linked_one(tmp_path):
    SHARDS.save(tmp_path / "newer", staging.values(seed=1))
    target, _ = committed(SHARDS, tmp_path / "run")
    linked = SHARDS.save(tmp_path / "linked", OLD)
    backup = first_release_backup(linked, tmp_path / "linked")
    for path in (backup, *backup.iterdir()):
        os.utime(path, (1000, 1000))
    for name in ("run", "linked"):
        shutil.copytree(tmp_path / "newer", tmp_path / name, copy_function=shutil.copy, dirs_exist_ok=True)
    cli.ok("rollback", target)
    assert SHARDS.bits(target) == bits(OLD)
    assert "written after the backup was made" in refusal(tmp_path / "linked", linked)


def test_only_a_backup_of_this_checkpoint_is_taken_though_either_may_have_moved(tmp_path):
    target, backup = committed(NPZ, run := tmp_path / "run")
    _, foreign = committed(NPZ, tmp_path / "other")
    assert f"is a backup of {tmp_path}/other/model.npz" in refusal(run, target, foreign)
    assert "nothing shows" in refusal(run, target, tmp_path / "other")
    assert "not a directory" in refusal(run, target, tmp_path / "absent")
    backup.rename(tmp_path / "archived")
    assert "no backup" in refusal(run, target)
    assert cli.data("rollback", target, tmp_path / "archived")["changed"]
    (tmp_path / "other").rename(tmp_path / "moved")
    assert "to have moved here" in cli.ok("rollback", tmp_path / "moved/model.npz")
    assert NPZ.bits(tmp_path / "moved/model.npz") == bits(OLD)


def test_the_default_is_the_backup_of_the_last_commit(tmp_path):
    target, first = committed(NPZ, run := tmp_path / "run")
    for path in ("b", "big"):
        cli.ok("zero", target, path)
        cli.ok("commit", target, "--backup")
        shutil.rmtree(first, ignore_errors=True)
    assert cli.data("rollback", target, "-n")["from"] == f"{first}3"
    os.rename(f"{first}3", first)
    assert "Name the backup" in refusal(run, target)


def test_staged_edits_and_snapshots_are_never_lost(tmp_path):
    target, _ = committed(NPZ, run := tmp_path / "run")
    cli.ok("zero", target, "b")
    assert "staged edits" in refusal(run, target) and cli.changes(target) == {("modified", "b")}
    cli.ok("snapshot", target, "early")
    cli.ok("discard", target)
    assert "early" in refusal(run, target)
    cli.ok("snapshot", target, "--drop", "early")
    cli.ok("rollback", target)
    assert bits(staging.staged(target)) == bits(OLD) and "nothing to undo" in cli.fails("undo", target)


@kinds("tensorflow", "safetensors-shards", "pytorch")
@pytest.mark.parametrize("fate", ["truncated", "emptied", "deleted"])
def test_a_checkpoint_that_no_longer_opens_can_be_rolled_back(kind, tmp_path, fate):
    target, _ = committed(kind, run := tmp_path / "run")
    for name in contents(run):
        (run / name).unlink() if fate == "deleted" else os.truncate(run / name, 40 * (fate == "truncated"))
    remains, kept = contents(run), cli.data("rollback", target)["backup"]
    assert kind.bits(target) == bits(OLD)
    assert remains.items() <= contents(Path(kept)).items() if remains else kept is None


def test_a_saved_model_with_another_program_is_not_given_the_old_variables(tmp_path):
    target, _ = committed(SAVED_MODEL, run := tmp_path / "run")
    SAVED_MODEL.save(run, {"other": OLD["a"]})
    assert "saved_model.pb: differs" in refusal(run, target)


def test_room_for_the_backup_and_the_commit_is_checked_before_either_is_written(tmp_path):
    staging.stage(target := NPZ.save(run := tmp_path / "run", OLD), put=ZEROS)
    before = staging.files_under(run)
    with (
        mock.patch.object(disk, "free_space", return_value=os.path.getsize(target) * 3 // 2),
        mock.patch.object(disk, "write_at", side_effect=AssertionError),
        mock.patch("fcntl.ioctl", side_effect=OSError(errno.EOPNOTSUPP, "")),
    ):
        assert "leave out --backup" in cli.fails("commit", target, "--backup")
    assert staging.files_under(run) == before and staging.names_under(run) == [NPZ.file_name]


def test_a_reflink_needs_no_room(tmp_path):
    def clone(descriptor, _, source):
        os.write(descriptor, os.pread(source, 1 << 20, 0))

    staging.stage(target := NPZ.save(tmp_path / "run", OLD), put=ZEROS)
    with (
        mock.patch.object(disk, "free_space", return_value=os.path.getsize(target) * 3 // 2),
        mock.patch("fcntl.ioctl", clone),
    ):
        cli.ok("commit", target, "--backup")
    cli.ok("rollback", target)
    assert NPZ.bits(target) == bits(OLD)


def test_python_rolls_back_and_then_reads_the_old_values(tmp_path):
    with ckptfs.open(target := SHARDS.save(tmp_path / "run", OLD)) as ck:
        ck.update(ZEROS)
        ck.commit(backup=True)
        assert ck.rollback() == target
        assert bits(dict(ck)) == bits(OLD) == SHARDS.bits(target)


def test_a_script_rolls_back_between_its_edits(tmp_path):
    target = NPZ.save(tmp_path / "run", OLD)
    cli.ok("shell", target, "-c", "zero a; commit --backup; zero big; discard; rollback; zero b")
    assert NPZ.bits(target) == bits(OLD) and cli.changes(target) == {("modified", "b")}


@kinds("safetensors-shards", "tensorflow", "hdf5")
def test_a_mount_shows_the_old_tensors_at_once(kind, tmp_path, mount):
    target, _ = committed(kind, tmp_path / "run", put=ZEROS, move={"b": "z"})
    mnt = Path(mount(target))
    assert not np.load(mnt / "a.npy").any() and (mnt / "z.npy").exists() and not (mnt / "b.npy").exists()
    cli.ok("rollback", mnt)
    assert bits({path: np.load(mnt / f"{path}.npy") for path in OLD}) == bits(OLD) == kind.bits(target)
    assert not (mnt / "z.npy").exists()
    np.save(mnt / "b.npy", ZEROS["a"])
    cli.ok("commit", mnt)
    assert kind.bits(target) == bits(OLD | {"b": ZEROS["a"]})


def test_a_file_that_is_open_across_a_rollback_does_not_change_its_shape(tmp_path, mount):
    target, _ = committed(NPZ, tmp_path / "run", put={"big": (wide := np.ones((2, 3), "f4"))})
    mnt = Path(mount(target))
    with open(mnt / "big.npy", "rb", buffering=0) as file:
        start = file.read(100)
        cli.ok("rollback", mnt)
        assert start + file.read() == staging.npy(wide)
    assert NPZ.bits(target) == bits(OLD)


NAMES = st.sampled_from(["", "1", "m", "../m", "/m", "\0", "\ud800"])
JSON = st.recursive(
    st.none() | st.integers() | st.floats() | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(field=st.sampled_from(["version", "checkpoint", "made_by", "time", "files"]), value=JSON)
def test_a_mutated_manifest_is_read_or_refused(tmp_path_factory, field, value):
    backup = tmp_path_factory.mktemp("backup")
    fields = {"version": 1, "checkpoint": "/m", "made_by": "commit", "time": 1, "files": {"m": [1, 2]}}
    (backup / MANIFEST).write_text(json.dumps(fields | {field: value}))
    try:
        assert all(len(entry) == 2 for entry in read_manifest(str(backup)).files.values())
    except Refused as error:
        assert str(backup) in str(error)


@kinds("tensorflow", "safetensors-shards")
@pytest.mark.parametrize(("edits", "changed"), [({"put": ZEROS}, "a"), ({"move": {"a": "z"}}, "z")])
def test_only_a_frozen_tensor_that_it_would_change_stops_a_rollback(kind, tmp_path, edits, changed):
    target, _ = committed(kind, run := tmp_path / "run", **edits)
    cli.ok("freeze", target, "b")
    cli.ok("freeze", target, changed)
    assert f"frozen ({changed})" in refusal(run, target)
    cli.ok("thaw", target, changed)
    cli.ok("rollback", target)
    assert kind.bits(target) == bits(OLD)


def test_a_graph_that_differs_is_never_seen_beside_the_other_weights(tmp_path):
    target = KINDS["tensorflow"].save(tmp_path, OLD)
    meta, index = Path(f"{target}.meta"), Path(f"{target}.index")
    meta.write_bytes(b"old graph")
    old = meta.read_bytes(), index.read_bytes()
    staging.stage(target, put=ZEROS)
    cli.ok("commit", target, "--backup")
    meta.unlink()
    meta.write_bytes(b"new graph")
    seen, replace = [], os.replace

    def watching(*paths, **options):
        replace(*paths, **options)
        seen.append((meta.read_bytes(), index.read_bytes()))

    with mock.patch("os.replace", watching), mock.patch("os.rename", watching), ckptfs.open(target) as ck:
        ck.rollback()
    assert seen[-1] == old
    assert (b"new graph", old[1]) not in seen
