"""Recipes that move elements about, and keep their bits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ckptfs.recipes import Recipe
from ckptfs.storage import Source
from ckptfs.tensors.layout import Assembled, Piece, boxes, c_strides, gather_ranges
from ckptfs.tensors.quantized import joined_rows, some_rows
from ckptfs.tensors.ranges import Blocks, Concatenation, Range, Zeros
from ckptfs.tensors.tensor import Shape, Tensor
from ckptfs.tensors.transposed import transposed


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


@dataclass(frozen=True)
class Transpose(Recipe):
    """Its input with the axes in this order."""

    axes: tuple[int, ...]

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        [old] = inputs
        shape = tuple(old.shape[axis] for axis in self.axes)
        return Tensor(old.dtype, shape, transposed(old.data, old.shape, self.axes, old.dtype.itemsize))


@dataclass(frozen=True)
class Concat(Recipe):
    """Its inputs joined along an axis. They have one dtype, and differ in no other axis."""

    axis: int
    is_quick = True

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        first, axis = inputs[0], self.axis
        pieces, length = [], 0
        for part in inputs:
            corner = with_length((0,) * len(first.shape), axis, length)
            pieces.append(Piece(corner, part.shape, part.data, c_strides(part.shape)))
            length += part.shape[axis]
        shape = with_length(first.shape, axis, length)
        if axis == 0 and (quantized := joined_rows(inputs, shape)):
            return quantized
        if math.prod(shape[:axis]) == 1:
            return Tensor(first.dtype, shape, Concatenation([part.data for part in inputs]))
        return Tensor(first.dtype, shape, Assembled(shape, first.dtype.itemsize, pieces))


@dataclass(frozen=True)
class Slice(Recipe):
    """Part of its input."""

    # For each axis: the start, stop and step of a range, or one place, which drops the axis.
    picks: tuple[int | tuple[int, int, int], ...]
    is_quick = True

    @classmethod
    def of(cls, picks: Sequence[int | range]) -> "Slice":
        return cls(tuple(pick if isinstance(pick, int) else (pick.start, pick.stop, pick.step) for pick in picks))

    @classmethod
    def along(cls, shape: Shape, axis: int, start: int, stop: int) -> "Slice":
        return cls.of([range(start, stop) if number == axis else range(length) for number, length in enumerate(shape)])

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        [old] = inputs
        axes = [range(pick, pick + 1) if isinstance(pick, int) else range(*pick) for pick in self.picks]
        shape = tuple(len(axis) for axis, pick in zip(axes, self.picks, strict=True) if not isinstance(pick, int))
        return some_rows(old, axes, shape) or Tensor(old.dtype, shape, _part_of(old, axes))


def _part_of(old: Tensor, axes: Sequence[range]) -> Source:
    count, itemsize = math.prod(map(len, axes)), old.dtype.itemsize
    if not count:
        return Zeros(0)
    strides = c_strides(old.shape)
    first, last = (sum(axis[end] * stride for axis, stride in zip(axes, strides, strict=True)) for end in (0, -1))
    if last - first + 1 == count and all(axis.step > 0 for axis in axes):
        return Range(old.data, first * itemsize, count * itemsize)
    return _Scattered(old, axes, count * itemsize)


class _Scattered(Blocks):
    def __init__(self, old: Tensor, axes: Sequence[range], size: int) -> None:
        super().__init__(size)
        self._old, self._axes = old, axes

    def make(self, start: int, stop: int) -> bytes:
        old, itemsize, parts = self._old, self._old.dtype.itemsize, []
        for corner, box in boxes(tuple(map(len, self._axes)), start // itemsize, stop // itemsize):
            axes = [axis[first : first + size] for axis, first, size in zip(self._axes, corner, box, strict=True)]
            parts.append(gather_ranges(old.data, old.shape, itemsize, axes).ravel())
        return np.concatenate(parts).tobytes()

    def verify(self) -> None:
        self._old.data.verify()
