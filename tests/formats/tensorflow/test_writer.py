import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.errors import Damaged, Refused
from ckptfs.tensors.arrays import to_array
from tests.support import tf_oracle
from tests.support.direct import arrays, commit, create, names_in, opened, review
from tests.support.tf_oracle import bits, load, tensorflow

TENSORS = {name: np.full(100, number, np.float32) for number, name in enumerate("abcdefgh", start=1)}
NEW = np.full(100, 99, np.float32)


def bundle(directory, shards=1, tensors=TENSORS):
    return tf_oracle.save(directory / "m", tensors, shards)


def shard(directory, number=0, count=1):
    return directory / f"m.data-{number:05d}-of-{count:05d}"


def without(*names):
    return {name: value for name, value in TENSORS.items() if name not in names}


def test_a_rename_writes_only_the_index(tmp_path):
    prefix, before = bundle(tmp_path), shard(tmp_path).stat()
    assert commit(prefix, move={"a": "z/z"}).method == "index only"
    assert shard(tmp_path).stat().st_mtime_ns == before.st_mtime_ns
    assert bits(load(prefix)) == bits(without("a") | {"z/z": TENSORS["a"]})


def test_a_new_value_is_appended_until_a_quarter_of_the_file_is_dead(tmp_path):
    prefix = bundle(tmp_path)
    methods = [commit(prefix, put={"a": NEW + step}).method for step in (2, 1, 0)]
    assert methods == ["appended", "appended", "rewritten"]
    assert bits(load(prefix)) == bits(TENSORS | {"a": NEW}) and opened(prefix).dead_bytes() == 0


@pytest.mark.parametrize("shards", [1, 3])
def test_a_deletion_leaves_no_trace_and_the_usual_names(tmp_path, shards):
    prefix = bundle(tmp_path, shards)
    names, inodes = names_in(tmp_path), [shard(tmp_path, n, shards).stat().st_ino for n in range(shards)]
    assert commit(prefix, delete=["a"]).method == "rewritten"
    assert bits(load(prefix)) == bits(without("a")) and names_in(tmp_path) == names
    assert not any(TENSORS["a"].tobytes() in path.read_bytes() for path in tmp_path.iterdir())
    assert sum(shard(tmp_path, n, shards).stat().st_ino == inode for n, inode in enumerate(inodes)) == shards - 1


def test_compacting_removes_overwritten_values(tmp_path):
    prefix = bundle(tmp_path)
    commit(prefix, put={"a": NEW})
    assert opened(prefix).dead_bytes() == 400
    commit(prefix, compact=True)
    assert shard(tmp_path).stat().st_size == 3200 and bits(load(prefix)) == bits(TENSORS | {"a": NEW})


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_another_name_of_a_shard_keeps_its_bytes(tmp_path, link):
    prefix, blob = bundle(tmp_path), tmp_path / "blob"
    link(shard(tmp_path).rename(blob), shard(tmp_path))
    before = blob.read_bytes()
    commit(prefix, put={"a": NEW})
    assert blob.read_bytes() == before and bits(load(prefix)) == bits(TENSORS | {"a": NEW})


@pytest.mark.parametrize("doomed", ["adg", "adgbeh", "abcdefg"])
def test_no_shard_is_left_without_entries_so_tensorflow_can_still_merge(tmp_path, doomed):
    prefix = bundle(tmp_path, shards=3)
    commit(prefix, delete=list(doomed))
    assert all(path.stat().st_size for path in tmp_path.iterdir())
    tensorflow().raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=[prefix], destination_prefix=f"{tmp_path}/merged", delete_old_dirs=False
    )
    assert bits(load(tmp_path / "merged")) == bits(without(*doomed))


def test_everything_can_be_deleted_and_something_added_again(tmp_path):
    prefix = bundle(tmp_path, shards=2)
    commit(prefix, delete=list(TENSORS))
    assert load(prefix) == {}
    commit(prefix, put={"a": NEW})
    assert bits(load(prefix)) == bits({"a": NEW})


NAMES = st.sampled_from("abcdxy")
COMMITS = st.lists(st.tuples(st.dictionaries(NAMES, st.none() | NAMES | st.integers(0, 3)), st.booleans()), max_size=3)


@settings(max_examples=40)
@given(st.integers(1, 3), COMMITS)
def test_tensorflow_reads_what_any_commits_leave(tmp_path_factory, shards, commits):
    directory = tmp_path_factory.mktemp("random")
    prefix, expected = bundle(directory, shards, without(*"efgh")), without(*"efgh")
    for edits, compact in commits:
        copies = {name: source for name, source in edits.items() if source in expected}
        values = {name: np.arange(size * 50) for name, size in edits.items() if isinstance(size, int)}
        doomed = [name for name, edit in edits.items() if edit is None and name in expected]
        commit(prefix, put=copies | values, delete=doomed, compact=compact)
        expected = expected | values | {name: expected[source] for name, source in copies.items()}
        expected = {name: value for name, value in expected.items() if name not in doomed}
        assert bits(load(prefix)) == bits(expected) and opened(prefix).findings() == []


def test_a_new_checkpoint_replaces_one_of_another_shard_count(tmp_path):
    old, source = bundle(tmp_path / "out", shards=3), bundle(tmp_path / "in", shards=2)
    commit(source, to=old, overwrite=True, put={"a": NEW})
    assert names_in(tmp_path / "out") == ["m.data-00000-of-00001", "m.index"]
    assert bits(load(old)) == bits(TENSORS | {"a": NEW}) and bits(load(source)) == bits(TENSORS)


