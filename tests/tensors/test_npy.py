import contextlib
import io

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ckptfs.errors import IncompleteArray, InvalidArray
from ckptfs.tensors import limits, npy
from ckptfs.tensors.arrays import from_array, to_array
from ckptfs.tensors.dtypes import BY_DESCR, BY_MARK
from ckptfs.tensors.ranges import Memory, Zeros
from ckptfs.tensors.tensor import Tensor
from tests.support.mutations import MUTATIONS, mutated

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
ARRAYS = arrays.arrays(st.sampled_from(list(BY_DESCR)), SHAPES)


def saved(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asanyarray(array), version)
    return file.getvalue()


def parsed(data):
    return npy.tensor_in(Memory(data))


@given(ARRAYS)
def test_a_view_is_the_file_that_numpy_would_save(array):
    assert npy.view(from_array(array)).read() == saved(array)


@given(ARRAYS, st.sampled_from("CF"), st.sampled_from("<>"), st.sampled_from([(1, 0), (2, 0), (3, 0)]))
def test_any_order_byte_order_and_version_is_read(array, order, byte_order, version):
    found = to_array(parsed(saved(array.astype(array.dtype.newbyteorder(byte_order), order), version)))
    assert (found.dtype, found.shape, found.tobytes()) == (array.dtype, array.shape, array.tobytes())


@given(arrays.arrays(object, SHAPES, elements=st.binary(max_size=3)))
def test_strings_survive_load_and_save_even_with_trailing_nuls(array):
    loaded = np.load(io.BytesIO(npy.view(from_array(array)).read()))
    assert to_array(parsed(saved(loaded))).tolist() == array.tolist()


@pytest.mark.parametrize("descr", ["<U3", ">U3"])
def test_unicode_is_taken_as_utf8(descr):
    assert to_array(parsed(saved(np.array(["é", "", "a\0b"], descr)))).tolist() == ["é".encode(), b"", b"a\0b"]


@pytest.mark.parametrize("dtype", BY_MARK.values(), ids=repr)
def test_a_widened_file_tells_its_dtype_until_numpy_saves_it_and_a_raw_one_always(dtype):
    tensor = Tensor(dtype, (2,), Zeros(2 * dtype.itemsize))
    file = npy.view(tensor).read()
    assert npy.parse_header(file).marked is dtype
    assert npy.parse_header(saved(np.load(io.BytesIO(file)))).marked is None
    assert parsed(saved(np.load(io.BytesIO(npy.view(tensor, raw=True).read())))).same_as(tensor)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2"])
def test_what_numpy_saves_of_ml_dtypes_is_recognised(name):
    assert parsed(saved(np.ones(2, getattr(ml_dtypes, name)))).dtype.name == name


def test_every_beginning_of_a_file_is_incomplete_and_not_invalid():
    file = saved(np.arange(3))
    for length in range(len(file)):
        with pytest.raises(IncompleteArray):
            parsed(file[:length])


def with_header(text):
    return npy.MAGIC + b"\2\0" + len(text).to_bytes(4, "little") + text.encode()


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        (b"PK\3\4", "magic"),
        (saved(np.array([{}])), "pickled"),
        (saved(np.zeros(1, "M8[s]")), "dtype"),
        (npy.MAGIC + b"\2\0\xff\xff\xff\xff", "over the limit"),
        (with_header("(" * limits.NPY_HEADER_BYTES), "not a dictionary"),
        (with_header("-" * 60_000 + "1"), "not a dictionary"),
        (with_header("__import__('os')"), "not a dictionary"),
        (npy.header("<f4", (1 << 40, 1 << 40)), "impossible shape"),
        (npy.header("<f4", (-1,)), "impossible shape"),
        (npy.header("<f4", (1,) * 65), "axes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_can_never_be_an_array_is_refused(file, reason):
    with pytest.raises(InvalidArray, match=reason) as caught:
        parsed(file)
    assert caught.type is InvalidArray


SAMPLES = [np.ones((2, 3)).T, np.array(["ab"]), np.zeros(2, [("len", "<u8"), ("data", "S2")])]


@settings(max_examples=300)
@given(st.sampled_from([saved(sample) for sample in SAMPLES]), MUTATIONS)
def test_a_changed_file_is_an_array_or_is_refused(file, mutations):
    with contextlib.suppress(InvalidArray):
        tensor = parsed(mutated(file, mutations))
        assert to_array(tensor).shape == tensor.shape
