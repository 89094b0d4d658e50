"""The quick ways from float32 to the 16-bit floats give what the plain ones do."""

import ml_dtypes
import numpy as np
import pytest

from ckptfs.tensors.arrays import from_array
from ckptfs.tensors.convert import Loss, loss, narrow, narrow_bytes
from ckptfs.tensors.dtypes import DTYPES


def around_every_rounding_point(limit):
    high = np.arange(1 << 20, dtype=np.uint32) << 12
    values = np.concatenate([high, high + 1, high - 1]).view(np.float32)
    with np.errstate(all="ignore"):
        return values[np.abs(values) < limit]


def test_float16_is_rounded_as_numpy_rounds_it():
    values = around_every_rounding_point(65504)
    assert narrow(values, DTYPES["float16"]).tobytes() == values.astype(np.float16).tobytes()


def test_bfloat16_is_rounded_as_ml_dtypes_rounds_it():
    values = np.append(around_every_rounding_point(np.inf), np.float32([np.inf, -np.inf]))
    assert narrow_bytes(values, DTYPES["bfloat16"]).tobytes() == values.astype(ml_dtypes.bfloat16).tobytes()


@pytest.mark.parametrize("kind", [np.float16, ml_dtypes.bfloat16])
def test_losses_are_counted_exactly(kind):
    values = around_every_rounding_point(np.inf)
    with np.errstate(all="ignore"):
        after = values.astype(kind).astype(np.float32)
    rounded = (after != values) & np.isfinite(after)
    expected = Loss(rounded.sum(), np.isinf(after).sum(), (rounded & (after == 0)).sum())
    assert loss(from_array(values), DTYPES[np.dtype(kind).name]) == expected
