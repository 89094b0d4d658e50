import ml_dtypes
import numpy as np
import pytest

from ckptfs.errors import InvalidArray, UsageError
from ckptfs.tensors.arrays import from_array, to_array, values
from ckptfs.tensors.convert import Loss, converted, loss, narrow, widen
from ckptfs.tensors.dtypes import BY_MARK, named

BIT_COUNTS = {"float6": 6, "float4": 4, "int4": 4, "uint4": 4, "int2": 2, "uint2": 2}


@pytest.mark.parametrize("dtype", [dtype for dtype in BY_MARK.values() if dtype.itemsize <= 2], ids=repr)
def test_narrowing_undoes_widening_for_every_bit_pattern(dtype):
    count = 1 << BIT_COUNTS.get(dtype.name.split("_")[0], 8 * dtype.itemsize)
    stored = np.arange(count).astype(f"u{dtype.itemsize}").view(np.uint8)
    assert narrow(widen(stored, dtype), dtype).tobytes() == stored.tobytes()


def test_float32_rounds_as_ml_dtypes_rounds_it():
    numbers = np.random.default_rng(0).normal(size=999).astype(np.float32)
    found = to_array(converted(from_array(numbers), named("bfloat16")))
    assert found.tobytes() == numbers.astype(ml_dtypes.bfloat16).tobytes()


def test_float64_is_rounded_once():
    just_over_a_tie = np.array([1 + 2**-8 + 2**-40])
    assert float(to_array(converted(from_array(just_over_a_tie), named("bfloat16")))[0]) == 1 + 2**-7


@pytest.mark.parametrize(
    ("array", "name", "expected"),
    [
        (np.float32([1, 1.001, np.nan, np.inf]), "bfloat16", Loss(rounded=1)),
        (np.float64([1e300, 0.1]), "float32", Loss(rounded=1, unfit=1)),
        (np.float32([448, 1000, np.inf]), "float8_e4m3fn", Loss(unfit=2)),
        (np.float32([6, 100, np.nan]), "float4_e2m1fn", Loss(unfit=2)),
        (np.int64([7, 8, -9]), "int4", Loss(unfit=2)),
        (np.int64([2**53 + 1, 2**53]), "float64", Loss(unfit=1)),
        (np.int64([2**53 + 1, 2**53]), "complex128", Loss(unfit=1)),
        (np.int64([-1, 1]), "uint64", Loss(unfit=1)),
        (np.float32([1.5, 2, np.nan]), "int32", Loss(unfit=2)),
        (np.complex64([1, 1j]), "float32", Loss(unfit=1)),
        (np.int8([0, 1, 2]), "bool", Loss(unfit=1)),
    ],
)
def test_what_a_conversion_loses_is_counted(array, name, expected):
    assert loss(from_array(array), named(name)) == expected


def test_values_come_widened():
    (batch,) = values(from_array(np.array([1.5, -2], ml_dtypes.bfloat16)))
    assert (batch.dtype, batch.tolist()) == (np.float32, [1.5, -2])


@pytest.mark.parametrize("value", [[[1], [1, 2]], {"a": 1}, np.zeros(1, "M8[s]")])
def test_what_is_no_tensor_is_refused(value):
    with pytest.raises(InvalidArray):
        from_array(value)


def test_an_unknown_dtype_name_lists_the_known():
    with pytest.raises(UsageError, match="bfloat16"):
        named("bf17")
