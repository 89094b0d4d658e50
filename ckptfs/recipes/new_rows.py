"""Recipes for the rows that a tensor grows by."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ckptfs.recipes import Recipe
from ckptfs.recipes.blocks import STEP, calculated
from ckptfs.recipes.rearranging import with_length
from ckptfs.storage import progress
from ckptfs.tensors.convert import widen
from ckptfs.tensors.dtypes import DTYPES
from ckptfs.tensors.layout import Array, Assembled, Piece, boxes, c_strides, gather
from ckptfs.tensors.ranges import Blocks
from ckptfs.tensors.tensor import Shape, Tensor


@dataclass(frozen=True)
class Normal(Recipe):
    """Random values from a normal distribution. It has no input."""

    dtype: str
    shape: Shape
    seed: int
    mean: float
    deviation: float
    is_quick = True

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        def values(start: int, stop: int) -> Array:
            return np.random.default_rng([self.seed, start]).normal(self.mean, self.deviation, stop - start)

        return calculated(DTYPES[self.dtype], self.shape, values)


@dataclass(frozen=True)
class MeanRows(Recipe):
    """`length` rows, each of which is the mean of its input along `axis`."""

    axis: int
    length: int
    is_quick = True

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        [old], axis = inputs, self.axis
        outer, inner = math.prod(old.shape[:axis]), math.prod(old.shape[axis + 1 :])

        def values(start: int, stop: int) -> Array:
            parts = (_mean(old, (outer, old.shape[axis], inner), *box) for box in boxes((outer, inner), start, stop))
            return np.concatenate([part.ravel() for part in parts])

        row = calculated(old.dtype, with_length(old.shape, axis, 1), values, inputs)
        shape, strides = with_length(old.shape, axis, self.length), with_length(c_strides(row.shape), axis, 0)
        piece = Piece((0,) * len(shape), shape, _Kept(row), strides)
        return Tensor(old.dtype, shape, Assembled(shape, old.dtype.itemsize, [piece]))


class _Kept(Blocks):
    """The one row is read again for each block of rows, and takes a pass over the input to work out."""

    def __init__(self, row: Tensor) -> None:
        super().__init__(row.nbytes)
        self._row, self.block_size = row.data, STEP * row.dtype.itemsize

    def make(self, start: int, stop: int) -> bytes:
        return self._row.read(start, stop - start)

    def verify(self) -> None:
        self._row.verify()


def _mean(tensor: Tensor, whole: Shape, corner: Shape, shape: Shape) -> Array:
    """A box of the mean along the middle axis, where the tensor is taken to have the three axes of `whole`."""
    strides, length, total = c_strides(whole), whole[1], np.zeros(shape)
    # Whole runs of the file at a time: as much of the middle axis as fits, and only then more of the first.
    rows = min(max(4 * STEP // shape[1], 1), length)
    planes = max(4 * STEP // (rows * shape[1]), 1)
    for plane, row in itertools.product(range(0, shape[0], planes), range(0, length, rows)):
        extent = min(planes, shape[0] - plane), min(rows, length - row), shape[1]
        part = np.empty(extent, f"V{tensor.dtype.itemsize}")
        gather(tensor.data, (corner[0] + plane) * strides[0] + row * strides[1] + corner[1], strides, part)
        old = widen(part.reshape(-1).view(np.uint8), tensor.dtype).reshape(extent)
        total[plane : plane + planes] += old.sum(1, np.float64)
        progress.advance(0)
    return total / length
