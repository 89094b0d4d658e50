"""On a filesystem with reflinks a commit writes only what changed. These tests count the blocks of a real XFS."""

import errno
import json
import os
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ckptfs.errors import Cancelled, Stale
from ckptfs.operations import commit as operation
from ckptfs.operations.views import ViewFiles
from ckptfs.storage import disk, progress
from tests.commit.test_crashes import Commit, Scenario
from tests.support import cli, filesystems, gguf_oracle, safetensors_oracle, staging
from tests.support.crashing import SimulatedDisk
from tests.support.kinds import KINDS, kinds
from tests.support.tf_oracle import bits

BLOCK, LARGE = 4096, 1 << 19
SAFETENSORS, GGUF = KINDS["safetensors"], KINDS["gguf"]
sharing_kinds = kinds(
    *("safetensors", "safetensors-shards", "pytorch", "pytorch-shards", "gguf", "gguf-split", "npz"),
    *("tensorflow", "tensorflow-shards"),
)


def model(layers=8, size=LARGE):
    """As in real models, matrices are whole blocks and biases are not."""
    chance = np.random.default_rng(0)
    counts = {"bias": 256, "weight": size // 4}
    return {f"l{n}/{name}": chance.random(count, np.float32) for n in range(layers) for name, count in counts.items()}


OLD = model()


@pytest.fixture(scope="module")
def xfs(tmp_path_factory):
    with filesystems.xfs(tmp_path_factory.mktemp("reflinks") / "xfs") as point:
        yield point


@pytest.fixture
def place(xfs):
    (directory := xfs / "test").mkdir()
    yield directory
    shutil.rmtree(directory)


def files_in(directory):
    return [path for path in Path(directory).rglob("*") if path.is_file()]


def growth(place, *words):
    """The bytes of new blocks that a command takes. The old files are kept, so that none are freed."""
    shutil.copytree(place, kept := place.with_name("kept"), copy_function=keep)
    try:
        before = filesystems.blocks_of(files_in(kept))
        cli.ok(*words)
        return len(filesystems.blocks_of(files_in(place)) - before) * BLOCK
    finally:
        shutil.rmtree(kept)


def keep(source, target):
    with open(source, "rb") as original, open(target, "wb") as copy:
        assert disk.clone(copy.fileno(), original.fileno())


def assert_aligned(path):
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = [entry for key, entry in json.loads(file.read(length)).items() if key != "__metadata__"]
    assert all((8 + length + entry["data_offsets"][0]) % (int(entry["dtype"][1:]) // 8) == 0 for entry in entries)


EDITS = [
    {"move": {"l0/weight": "l0/" + "a_much_longer_name" * 3}},
    {"put": {"l3/weight": np.ones(LARGE // 64, "f4"), "l9/bias": np.ones(5, "f4")}},
    {"delete": ["l1/bias", "l4/weight"]},
]


@sharing_kinds
def test_a_commit_takes_new_blocks_only_for_what_changed(kind, place):
    target, expected = kind.save(place, OLD), OLD
    for edit in EDITS:
        staging.stage(target, **edit)
        # GGUF keeps its order, so the tensors on the shorter side of the deleted bias are copied.
        copied = 2 * LARGE if kind.file_name.endswith(".gguf") and "delete" in edit else 0
        assert growth(place, "commit", target) < LARGE // 4 + copied, edit
        expected = staging.edited(expected, **edit)
        assert kind.bits(target) == bits(expected)
    cli.ok("check", target)


@sharing_kinds
def test_a_copy_shares_blocks_and_is_what_the_view_shows_and_what_another_disk_gets(kind, place, tmp_path):
    target = kind.save(place / "run", OLD)
    staging.stage(target, **(edit := {"move": {"l0/weight": "l0/" + "w" * 50}, "delete": ["l0/bias", "l7/bias"]}))
    with staging.workspace(target) as workspace:
        view = ViewFiles(workspace, None, str(tmp_path))
        shown = {name: view.source(name).read() for name in view.weights}
    copied = LARGE if kind.file_name.endswith(".gguf") else 0  # the tensor after the last bias
    assert growth(place, "commit", target, "--to", f"{place}/copy/") < LARGE // 4 + copied
    cli.ok("commit", target, "--to", f"{tmp_path}/copy/")
    for directory in (place / "copy", tmp_path / "copy"):
        assert all((directory / name).read_bytes() == data for name, data in shown.items())
    assert kind.bits(place / "copy" / view.anchor.removesuffix(".index")) == bits(staging.edited(OLD, **edit))


@kinds("safetensors-shards", "pytorch", "gguf", "npz", "tensorflow")
def test_backup_commit_and_rollback_need_no_room_for_a_copy(kind, place, tmp_path):
    target = kind.save(place, OLD)
    staging.stage(target, delete=["l2/weight"])
    with mock.patch.object(disk, "free_space", return_value=LARGE // 2):
        assert "must be written" in cli.fails("commit", target, "--to", f"{tmp_path}/elsewhere/")
        cli.ok("commit", target, "--to", f"{place}/copy/")
        assert growth(place, "commit", target, "--backup") < LARGE // 4
        assert growth(place, "rollback", target) < LARGE // 4
        assert kind.bits(target) == bits(OLD)
    staging.stage(target, put={"l2/weight": np.ones(LARGE // 4, "f4")})
    with mock.patch.object(disk, "free_space", return_value=LARGE // 2):
        assert "must be written" in cli.fails("commit", target)


def test_an_xfs_without_reflinks_gets_a_copy_and_must_have_room_for_it(tmp_path):
    with filesystems.xfs(tmp_path / "plain", options=["-m", "reflink=0"]) as point:
        staging.stage(target := SAFETENSORS.save(point, OLD), **EDITS[0])
        with mock.patch.object(disk, "free_space", return_value=LARGE):
            assert "must be written" in cli.fails("commit", target)
        cli.ok("commit", target)
        assert SAFETENSORS.bits(target) == bits(staging.edited(OLD, **EDITS[0]))


def test_safetensors_of_many_small_tensors_are_shared_too(place):
    old = model(layers=400, size=5000)
    staging.stage(target := SAFETENSORS.save(place, old), **EDITS[0])
    assert growth(place, "commit", target) < 32 * BLOCK
    assert SAFETENSORS.bits(target) == bits(staging.edited(old, **EDITS[0]))


@pytest.mark.parametrize("seed", range(4))
def test_any_sizes_and_dtypes_stay_right_and_aligned_in_safetensors(seed, place):
    chance = np.random.default_rng(seed)

    def array():
        count = chance.choice([0, 3, 128, 1000, 1 << 17, (1 << 17) + 1, (1 << 17) + 200])
        return chance.integers(0, 100, count).astype(chance.choice(["u1", "f2", "f4", "i8"]))

    target = SAFETENSORS.save(place, expected := {f"t{n}": array() for n in range(24)})
    for step in range(5):
        gone, resized, moved = map(str, chance.choice(list(expected), 3, replace=False))
        edit = {"delete": [gone], "put": {resized: array(), f"new{step}": array()}, "move": {moved: f"{moved}x"}}
        staging.stage(target, **edit)
        cli.ok("commit", target, "--new-dtypes")
        expected = staging.edited(expected, **edit)
        assert SAFETENSORS.bits(target) == bits(expected)
        assert_aligned(target)


@kinds("safetensors", "pytorch", "gguf", "npz", "tensorflow")
def test_padding_does_not_gather_over_many_commits(kind, place):
    target = kind.save(place, model(layers=2, size=LARGE // 4))
    first, name = sum(path.stat().st_size for path in files_in(place)), "l0/bias"
    for step in range(6):
        staging.stage(target, put={"extra": np.ones(step + 1, "f4")}, move={name: (name := "l0/" + "b" * (step + 1))})
        cli.ok("commit", target)
        cli.ok("rm", target, "extra")
        cli.ok("commit", target)
    assert sum(path.stat().st_size for path in files_in(place)) < first + 3 * BLOCK


def test_pytorch_can_still_map_the_storages(place):
    import torch

    staging.stage(target := KINDS["pytorch"].save(place, OLD), delete=["l1/bias"], **EDITS[0])
    cli.ok("commit", target)
    mapped = torch.load(target, mmap=True)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in mapped.values())
    assert np.array_equal(mapped["l5.weight"], OLD["l5/weight"])


def test_the_key_that_pads_gguf_is_not_shown_and_compact_removes_it(place):
    target = GGUF.save(place, OLD)
    before = gguf_oracle.metadata(target)
    cli.ok("meta", target, "general.name", name := "a name " * 20)
    assert growth(place, "commit", target) < LARGE // 16
    assert gguf_oracle.metadata(target).keys() - before.keys() == {"general.name", "ckptfs.padding"}
    assert "padding" not in cli.ok("meta", target) and GGUF.bits(target) == bits(OLD)
    assert "laid out" in cli.fails("meta", target, "ckptfs.padding", "x")
    cli.ok("commit", target, "--compact")
    assert gguf_oracle.metadata(target) == before | {"general.name": name}


def test_compact_leaves_no_padding_in_a_tensorflow_shard_and_deleted_bytes_are_gone(place):
    staging.stage(target := KINDS["tensorflow"].save(place, OLD), delete=["l1/bias"])
    cli.ok("commit", target)
    shard = Path(target + ".data-00000-of-00001")
    assert OLD["l1/bias"].tobytes()[:16] not in shard.read_bytes()
    cli.ok("commit", target, "--compact")
    assert shard.stat().st_size == sum(array.nbytes for array in OLD.values()) - OLD["l1/bias"].nbytes


@kinds("pytorch", "npz", "tensorflow")
def test_damage_in_shared_blocks_keeps_its_old_checksum(kind, place):
    target = kind.save(place, OLD)
    data = max(files_in(place), key=os.path.getsize)
    with open(data, "r+b") as file:
        file.seek(data.read_bytes().index(OLD["l5/weight"].tobytes()[:64]) + LARGE // 2)
        file.write(b"damage")
    staging.stage(target, delete=["l1/bias"])
    assert growth(place, "commit", target) < LARGE // 4
    result = cli.run("check", target)
    assert result.status and "l5" in result.out
    if zipfile.is_zipfile(data):
        assert zipfile.ZipFile(data).testzip()
    else:
        with pytest.raises(Exception, match="Checksum"):
            kind.load(target)


def test_a_source_that_is_overwritten_while_it_is_shared_is_caught(place):
    staging.stage(target := SAFETENSORS.save(place, OLD), **EDITS[0])
    clone_at = disk.clone_at

    def overwrite(*arguments):
        with open(target, "ab") as file:
            file.write(b"more")
        return clone_at(*arguments)

    with staging.workspace(target) as workspace, mock.patch.object(disk, "clone_at", overwrite), pytest.raises(Stale):
        operation.commit(workspace, operation.CommitOptions(to=str(place / "copy.safetensors")))
    assert staging.names_under(place) == [SAFETENSORS.file_name]


def test_shared_bytes_count_as_progress_and_can_be_interrupted(place):
    staging.stage(target := SAFETENSORS.save(place, OLD), **EDITS[0])
    before = staging.files_under(place)
    with staging.workspace(target) as workspace:
        watcher = progress.Progress(is_cancelled=lambda: watcher.done > LARGE)
        with progress.watched_by(watcher), pytest.raises(Cancelled):
            operation.commit(workspace)
        assert staging.files_under(place) == before
        with progress.watched_by(watcher := progress.Progress()):
            operation.commit(workspace)
    assert watcher.done == watcher.total == os.path.getsize(target)


def test_a_crash_or_a_full_disk_at_any_point_leaves_all_old_or_all_new(place, monkeypatch):
    monkeypatch.setenv("CKPTFS_STATE_DIR", str(state := place / "state"))
    old = model(layers=2, size=LARGE // 4)
    commit = Commit(Scenario(SAFETENSORS, EDITS[0], "rewritten", old=old), place / "root")
    with (
        mock.patch.object(disk, "clone_at", wraps=disk.clone_at) as clone_at,
        SimulatedDisk(place / "root", state) as rig,
    ):
        commit.run_undisturbed()
        assert clone_at.called
        assert rig.crash_everywhere(lambda: cli.ok(*commit.words), commit.check, commit.recover, commit.check_done) > 4
        assert rig.fail_everywhere(lambda: cli.run(*commit.words), commit.check_result, errno.ENOSPC) > 4


def test_the_header_of_a_large_safetensors_file_has_room_that_does_not_grow(tmp_path):
    large = np.tile(OLD["l0/weight"], 2)
    target, sizes = safetensors_oracle.save(tmp_path / "m.safetensors", {"a": large}), []
    for old, new in ("ab", "bc", "cd"):
        staging.stage(target, move={old: new})
        cli.ok("commit", target)
        sizes.append(os.path.getsize(target))
        assert b"}" + b" " * BLOCK in Path(target).read_bytes()[: 2 * BLOCK]
    assert sizes == sizes[:1] * 3 and SAFETENSORS.bits(target) == bits({"d": large})
