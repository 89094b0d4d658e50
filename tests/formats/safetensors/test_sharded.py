import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors

from ckptfs import formats
from ckptfs.commit.recover import recover
from ckptfs.errors import AlreadyExists, Damaged, FormatError, Refused, UsageError
from ckptfs.formats.safetensors import index
from ckptfs.storage import disk
from ckptfs.tensors.arrays import to_array
from tests.support import npz_oracle
from tests.support import safetensors_oracle as oracle
from tests.support.direct import arrays, commit, create, mutants, names_in, opened, survives
from tests.support.tf_oracle import bits

TENSORS = {f"layers.{number}.w": np.full(4, number, np.float32) for number in range(6)}
SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
INDEX = "model.safetensors.index.json"
NEW = np.arange(5, dtype=np.float32)


@pytest.fixture
def model(tmp_path):
    """Layer n is in shard n % 3."""
    (directory := tmp_path / "hub").mkdir()
    oracle.save(directory / INDEX, TENSORS, shards=3, metadata={"format": "pt"})
    return directory


def load_as_transformers_does(directory):
    single = directory / "model.safetensors"
    return bits(oracle.load(single if single.exists() else directory / INDEX))


def test_the_directory_the_index_and_any_shard_name_the_set(model):
    (model / "config.json").write_text("{}")
    npz_oracle.save(model / "statistics.npz", {"mean": NEW})
    for name in ("", INDEX, SHARDS[1], "model.safetensors"):
        assert formats.locate(str(model / name)).name == str(model / INDEX)
    assert bits(arrays(model)) == bits(TENSORS)


def test_a_directory_of_several_checkpoints_lists_them(model, tmp_path):
    oracle.save(model / "consolidated.safetensors", TENSORS)
    with pytest.raises(UsageError, match=f"Name one of: consolidated.safetensors, {INDEX}"):
        formats.locate(str(model))
    oracle.save(tmp_path / "a.safetensors", TENSORS)
    assert formats.locate(str(tmp_path)).anchor == "a.safetensors"
    npz_oracle.save(tmp_path / "b.npz", TENSORS)
    with pytest.raises(UsageError, match=r"Name one of: a\.safetensors, b\.npz"):
        formats.locate(str(tmp_path))


def test_only_changed_shards_are_rewritten_and_the_index_follows(model):
    index = json.loads((model / INDEX).read_text())
    (model / INDEX).write_text(json.dumps(index | {"metadata": {"total_size": 96, "total_parameters": 20, "by": "me"}}))
    inodes = [(model / name).stat().st_ino for name in SHARDS]
    commit(model, put={"layers/0/w": NEW}, move={"layers/3/w": "head"})
    expected = TENSORS | {"layers.0.w": NEW, "head": TENSORS["layers.3.w"]}
    del expected["layers.3.w"]
    assert load_as_transformers_does(model) == bits(expected)
    assert [(model / name).stat().st_ino == old for name, old in zip(SHARDS, inodes, strict=True)] == [0, 1, 1]
    assert names_in(model) == [*SHARDS, INDEX]
    assert json.loads((model / INDEX).read_text())["metadata"] == {
        "total_size": 100,
        "total_parameters": 21,
        "by": "me",
    }
    with safetensors.safe_open(model / SHARDS[0], "np") as shard:
        assert shard.metadata() == {"format": "pt"}


def test_an_emptied_shard_goes_and_an_emptied_set_can_be_filled_again(model):
    commit(model, delete=["layers/1/w", "layers/4/w"])
    assert names_in(model) == [SHARDS[0], SHARDS[2], INDEX]
    commit(model, delete=list(opened(model).tensors))
    assert names_in(model) == [INDEX]
    commit(model, put={"w": NEW})
    assert load_as_transformers_does(model) == bits({"w": NEW})


