import io

import numpy as np
import pytest

from ckptfs.commit.publish import publish
from ckptfs.errors import Refused
from ckptfs.formats.tensorflow.dtypes import NUMBERS
from ckptfs.tensors import npy
from ckptfs.tensors.arrays import from_array, to_array
from ckptfs.tensors.changes import Change
from ckptfs.tensors.convert import converted, numpy_dtype
from ckptfs.tensors.ranges import Memory
from tests.support import tf_oracle
from tests.support.direct import arrays, commit, create, opened
from tests.support.tf_oracle import bits, load, tensorflow
from tests.support.tf_tables import rewrite_table

NUMERIC = [dtype for dtype in NUMBERS if dtype.itemsize]
STRINGS = {
    "scalar": np.array(b"text", object),
    "grid": np.array([[b"", b"a\0b"], [b"\xff" * 200, b"ends\0"]], object),
    "none": np.empty((0, 3), object),
    "many": np.array([b"x" * (number % 3) for number in range(150_000)], object),
}


def patterns(dtype):
    """Every bit pattern of a type of up to 16 bits; random ones of a wider."""
    bit_count = {"bool": 1, "int4": 4, "uint4": 4, "int2": 2, "uint2": 2, "float4_e2m1fn": 4}.get(dtype.name)
    if dtype.itemsize > 2:
        return np.random.default_rng(0).bytes(4096)
    return np.arange(1 << (bit_count or 8 * dtype.itemsize)).astype(f"<u{dtype.itemsize}").tobytes()


def restored(prefix, key, dtype):
    tf = tensorflow()
    kind = tf.as_dtype(NUMBERS[dtype])
    return tf.raw_ops.RestoreV2(prefix=prefix, tensor_names=[key], shape_and_slices=[""], dtypes=[kind])[0].numpy()


@pytest.mark.parametrize("dtype", NUMERIC, ids=repr)
def test_every_bit_survives_numpy_and_a_commit(tmp_path, dtype):
    tf, stored = tensorflow(), patterns(dtype)
    kind = tf.as_dtype(NUMBERS[dtype])
    assert kind.name == dtype.name
    values = tf.constant(np.frombuffer(stored, kind.as_numpy_dtype), kind)
    prefix = tf_oracle.save(tmp_path / "m", {"w": values})
    checkpoint, resaved = opened(prefix), io.BytesIO()
    shown = np.load(io.BytesIO(npy.view(checkpoint.tensors["w"]).read()))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(shown, np.frombuffer(stored, numpy_dtype(dtype)).astype(shown.dtype))
    np.save(resaved, shown)
    value = converted(npy.tensor_in(Memory(resaved.getvalue())), dtype)
    write(checkpoint, Change("added", "copy", None, value))
    assert restored(prefix, "copy", dtype).tobytes() == stored


def write(checkpoint, change):
    publish(checkpoint.location, checkpoint.write([change], None, False))


def test_scalars_and_empty_tensors_go_both_ways(tmp_path):
    tensors = {"scalar": np.float64(1), "empty": np.zeros((0, 3), np.int8), "odd": np.int8([1]), "wide": np.ones(2)}
    assert bits(arrays(tf_oracle.save(tmp_path / "theirs", tensors))) == bits(tensors)
    assert bits(load(create(tmp_path / "ours", tensors))) == bits(tensors)


def test_strings_of_any_shape_go_both_ways(tmp_path):
    assert bits(arrays(tf_oracle.save(tmp_path / "theirs", STRINGS))) == bits(STRINGS)
    assert bits(load(create(tmp_path / "ours", STRINGS))) == bits(STRINGS)


def test_a_dtype_that_tensorflow_lacks_is_refused(tmp_path):
    import ml_dtypes

    with pytest.raises(Refused, match="w: TensorFlow cannot hold float8_e8m0fnu"):
        create(tmp_path / "m", {"w": np.ones(1, ml_dtypes.float8_e8m0fnu)})


def test_a_variant_can_be_copied_into_another_checkpoint(tmp_path):
    tf = tensorflow()
    iterator = iter(tf.data.Dataset.range(9))
    first = tf.train.Checkpoint(it=iterator).write(f"{tmp_path}/first")
    next(iterator)
    second = tf.train.Checkpoint(it=iterator).write(f"{tmp_path}/second")
    ((path, state),) = opened(second).tensors.items()
    write(opened(first), Change("modified", path, path, state))
    resumed = iter(tf.data.Dataset.range(9))
    tf.train.Checkpoint(it=resumed).read(first).assert_consumed()
    assert int(next(resumed)) == 1


def test_a_dtype_from_a_newer_tensorflow_can_be_moved(tmp_path):
    prefix = tf_oracle.save(tmp_path / "m", {"w": np.float32([1])})
    rewrite_table(tmp_path / "m.index", lambda key, value: value + b"\x08\x63" if key else value)
    commit(prefix, move={"w": "v"}, compact=True)
    assert to_array(opened(prefix).tensors["v"]).tobytes() == np.float32(1).tobytes()


def test_a_big_endian_bundle_is_read_and_extended_in_its_own_order(tmp_path):
    import ml_dtypes

    tensors = {"f": np.float32([1, 2]), "c": np.complex128([1 + 2j]), "h": np.int16([3]), "b": np.uint8([4])}
    prefix = tf_oracle.save(tmp_path / "m", {key: value.byteswap() for key, value in tensors.items()})
    rewrite_table(tmp_path / "m.index", lambda key, value: value if key else value + b"\x10\x01")
    assert bits(arrays(prefix)) == bits(load(prefix)) == bits(tensors)
    added = {"d": np.float64([5]), "s": STRINGS["grid"], "half": np.ones(2, ml_dtypes.bfloat16)}
    commit(prefix, put=added, delete=["b"])
    del tensors["b"]
    assert bits(arrays(prefix)) == bits(load(prefix)) == bits(tensors | added)
    checkpoint, tiny = opened(prefix), from_array(np.ones(1, ml_dtypes.float8_e5m2))
    assert "big-endian" in checkpoint.review([Change("added", "t", None, tiny)]).refusals[0]