def test_an_index_of_several_blocks_goes_both_ways(tmp_path):
    tensors = {f"{number:04d}/{'x' * 900}": np.int32(number) for number in range(700)}
    assert bits(arrays(bundle(tmp_path, tensors=tensors))) == bits(tensors)
    assert bits(load(create(tmp_path / "ours", tensors))) == bits(tensors)


def test_the_meta_graph_is_copied_while_it_is_true_and_warned_of_when_not(tmp_path):
    prefix = bundle(tmp_path)
    (tmp_path / "m.meta").write_bytes(b"graph")
    stale = opened(prefix).stale_graphs
    assert not stale(review(prefix, put={"a": NEW, "new": NEW}).changes)
    assert all(
        stale(review(prefix, **edit).changes) == ["m.meta"] for edit in [{"delete": "a"}, {"put": {"a": NEW[1:]}}]
    )
    commit(prefix, to=tmp_path / "same", put={"a": NEW})
    commit(prefix, to=tmp_path / "other", move={"a": "z"})
    assert (tmp_path / "same.meta").read_bytes() == b"graph" and not (tmp_path / "other.meta").exists()


def test_moving_a_variable_from_its_slots_is_warned_of(tmp_path):
    prefix = bundle(tmp_path, tensors={"w": NEW, "w/Adam": NEW})
    assert review(prefix, move={"w": "v"}).warnings[0].endswith("w/Adam")
    assert not review(prefix, move={"w": "v", "w/Adam": "v/Adam"}).warnings


def test_a_slot_under_an_optimizers_scope_is_warned_of_for_its_own_variable(tmp_path):
    slot = "training/Adagrad/a/w/accumulator"
    prefix = bundle(tmp_path, tensors={"w": NEW, "a/w": NEW, slot: NEW, "head/a/w/kernel": NEW})
    assert review(prefix, move={"a/w": "v"}).warnings[0].endswith(f"are: {slot}")
    assert review(prefix, delete=["a/w"]).warnings[0].endswith(f"are: {slot}")
    assert not review(prefix, move={"w": "v"}).warnings


def test_a_shard_of_another_count_is_reported_and_left_alone(tmp_path):
    prefix = bundle(tmp_path)
    shard(tmp_path, 0, 2).write_bytes(b"stray")
    commit(prefix, delete=["a"])
    assert "m.data-00000-of-00002" in opened(prefix).findings()[0] and shard(tmp_path, 0, 2).read_bytes() == b"stray"


ODD_KEYS = [
    "a//b",
    "/lead",
    "trail/",
    "..",
    "../..",
    ".",
    "w:0",
    "w",
    "W",
    "w/x",
    "w.npy/x",
    "%",
    "a\0b",
    "é",
    "k" * 5000,
]


def test_odd_keys_are_visible_and_survive_a_commit(tmp_path):
    keys = [*(key.encode() for key in ODD_KEYS), b"\xff\xfe", b".ckptfs/x"]
    prefix = bundle(tmp_path, tensors={key: np.int32(number) for number, key in enumerate([*keys, b"doomed"])})
    commit(prefix, delete=["doomed"], put={"%FF%FE": np.int32(len(ODD_KEYS))})
    assert sorted(int(to_array(tensor)) for tensor in opened(prefix).tensors.values()) == list(range(len(keys)))
    found = tensorflow().raw_ops.RestoreV2(
        prefix=prefix, tensor_names=keys, shape_and_slices=[""] * len(keys), dtypes=["int32"] * len(keys)
    )
    assert [int(value) for value in found] == list(range(len(keys)))


def test_the_headers_key_is_refused(tmp_path):
    with pytest.raises(Refused, match="header"):
        commit(bundle(tmp_path), move={"a": "%"})


class TestDamage:
    @pytest.fixture
    def prefix(self, tmp_path):
        prefix = bundle(tmp_path, shards=2)
        (self.lost,) = [n for n in range(2) if TENSORS["b"].tobytes() in shard(tmp_path, n, 2).read_bytes()]
        return prefix

    @pytest.mark.parametrize(
        ("content", "cause"),
        [(None, "shard is missing"), (b"x", "truncated at 1 of"), (b"version https://git-lfs.github", "git lfs pull")],
    )
    def test_a_lost_shard_is_named_and_the_rest_stays_usable(self, tmp_path, prefix, content, cause):
        path = shard(tmp_path, self.lost, 2)
        path.unlink() if content is None else path.write_bytes(content)
        commit(prefix, move={"b": "z"}, put={"a": NEW, "d": NEW})
        checkpoint = opened(prefix)
        assert cause in checkpoint.damage[0] and not checkpoint.is_wrecked
        assert tensorflow().train.load_variable(prefix, "d").tolist() == to_array(checkpoint.tensors["a"]).tolist()
        with pytest.raises(Damaged, match=f"z: .*{cause}"):
            to_array(checkpoint.tensors["z"])
        with pytest.raises(Damaged):
            commit(prefix, to=tmp_path / "copy")
        commit(prefix, delete=list("zfh"))
        assert bits(load(prefix)) == bits(without(*"bfh") | {"a": NEW, "d": NEW}) and not opened(prefix).damage

    def test_data_from_another_step_is_named_and_never_gets_a_fresh_checksum(self, tmp_path):
        prefix = bundle(tmp_path)
        bundle(tmp_path / "later", tensors=TENSORS | {"a": NEW})
        shutil.copy(shard(tmp_path / "later"), shard(tmp_path))
        commit(prefix, move={"a": "z"}, delete=["b"])
        with pytest.raises(Damaged, match=r"z: fails its checksum.*another step"):
            arrays(prefix)
        with pytest.raises(tensorflow().errors.OpError, match="Checksum does not match"):
            load(prefix)