def test_a_commit_in_a_cache_snapshot_leaves_the_blobs_alone(model, tmp_path):
    (snapshot := tmp_path / "snapshots" / "abc").mkdir(parents=True)
    (blobs := tmp_path / "blobs").mkdir()
    for number, name in enumerate(names_in(model)):
        shutil.copy(model / name, blobs / str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    before = {blob: (blob.read_bytes(), blob.stat().st_nlink) for blob in blobs.iterdir()}
    commit(snapshot, put={"layers/0/w": NEW})
    assert load_as_transformers_does(snapshot) == bits(TENSORS | {"layers.0.w": NEW})
    assert {blob: (blob.read_bytes(), blob.stat().st_nlink) for blob in blobs.iterdir()} == before
    assert [(snapshot / name).is_symlink() for name in SHARDS] == [False, True, True]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (os.unlink, "this shard is missing, so 2 tensors"),
        (lambda path: os.truncate(path, path.stat().st_size - 20), "truncated at"),
        (lambda path: os.truncate(path, 20), "inside its header"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda path: oracle.save(path, {}), "lacks layers.1.w, layers.4.w"),
    ],
)
def test_a_lost_shard_spoils_only_its_own_tensors(model, tmp_path, spoil, message):
    spoil(model / SHARDS[1])
    checkpoint = opened(model / SHARDS[1])
    assert message in checkpoint.damage[0] and not checkpoint.is_wrecked
    assert to_array(checkpoint.tensors["layers/2/w"]).tolist() == [2] * 4
    with pytest.raises(Damaged, match=message):
        to_array(checkpoint.tensors["layers/1/w"])
    with pytest.raises(Damaged, match=message):
        commit(model, to=tmp_path / "out.safetensors")
    npz = formats.for_output("out.npz", None)
    with pytest.raises(Damaged, match=message):
        npz.create(npz.target(str(tmp_path / "out.npz")), {("w",): checkpoint.tensors["layers/1/w"]})
    with pytest.raises(Refused, match="remove its lost tensors"):
        commit(model, delete=["layers/1/w"])
    commit(model, put={"layers/0/w": NEW, "added": NEW})
    commit(model, put={"layers/1/w": NEW}, delete=["layers/4/w"])
    expected = TENSORS | {"layers.0.w": NEW, "layers.1.w": NEW, "added": NEW}
    del expected["layers.4.w"]
    assert load_as_transformers_does(model) == bits(expected)


def test_tensors_that_the_index_omits_are_shown_and_a_deletion_reaches_every_copy(model):
    oracle.save(model / SHARDS[0], oracle.load(model / SHARDS[0]) | {"extra": NEW, "layers.1.w": NEW})
    assert bits(arrays(model)) == bits(TENSORS | {"extra": NEW})
    assert "which the index does not put there" in opened(model).findings()[0]
    commit(model, delete=["layers/1/w"])
    assert sorted(oracle.load(model / INDEX)) == sorted({*TENSORS, "extra"} - {"layers.1.w"})


@pytest.mark.parametrize("name", ["../other.safetensors", "/other.safetensors", "a/../../b", "", "a\0"])
def test_an_index_cannot_name_a_file_outside_its_directory(model, name):
    (model / INDEX).write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(FormatError, match="not a file in its directory"):
        opened(model / INDEX)


def test_a_set_is_written_elsewhere_as_one_file_or_as_a_set(model, tmp_path):
    commit(model, to=tmp_path / "one.safetensors", put={"w": NEW})
    commit(model, to=tmp_path / "new" / "m.safetensors.index.json", put={"w": NEW})
    for path in (tmp_path / "one.safetensors", tmp_path / "new" / "m.safetensors.index.json"):
        assert bits(oracle.load(path)) == bits(TENSORS | {"w": NEW})
    assert len(names_in(tmp_path / "new")) == 4


