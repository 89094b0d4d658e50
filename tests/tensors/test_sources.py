import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from ckptfs.errors import Damaged
from ckptfs.storage import CHUNK
from ckptfs.tensors import layout
from ckptfs.tensors.arrays import from_array
from ckptfs.tensors.changes import Change, apply
from ckptfs.tensors.dtypes import named
from ckptfs.tensors.ranges import Checked, Concatenation, Memory, Range, Zeros, same_bytes

OFFSETS = st.integers(0, 40)


@given(st.lists(st.binary(max_size=9)), OFFSETS, OFFSETS)
def test_joined_ranges_read_like_their_bytes(parts, offset, size):
    source = Concatenation([Range(Memory(b"<" + part + b">"), 1, len(part)) for part in parts])
    assert source.read(offset, size) == b"".join(parts)[offset : offset + size]


@given(array_shapes(max_dims=4, max_side=4), st.data(), OFFSETS, st.integers(1, 9), st.sampled_from([4, 1 << 20]))
def test_a_strided_view_reads_like_numpys(shape, data, offset, block_elements, largest_read):
    strides = tuple(data.draw(st.sampled_from([0, 1, 3, 20_000])) for _ in shape)
    base = np.arange(250_000, dtype=np.int32)
    expected = np.lib.stride_tricks.as_strided(base, shape, [4 * stride for stride in strides]).tobytes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_LARGEST_READ", largest_read)
        source = layout.strided(Memory(layout.bytes_of(base)), shape, strides, 4)
        source.block_size = 4 * block_elements
        assert source.read(offset) == expected[offset:]


@given(OFFSETS, OFFSETS)
def test_a_translation_can_be_read_from_inside_an_element(offset, size):
    numbers = np.arange(4) * (1 + 2j)
    source = layout.byte_swapped(Memory(numbers.byteswap().tobytes()), named("complex128"))
    assert source.read(offset, size) == numbers.tobytes()[offset : offset + size]


def checked(data, expected):
    return Checked(Memory(data), lambda crc, chunk: zlib.crc32(chunk, crc), expected, lambda: Damaged("w"))


@pytest.mark.parametrize(
    "use", [Checked.read, Checked.verify, lambda source: source.read(1, 1), lambda source: list(source.chunks())]
)
def test_damaged_bytes_are_never_served_in_full(use):
    data = bytes(CHUNK + 1)
    use(checked(data, zlib.crc32(data)))
    damaged = checked(data, 1)
    for _ in range(2):
        with pytest.raises(Damaged):
            use(damaged)


def test_sameness_goes_by_bits():
    assert same_bytes(Zeros(CHUNK + 1), Memory(bytes(CHUNK + 1)))
    assert not same_bytes(Zeros(CHUNK + 1), Memory(bytes(CHUNK) + b"\1"))
    assert from_array(np.nan).same_as(from_array(np.nan)) and not from_array(0.0).same_as(from_array(-0.0))
    assert not from_array(b"a").same_as(from_array(b"a\0"))


def test_applied_changes_keep_the_order():
    a, b, c, new = map(from_array, range(4))
    changes = [Change("added", "n", None, new), Change("renamed", "z", "a", a), Change("deleted", "b", "b", None)]
    assert list(apply({"a": a, "b": b, "c": c}, changes).items()) == [("z", a), ("c", c), ("n", new)]
