import tracemalloc

import numpy as np
import pytest

from ckptfs.errors import Damaged
from tests.support.direct import arrays, commit, opened
from tests.support.tf_objects import assert_restores, program
from tests.support.tf_oracle import bits, load, tensorflow

WHOLE = np.arange(600, dtype=np.float32).reshape(200, 3)
ROWS = {"0,70:-": WHOLE[:70], "70,130:-": WHOLE[70:]}
BOXES = {"-:0,1": WHOLE[:, :1], "0,64:1,2": WHOLE[:64, 1:], "64,136:1,2": WHOLE[64:, 1:]}


def sliced(tmp_path, pieces, shape=WHOLE.shape, name=b"w"):
    tf, prefix = tensorflow(), str(tmp_path / "m")
    specs = [f"{' '.join(map(str, shape))} {extents}" for extents in pieces]
    values = [tf.constant(piece) for piece in pieces.values()]
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=[name] * len(specs), shape_and_slices=specs, tensors=values)
    return prefix


@pytest.mark.parametrize("pieces", [ROWS, BOXES], ids=["rows", "boxes"])
def test_a_sliced_variable_is_one_tensor_that_can_be_renamed_copied_and_replaced(tmp_path, pieces):
    prefix = sliced(tmp_path, pieces, name=b"w\0\xff")
    (path,) = opened(prefix).tensors
    assert opened(prefix).tensors[path].data.read(5, 2000) == WHOLE.tobytes()[5:2005]
    assert commit(prefix, move={path: "v"}, put={"copy": path}).method == "index only"
    assert bits(load(prefix)) == bits({"v": WHOLE, "copy": WHOLE})
    commit(prefix, put={"v": -WHOLE}, delete=["copy"])
    assert bits(load(prefix)) == bits({"v": -WHOLE})
    assert (tmp_path / "m.data-00000-of-00001").stat().st_size == WHOLE.nbytes


@pytest.mark.parametrize("dtype", [np.float16, np.uint64, "S"])
def test_types_that_tensorflow_cannot_put_together_are_read(tmp_path, dtype):
    prefix = sliced(tmp_path, {extents: piece.astype(dtype) for extents, piece in BOXES.items()})
    assert bits(arrays(prefix)) == bits({"w": WHOLE.astype(dtype)})


@pytest.mark.parametrize("pieces", [{"0,70:-": WHOLE[:70]}, {"0,100:-": WHOLE[:100], "50,100:-": WHOLE[:100]}])
def test_slices_with_a_gap_or_an_overlap_are_damage(tmp_path, pieces):
    with pytest.raises(Damaged, match="w: its slices do not make up"):
        arrays(sliced(tmp_path, pieces))


def test_boxes_across_shards_survive_a_rename(tmp_path):
    tf, values = tensorflow(), {"w": np.arange(600, dtype=np.float32).reshape(6, 10, 10), "b": WHOLE[:7]}
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=700)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    prefix = program(values)[0].write(str(tmp_path / "m"), options)
    assert len(opened(prefix).files) > 4
    assert bits(arrays(prefix)).items() <= bits(load(prefix)).items()
    commit(prefix, move={"w": "a/v"})
    assert_restores(prefix, {"a/v": values["w"], "b": values["b"]})
    commit(prefix, put={"a/v": WHOLE})
    assert_restores(prefix, {"a/v": WHOLE, "b": values["b"]})


def test_columns_are_put_together_in_bounded_memory(tmp_path):
    half = np.ones((4096, 3072), np.float32)
    prefix = sliced(tmp_path, {"-:0,3072": half, "-:3072,3072": half}, (4096, 6144))
    tracemalloc.start()
    total = sum(np.frombuffer(chunk, np.float32).sum(dtype=int) for chunk in opened(prefix).tensors["w"].data.chunks())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 2 * half.size and peak < half.nbytes
