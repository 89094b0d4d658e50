"""Transposing gives NumPy's bytes, and reads a large input once."""

import errno
import os
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.recipes.blocks import calculated
from ckptfs.recipes.rearranging import Transpose
from ckptfs.tensors import transposed
from ckptfs.tensors.dtypes import DTYPES
from ckptfs.tensors.ranges import Memory


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data())
def test_any_order_of_axes_gives_the_bytes_of_numpy_whatever_the_size_of_a_slab(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 5), min_size=2, max_size=4)))
    axes = tuple(data.draw(st.permutations(range(len(shape)))))
    value = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transposed, "_LARGEST_SLAB", data.draw(st.integers(16, 200)))
        result = transposed.transposed(Memory(value.tobytes()), shape, axes, 2)
    start, expected = data.draw(st.integers(0, value.nbytes - 1)), value.transpose(axes).tobytes()
    assert result.read(start) == expected[start:] and result.read() == expected


def counting(shape):
    """A computed tensor, as a merge is, its values, and how many were worked out."""
    value, counts = np.arange(np.prod(shape), dtype=np.float32), []

    def values(start, stop):
        counts.append(stop - start)
        return value[start:stop]

    return calculated(DTYPES["float32"], shape, values, step=1000), value.reshape(shape), counts


@pytest.mark.parametrize(("shape", "axes"), [((700, 300), (1, 0)), ((30, 70, 100), (0, 2, 1)), ((2, 99_000), (1, 0))])
def test_a_computed_input_is_worked_out_once_and_no_file_is_kept(monkeypatch, shape, axes):
    monkeypatch.setattr(transposed, "_LARGEST_SLAB", 80_000)
    tensor, value, counts = counting(shape)
    result, descriptors = Transpose(axes).tensor([tensor]), len(os.listdir("/dev/fd"))
    assert result.data.read() == value.transpose(axes).tobytes()
    assert sum(counts) == value.size and len(os.listdir("/dev/fd")) <= descriptors


def test_with_no_room_for_a_temporary_file_it_is_only_slower(monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(transposed, "_LARGEST_SLAB", 80_000)
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    tensor, value, _ = counting((300, 200))
    assert Transpose((1, 0)).tensor([tensor]).data.read() == value.T.tobytes()
