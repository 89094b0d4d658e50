"""Promise 6: damage is found, stays with its tensor, and is never given a fresh checksum."""

import errno
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ckptfs.errors import Damaged
from ckptfs.operations import commit
from ckptfs.vfs.mounted import MountedCheckpoint
from ckptfs.workspace import Workspace, locate
from tests.support import cli, dcp_oracle, mounting, staging, tf_oracle
from tests.support.kinds import KINDS, kinds
from tests.support.tf_oracle import bits

VALUES = staging.values()
CHECKED = [name for name, kind in KINDS.items() if kind.has_checksums]
# The start of `big`, with one bit flipped.
FLIPPED = bytes([VALUES["big"].tobytes()[0] ^ 1]) + VALUES["big"].tobytes()[1:64]


def damaged(kind, directory):
    target = kind.save(directory, VALUES)
    for path in filter(Path.is_file, directory.rglob("*")):
        path.write_bytes(path.read_bytes().replace(VALUES["big"].tobytes()[:64], FLIPPED))
    assert is_flagged(target)
    return target


def is_flagged(target):
    """Whether the format's own checksums show damage."""
    if Path(target).is_dir():
        return dcp_oracle.fails_a_checksum(target)
    if str(target).endswith(".json"):
        return any(map(is_flagged, Path(target).parent.glob("*.bin")))
    if zipfile.is_zipfile(target):
        with zipfile.ZipFile(target) as archive:
            return archive.testzip() is not None
    try:
        if Path(f"{target}.index").exists():
            tf_oracle.load(target)
    except tf_oracle.tensorflow().errors.OpError as error:
        return "Checksum does not match" in error.message
    return False


@kinds(*CHECKED)
def test_a_damaged_tensor_can_be_neither_read_nor_partly_overwritten_and_the_rest_can(tmp_path, kind):
    with staging.workspace(damaged(kind, tmp_path)) as workspace:
        filesystem = MountedCheckpoint(workspace)
        handle = filesystem.open("big.npy", os.O_RDWR)
        with pytest.raises(Damaged):
            handle.read_into(2000, memoryview(bytearray(4)))
        with pytest.raises(Damaged):
            handle.write(2000, memoryview(b"1234"))
        handle.release()
        assert not workspace.has_edits()
        assert staging.read_file(filesystem, "big2.npy") == staging.npy(VALUES["big2"])


def test_damage_is_eio_on_a_mount(tmp_path, mount):
    point = mount(damaged(KINDS["tensorflow"], tmp_path / "run"))
    with mounting.refused(errno.EIO):
        (point / "big.npy").read_bytes()
    assert np.load(point / "big2.npy").tobytes() == VALUES["big2"].tobytes()


@kinds(*CHECKED, "keras")
@pytest.mark.parametrize(
    "script",
    [
        ["mv big moved", "commit"],
        ["rm big2", "mv big big2", "commit"],
        ["cp big copy", "rm big", "commit"],
        ["zero a", "commit"],
        ["rm big2", "commit"],
        ["cast big float64", "commit"],
        ["commit --compact"],
    ],
    ids="; ".join,
)
def test_no_commit_in_place_hides_damage(tmp_path, kind, script):
    target = damaged(kind, tmp_path)
    for verb, *words in map(str.split, script):
        result = cli.run(verb, target, *words)
        assert result.status == 0 or "checksum" in result.err, result
    assert is_flagged(target)


@kinds(*CHECKED, "keras")
@pytest.mark.parametrize("verify", [True, False], ids=["verifying", "no-verify"])
def test_no_copy_hides_damage(tmp_path, kind, verify):
    with Workspace(locate(damaged(kind, tmp_path / "run")), "edit", verify) as workspace:
        for name in (kind.file_name, "copy.ckpt", "copy.npz", "copy.pt", "copy.safetensors"):
            try:
                commit.commit(workspace, commit.CommitOptions(to=str(tmp_path / "out" / name)))
            except Damaged:
                assert not list(tmp_path.glob(f"out/*{name}*"))
            else:
                assert is_flagged(tmp_path / "out" / name), name


@kinds(*CHECKED)
def test_a_damaged_tensor_can_be_moved(tmp_path, kind):
    target = damaged(kind, tmp_path)
    staging.stage(target, move={"big": "moved"})
    cli.ok("commit", target)
    assert "checksum" in cli.fails("cat", target, "moved")


@kinds(*CHECKED)
@pytest.mark.parametrize("edits", [{"delete": ["big"]}, {"put": {"big": VALUES["big"]}}], ids=["deleting", "replacing"])
def test_damage_ends_with_its_tensor(tmp_path, kind, edits):
    target = damaged(kind, tmp_path)
    staging.stage(target, **edits)
    cli.ok("commit", target)
    assert not is_flagged(target)
    assert kind.bits(target) == bits(staging.edited(VALUES, **edits))
