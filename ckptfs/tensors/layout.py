"""Sources that rearrange or translate elements: strided views, slices put together, byte order, widening."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfs.storage import CHUNK, Source
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.ranges import Blocks, Sized
from ckptfs.tensors.tensor import Shape

Array = NDArray[Any]

_LARGEST_READ = 4 << 20
# Reading this many unwanted bytes costs about as much as one more call.
_GAP_WORTH_SKIPPING = 32 << 10
_STRIP = 32


# Once it has freed a block this large, glibc's malloc keeps smaller ones for reuse. Otherwise it hands each chunk's
# temporary arrays back to the kernel, and the page faults cost more than the arithmetic. No page of this is touched.
np.empty(8 << 20, np.uint8)


def bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def c_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def fortran_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[:axis]) for axis in range(len(shape)))


def gather(source: Source, first: int, strides: Sequence[int], out: Array) -> None:
    """Fill `out` from `source` in bounded memory. `first` and `strides` count elements, and none is negative."""
    if not out.size:
        return
    reach = [(length - 1) * stride for length, stride in zip(out.shape, strides, strict=True)]
    span = (sum(reach) + 1) * out.itemsize
    axis = max(range(out.ndim), key=lambda axis: strides[axis] if reach[axis] else -1, default=0)
    gap = strides[axis] * out.itemsize - (span - reach[axis] * out.itemsize) if any(reach) else 0
    if not any(reach) or (span <= _LARGEST_READ and gap < _GAP_WORTH_SKIPPING):
        buffer = np.empty(span, np.uint8)
        source.read_into(first * out.itemsize, buffer.data)
        _copy(np.ndarray(out.shape, out.dtype, buffer, 0, [step * out.itemsize for step in strides]), out)
        return
    step = 1 if gap >= _GAP_WORTH_SKIPPING else (out.shape[axis] + 1) // 2
    for start in range(0, out.shape[axis], step):
        part = out[(slice(None),) * axis + (slice(start, start + step),)]
        gather(source, first + start * strides[axis], strides, part)


def _copy(source: Array, out: Array) -> None:
    """Where the last axis takes long strides, it goes by strips that fit the processor's cache."""
    if not out.ndim or source.strides[-1] < 256 or out.size < out.shape[-1] * 256:
        out[...] = source
        return
    for start in range(0, out.shape[-1], _STRIP):
        out[..., start : start + _STRIP] = source[..., start : start + _STRIP]


def gather_ranges(source: Source, shape: Shape, itemsize: int, axes: Sequence[range]) -> Array:
    """The raw elements that a range on each axis picks from a C-order tensor. No range is empty."""
    strides = c_strides(shape)
    box = np.empty([len(axis) for axis in axes], f"V{itemsize}")
    first = sum(min(axis[0], axis[-1]) * stride for axis, stride in zip(axes, strides, strict=True))
    steps = [abs(axis.step) * stride * (len(axis) > 1) for axis, stride in zip(axes, strides, strict=True)]
    gather(source, first, steps, box)
    return np.flip(box, tuple(number for number, axis in enumerate(axes) if axis.step < 0))


def boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The elements from `start` to `stop` in C order, as a few boxes of (corner, shape)."""
    strides = c_strides(shape)
    while start < stop:
        corner = tuple(start // stride % length for stride, length in zip(strides, shape, strict=True))
        axis = next(a for a, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        rows = min((stop - start) // strides[axis], shape[axis] - corner[axis])
        yield corner, (1,) * axis + (rows, *shape[axis + 1 :])
        start += rows * strides[axis]


@dataclass(frozen=True)
class Piece:
    """A box of a tensor, and how its elements lie in `source`."""

    corner: Shape
    shape: Shape
    source: Source
    strides: Shape


class Assembled(Blocks):
    """A tensor of at least one axis, in C order, from pieces that cover it."""

    def __init__(self, shape: Shape, itemsize: int, pieces: Sequence[Piece]) -> None:
        super().__init__(math.prod(shape) * itemsize)
        self._shape, self._element, self._pieces = shape, np.dtype(f"V{itemsize}"), pieces
        self.block_size = max(Blocks.block_size // itemsize, 1) * itemsize

    def make(self, start: int, stop: int) -> bytes:
        itemsize = self._element.itemsize
        block = np.zeros((stop - start) // itemsize, self._element)
        done = 0
        for corner, shape in boxes(self._shape, start // itemsize, stop // itemsize):
            box = block[done : done + math.prod(shape)].reshape(shape)
            done += box.size
            for piece in self._pieces:
                _fill(box, corner, piece)
        return block.tobytes()

    def verify(self) -> None:
        for piece in self._pieces:
            piece.source.verify()


def _fill(box: Array, corner: Shape, piece: Piece) -> None:
    overlap, first = [], 0
    for axis, length in enumerate(box.shape):
        low = max(corner[axis], piece.corner[axis])
        high = min(corner[axis] + length, piece.corner[axis] + piece.shape[axis])
        if low >= high:
            return
        overlap.append(slice(low - corner[axis], high - corner[axis]))
        first += (low - piece.corner[axis]) * piece.strides[axis]
    gather(piece.source, first, piece.strides, box[tuple(overlap)])


def strided(source: Source, shape: Shape, strides: Shape, itemsize: int) -> Source:
    """The C-order bytes of a view that starts at the beginning of `source`; `source` itself if it is that."""
    in_order = all(a == b or length == 1 for a, b, length in zip(strides, c_strides(shape), shape, strict=True))
    if in_order and source.size == math.prod(shape) * itemsize:
        return source
    piece = Piece((0,) * (len(shape) or 1), shape or (1,), source, strides or (1,))
    return Assembled(piece.shape, itemsize, [piece])


class Translated(Sized):
    """`source` with `translate` applied to its elements, which go from `old_size` to `new_size` bytes each."""

    def __init__(self, source: Source, old_size: int, new_size: int, translate: Callable[[Array], Array]) -> None:
        """`translate` is given the bytes of whole elements, as uint8."""
        super().__init__(source.size // old_size * new_size)
        self._source, self._old_size, self._new_size, self._translate = source, old_size, new_size, translate

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for done in range(0, len(buffer), CHUNK):
            part = buffer[done : done + CHUNK]
            first, inside = divmod(offset + done, self._new_size)
            old = np.empty(-(-(inside + len(part)) // self._new_size) * self._old_size, np.uint8)
            self._source.read_into(first * self._old_size, old.data)
            part[:] = bytes_of(self._translate(old))[inside : inside + len(part)]

    def verify(self) -> None:
        self._source.verify()


def byte_swapped(source: Source, dtype: DType) -> Source:
    word = dtype.itemsize // 2 if dtype.kind == "complex" else dtype.itemsize
    if word <= 1:
        return source
    return Translated(source, word, word, lambda old: old.view(f"u{word}").byteswap())
