"""A staged tensor whose value is not to be had is an error wherever it is read, and never a stand-in."""

import errno
import os

import numpy as np
import pytest

from tests.support import cli, mounting, staging
from tests.support.kinds import KINDS

MINE = np.float32([1, 2, 3, 4])


@pytest.fixture
def stale(tmp_path):
    target = KINDS["safetensors"].save(tmp_path / "run", staging.values())
    staging.stage(target, put={"b": MINE}, move={"a": "z"})
    cli.ok("cp", target, "big", "twin")
    os.utime(target, ns=(0, 0))
    return target


@pytest.mark.parametrize(
    "command",
    [
        "save / {}/rescue.npz",
        "save / {}/rescue/",
        "save z {}/z.npy",
        "save twin {}/twin.npy",
        "cat z",
        "stats",
        "stats z",
        "shape z",
        "check",
        "diff",
        "convert {}/out.npz",
        "convert {}/out.npz z",
    ],
)
def test_no_command_gives_a_value_for_a_tensor_moved_in_a_checkpoint_that_has_changed(tmp_path, stale, command):
    verb, *rest = command.format(tmp_path).split()
    assert "another program changed" in cli.fails(verb, stale, *rest)
    assert os.listdir(tmp_path) == ["run"]


def test_names_and_status_of_a_stale_stage_still_show(stale):
    assert "z" in cli.ok("ls", stale).split()
    changes = {change["path"]: change for change in cli.data("status", stale)["changes"]}
    assert (changes["z"]["from"], changes["z"]["dtype"], changes["z"]["notes"]) == ("a", "unknown", [])


@pytest.mark.parametrize("command", ["tensors", "ls -l", "tree", "info", "parameters"])
def test_a_stale_stage_is_listed_with_a_word_of_what_is_unknown(stale, command):
    verb, *rest = command.split()
    result = cli.run(verb, stale, *rest)
    assert result.status == 0 and ("unknown" in result.out or verb == "parameters")
    assert "twin, z: came from a checkpoint that has changed" in result.err and "another program changed" in result.err


def test_sizes_of_a_stale_stage_are_those_of_the_known_tensors(stale):
    rows = {row["path"]: row for row in cli.data("tensors", stale)}
    assert [rows["b"][field] for field in ("dtype", "shape", "bytes")] == ["float32", [4], 16]
    assert "z\tunknown\t?\t0" in cli.ok("tensors", stale)
    known = [row for row in rows.values() if row["dtype"] != "unknown" and row["role"] == "weight"]
    assert cli.data("info", stale)["parameters"] == sum(np.prod(row["shape"]) for row in known)


def test_a_mount_of_a_stale_stage_serves_written_values_and_no_byte_of_moved_ones(stale, mount):
    point = mount(stale)
    assert np.load(point / "b.npy").tolist() == MINE.tolist()
    for name in ("z.npy", "twin.npy"):
        with mounting.refused(errno.ESTALE), open(point / name, "rb", buffering=0) as file:
            file.read(1)
        with mounting.refused(errno.ESTALE):
            os.getxattr(point / name, "user.ckptfs.shape")


def test_a_value_whose_staged_bytes_were_deleted_is_not_saved_as_an_empty_array(tmp_path, state_dir):
    target = KINDS["npz"].save(tmp_path / "run", staging.values())
    staging.stage(target, put={"a": MINE})
    next(state_dir.glob("*/blobs/*")).unlink()
    for words in [("save", target, "/", tmp_path / "x.npz"), ("stages", "--export", target, "--to", tmp_path / "out")]:
        assert "are gone" in cli.fails(*words)
    assert not list(tmp_path.rglob("*.npy"))


def test_the_commands_that_the_refusal_names_rescue_the_edits(tmp_path, stale):
    refusal = cli.fails("stats", stale)
    for command in ("stages --export CHECKPOINT --to DIR", "stages --rebase CHECKPOINT"):
        assert command in refusal
        cli.ok(*({"CHECKPOINT": stale, "DIR": tmp_path / "out"}.get(word, word) for word in command.split()))
    assert np.load(tmp_path / "out/b.npy").tolist() == MINE.tolist()
    assert "twin" in cli.ok("tensors", stale)