def test_shards_are_filled_up_to_the_limit_and_a_larger_tensor_stands_alone(tmp_path):
    tensors = {"a": NEW, "b": NEW, "c": np.ones(99), "d": NEW}
    index = create(tmp_path / "out", tensors, max_shard_size=40, format_name="safetensors")
    assert index == str(tmp_path / "out" / INDEX) and bits(oracle.load(index)) == bits(tensors)
    weight_map = dict(zip("abcd", [SHARDS[0], *SHARDS], strict=True))
    assert json.loads(Path(index).read_text()) == {"metadata": {"total_size": 852}, "weight_map": weight_map}


def states_during(action, directory, monkeypatch):
    """Copies of `directory` as a kill after each change of a name would leave it."""
    states = []

    def watched(call):
        def watch(*arguments):
            call(*arguments)
            states.append(shutil.copytree(directory, directory.with_name(f"state{len(states)}")))

        return watch

    with monkeypatch.context() as patch:
        for name in ("rename", "link", "unlink"):
            patch.setattr(disk, name, watched(getattr(disk, name)))
        action()
    return states


def test_a_commit_is_all_or_nothing_at_every_step_and_any_shard_still_names_the_set(model, monkeypatch):
    new = TENSORS | {"layers.0.w": NEW[:4], "layers.1.w": NEW[:4]}
    states = states_during(
        lambda: commit(model, put={"layers/0/w": NEW[:4], "layers/1/w": NEW[:4]}), model, monkeypatch
    )
    seen = [load_as_transformers_does(state) for state in states]
    assert all(found in (bits(TENSORS), bits(new)) for found in seen) and seen[0] != seen[-1]
    for state, found in zip(states, seen, strict=True):
        location = formats.locate(str(state))
        assert formats.locate(str(state / SHARDS[0])) == location
        recover(location)
        assert load_as_transformers_does(state) == found and names_in(state) == [*SHARDS, INDEX]


@pytest.mark.parametrize("old_size", [None, 32])
@pytest.mark.parametrize("new_size", [None, 32, 48])
def test_overwriting_is_all_or_nothing_and_leaves_no_old_file(tmp_path, monkeypatch, old_size, new_size):
    path, new = tmp_path / "hub" / "model.safetensors", {key: value + 1 for key, value in TENSORS.items()}
    create(path, TENSORS, old_size)
    with pytest.raises(AlreadyExists, match="--overwrite"):
        create(path, new, new_size)
    states = states_during(lambda: create(path, new, new_size, overwrite=True), path.parent, monkeypatch)
    assert all(load_as_transformers_does(state) in (bits(TENSORS), bits(new)) for state in states)
    assert load_as_transformers_does(path.parent) == bits(new)
    assert len(names_in(path.parent)) == {None: 1, 32: 4, 48: 3}[new_size]
    for state in states:
        recover(formats.for_output(path.name, None).target(str(state / path.name), new_size))
        is_new = load_as_transformers_does(state) == bits(new)
        assert (names_in(state) == names_in(path.parent)) if is_new else not opened(state).findings()


def test_a_mutated_index_is_read_or_refused(model):
    outcomes = set()
    for mutant in mutants((model / INDEX).read_bytes(), 200):
        (model / INDEX).write_bytes(mutant)
        outcomes.add(survives(model / INDEX))
    assert outcomes == {True, False}


@pytest.mark.parametrize("keys", [0, 1, 3, 4, 6])
def test_an_index_that_is_handled_in_pieces_is_the_same_text(model, monkeypatch, keys):
    fingerprint = opened(model).fingerprint
    monkeypatch.setattr(index, "_PIECE", 3)
    assert opened(model).fingerprint == fingerprint
    weight_map = dict.fromkeys(list(TENSORS)[:keys], SHARDS[0])
    document = {"metadata": {"note": ["a\nb", {}]}, "weight_map": weight_map, "last": 1}
    assert index.Index(document).updated(weight_map, {}).decode() == json.dumps(document, indent=2) + "\n"
