"""A tensor's bytes with its axes in another order, from one pass over it and in bounded memory.

Every block of the result has elements from all over a large input. So the input is read once, slab by slab, and each
slab is turned in memory and written to a temporary file. A block then takes one run of bytes from each slab.
"""

import math
import threading
import weakref
from collections.abc import Iterator

import numpy as np

from ckptfs.storage import Source, cache
from ckptfs.storage.spill import Spills
from ckptfs.tensors.layout import Assembled, Piece, boxes, bytes_of, c_strides, gather, strided
from ckptfs.tensors.ranges import Blocks, Range
from ckptfs.tensors.tensor import Shape

_LARGEST_SLAB = 16_000_000
# Enough for the tensors that are read side by side. One that has been read to its end keeps none.
_spills = Spills(most=8)


def transposed(source: Source, shape: Shape, axes: tuple[int, ...], itemsize: int) -> Source:
    """`source` has a tensor of `shape` in C order."""
    direct = strided(source, _in_order(shape, axes), _in_order(c_strides(shape), axes), itemsize)
    if direct is source or not isinstance(direct, Assembled) or not direct.size:
        return direct
    # Outer axes that stay in place part the tensor into units, each of which is turned by itself.
    moving = [axis for axis in axes if shape[axis] != 1]
    first = next((old for new, old in zip(moving, sorted(moving), strict=True) if new != old), len(shape))
    unit, largest = math.prod(shape[first:]) * itemsize, min(cache.capacity() // 2, _LARGEST_SLAB)
    if unit <= largest:
        direct.block_size = largest // unit * unit
        return direct
    direct.block_size = largest // itemsize * itemsize
    return _BySlabs(source, shape, axes, itemsize, direct)


def _in_order(values: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(values[axis] for axis in axes)


class _BySlabs(Blocks):
    def __init__(self, source: Source, shape: Shape, axes: tuple[int, ...], itemsize: int, direct: Assembled) -> None:
        """`direct` gives the same bytes with a pass over `source` for each of its blocks."""
        super().__init__(direct.size)
        self._source, self._shape, self._axes, self._itemsize, self._direct = source, shape, axes, itemsize, direct
        # Larger blocks take fewer reads from the slabs, and smaller ones leave more of the cache to other tensors.
        self.block_size = min(max(Blocks.block_size, self._size // 256), direct.block_size) // itemsize * itemsize
        self._made: set[int] = set()
        self._has_room = True
        self._lock = threading.Lock()
        # A value that was read only in part may be discarded.
        weakref.finalize(self, _spills.drop, self._cache_key)

    def make(self, start: int, stop: int) -> bytes:
        with self._lock:
            if self._has_room:
                try:
                    return self._from_slabs(start, stop)
                except OSError:  # TMPDIR is full or cannot be written
                    self._has_room = False
                    _spills.drop(self._cache_key)
        return self._direct.read(start, stop - start)

    def _from_slabs(self, start: int, stop: int) -> bytes:
        spill, pieces = _spills.of(self._cache_key), []
        for corner, box in self._slabs():
            shape = _in_order(box, self._axes)
            offset = spill.offset_of(corner, self._turned(corner, shape))
            data = Range(spill, offset, math.prod(box) * self._itemsize)
            pieces.append(Piece(_in_order(corner, self._axes), shape, data, c_strides(shape)))
        block = Assembled(_in_order(self._shape, self._axes), self._itemsize, pieces).make(start, stop)
        self._made.add(start)
        if len(self._made) * self.block_size >= self._size:
            self._made.clear()
            _spills.drop(self._cache_key)
        return block

    def _slabs(self) -> Iterator[tuple[Shape, Shape]]:
        """The corner and shape of each, in the input's order."""
        most, count = self._direct.block_size // self._itemsize, math.prod(self._shape)
        row = next(stride for stride in c_strides(self._shape) if stride <= most)
        step = most // row * row
        for start in range(0, count, step):
            yield from boxes(self._shape, start, min(start + step, count))

    def _turned(self, corner: Shape, shape: Shape) -> Iterator[memoryview]:
        """A slab's bytes. It is a generator so that they are worked out only if the file lacks them."""
        strides, slab = c_strides(self._shape), np.empty(shape, f"V{self._itemsize}")
        first = sum(place * stride for place, stride in zip(corner, strides, strict=True))
        gather(self._source, first, _in_order(strides, self._axes), slab)
        yield bytes_of(slab)

    def verify(self) -> None:
        self._source.verify()
