"""Promises 1 and 2: nothing is written before commit, and then nothing but what was edited changes."""

import numpy as np

from tests.support import cli, staging
from tests.support.kinds import KINDS, every_kind, kinds
from tests.support.tf_oracle import bits

# Conversion through Python floats, or to a canonical NaN, would change these.
AWKWARD = {
    "nans": np.uint32([0x7FC00001, 0xFFC12345, 0x7F800001, 0x80000000, 1]).view(np.float32),
    "half": np.uint16([0x7C01, 0x8000, 1]).view(np.float16),
    "wide": np.int64([2**63 - 1, -(2**63)]),
    "scalar": np.array(0.1),
    "empty": np.zeros((0, 3), np.int32),
    "flags": np.array([True, False]),
}


@every_kind
def test_no_command_but_commit_touches_the_checkpoint(tmp_path, kind):
    target = kind.save(tmp_path / "run", staging.values())
    np.save(tmp_path / "new.npy", np.ones(4, np.float32))
    before = staging.files_under(tmp_path / "run")
    for verb, *words in [
        ("mv", "a", "z"),
        ("load", "b", tmp_path / "new.npy"),
        ("rm", "s/c"),
        ("snapshot", "first"),
        ("cast", "big", "float16"),
        ("commit", "--dry-run", "--compact", "--backup"),
        ("commit", "--to", tmp_path / "out" / kind.file_name),
        ("undo",),
        ("discard",),
        ("restore", "first"),
    ]:
        cli.ok(verb, target, *words)
        assert staging.files_under(tmp_path / "run") == before, verb


def test_commands_that_only_look_create_nothing(tmp_path, state_dir):
    target = KINDS["tensorflow"].save(tmp_path, staging.values())
    before = staging.files_under(tmp_path)
    for verb, *words in [("status",), ("tensors",), ("cat", "a"), ("commit", "--dry-run"), ("check",)]:
        cli.ok(verb, target, *words)
    assert staging.files_under(tmp_path) == before
    assert not state_dir.exists()


def test_neither_closing_nor_syncing_nor_unmounting_commits(tmp_path, mount):
    target = KINDS["tensorflow"].save(tmp_path / "run", staging.values())
    before, point = staging.files_under(tmp_path / "run"), mount(target)
    mapped = np.load(point / "big.npy", mmap_mode="r+")
    mapped[:] = 7
    mapped.flush()
    del mapped
    (point / "a.npy").unlink()
    assert "2 edits remain staged" in cli.ok("umount", point)
    assert staging.files_under(tmp_path / "run") == before
    mount(target, at=point)
    assert "Resumed 2 staged edits" in mount.said
    assert (np.load(point / "big.npy") == 7).all()


@every_kind
def test_tensors_that_were_not_edited_keep_every_bit_through_each_way_of_committing(tmp_path, kind):
    expected = staging.values() | {key: value for key, value in AWKWARD.items() if kind.has_bool or key != "flags"}
    target = kind.save(tmp_path, expected)
    for edits, flags in [
        ({"move": {"a": "z", "nans": "moved/nans"}}, []),
        ({"put": {"b": np.ones(4, np.float32), "new": np.int32([1])}}, []),
        ({"delete": ["big"]}, []),
        ({}, ["--compact"]),
    ]:
        staging.stage(target, **edits)
        cli.ok("commit", target, *flags)
        expected = staging.edited(expected, **edits)
        assert kind.bits(target) == bits(expected)


@kinds("tensorflow", "safetensors", "pytorch", "npz")
def test_a_copy_in_another_format_keeps_every_bit(tmp_path, kind):
    source = KINDS["hdf5"].save(tmp_path, AWKWARD)
    cli.ok("commit", source, "--to", tmp_path / kind.file_name)
    assert kind.bits(tmp_path / kind.file_name) == bits(AWKWARD)


def test_umount_does_not_suggest_a_commit_that_would_be_refused(tmp_path, mount):
    point = mount(target := KINDS["npz"].save(tmp_path / "run", staging.values()))
    (point / "a.npy").unlink()
    np.savez(target, a=np.ones(3))
    said = cli.ok("umount", point)
    assert "the checkpoint has changed" in said
    assert "ckptfs commit" not in said
    assert "changed" in cli.fails("commit", target)
