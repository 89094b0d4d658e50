import tracemalloc

import cramjam
import numpy as np
import pytest

from ckptfs import formats
from ckptfs.errors import AlreadyExists, CkptfsError, Damaged, Refused
from ckptfs.tensors.arrays import to_array
from tests.support.direct import arrays, commit, opened
from tests.support.tf_oracle import bits, load, tensorflow
from tests.support.tf_tables import block_of, records_of, save_v1, table_of

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


def whole(path, tensors):
    return save_v1(path, [(name, "", value) for name, value in tensors.items()])


def test_every_dtype_is_read_and_can_be_written_as_a_bundle(tmp_path):
    numbers = np.array([[0, 1, -1], [127, -128, 30_000]])
    names = "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 bool complex64 complex128"
    tensors = {name: numbers.astype(name) for name in names.split()}
    tensors |= {"text": np.array([b"a\0", b""], object), "scalar": np.int64(-(2**63)), "empty": np.zeros((0, 2))}
    tensors["long"] = np.random.default_rng(0).integers(-5, 1 << 20, 400_000, np.int32)
    path = whole(tmp_path / "v1.ckpt", tensors)
    assert bits(arrays(path)) == bits(tensors)
    assert opened(path).tensors["long"].data.read(1_048_570, 99) == tensors["long"].tobytes()[1_048_570:][:99]
    commit(path, to=tmp_path / "v2", move={"bool": "flag"})
    tensors["flag"] = tensors.pop("bool")
    assert bits(load(tmp_path / "v2")) == bits(tensors)


def test_quantized_types_keep_their_names(tmp_path):
    tf = tensorflow()
    path = whole(tmp_path / "m", {"q": tf.constant([-3, 4], tf.qint8)})
    assert opened(path).tensors["q"].dtype.name == "qint8" and arrays(path)["q"].tolist() == [-3, 4]


def test_it_is_never_written_in_place_nor_hidden_by_accident(tmp_path):
    path = whole(tmp_path / "m", {"w": GRID})
    with pytest.raises(Refused, match="commit --to"):
        commit(path, put={"w": -GRID})
    with pytest.raises(AlreadyExists):
        commit(path, to=path, put={"w": -GRID})
    commit(path, to=path, put={"w": -GRID}, overwrite=True)
    assert bits(arrays(tmp_path)) == bits(load(path)) == bits({"w": -GRID})


@pytest.fixture
def sharded(tmp_path):
    save_v1(tmp_path / "m-5-00000-of-00002", [("w", "3 4 -:0,1", GRID[:, :1]), ("a", "", GRID)])
    save_v1(tmp_path / "m-5-00001-of-00002", [("w", "3 4 -:1,3", GRID[:, 1:]), ("b", "", -GRID)])
    (tmp_path / "m-5.meta").touch()
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "m-5-?????-of-00002"')
    return tmp_path


@pytest.mark.parametrize("name", ["", "m-5", "m-5.meta", "m-5-00001-of-00002", "m-5-?????-of-00002"])
def test_shards_are_one_checkpoint_by_any_name(sharded, name):
    location = formats.locate(str(sharded / name))
    assert (location.name, location.remark) == (f"{sharded}/m-5", None)
    assert bits(arrays(sharded / name)) == bits({"w": GRID, "a": GRID, "b": -GRID})


def test_without_a_shard_the_rest_is_readable_but_no_partial_copy_is_made(sharded):
    (sharded / "m-5-00000-of-00002").unlink()
    checkpoint = opened(sharded)
    assert "00000-of-00002: this shard is missing" in checkpoint.damage[0]
    assert to_array(checkpoint.tensors["b"]).tolist() == (-GRID).tolist()
    with pytest.raises(Refused, match="shard is missing"):
        commit(sharded, to=sharded / "copy", delete=["w"])


def test_snappy_blocks_are_read(tmp_path):
    path = whole(tmp_path / "m", {"w": GRID, "n": np.arange(5)})
    path.write_bytes(table_of(bytes(cramjam.snappy.compress_raw(block_of(records_of(path)))), compression=1))
    assert bits(arrays(path)) == bits(load(path))


def test_damage_costs_only_the_tensors_of_its_block(tmp_path):
    path = whole(tmp_path / "m", {name: np.full(70_000, ord(name), np.float32) for name in "abc"})
    fingerprint = opened(path).fingerprint
    path.write_bytes(path.read_bytes().replace(np.float32(ord("b")).tobytes() * 2, bytes(8), 1))
    tensors = opened(path).tensors
    assert to_array(tensors["c"])[0] == ord("c")
    with pytest.raises(Damaged, match=r"b: .*checksum"):
        to_array(tensors["b"])
    assert opened(whole(path, {name: np.ones(70_000, np.float32) for name in "abc"})).fingerprint != fingerprint


def test_a_truncated_file_is_named(tmp_path):
    path = whole(tmp_path / "m", {"w": GRID})
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CkptfsError, match="V1 checkpoint that is cut short"):
        opened(path)


def test_a_large_tensor_is_converted_in_bounded_memory(tmp_path):
    path = whole(tmp_path / "m", {"w": np.ones(4 << 20, np.float32)})
    tracemalloc.start()
    commit(path, to=tmp_path / "v2")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 << 20 and load(tmp_path / "v2")["w"].sum() == 4 << 20
