"""The values of the rows that a tensor grows by, made as they are read."""

import hashlib
import itertools
import math
from abc import abstractmethod

import numpy as np

from ckptfs.analysis.statistics import statistics
from ckptfs.storage import CHUNK, progress
from ckptfs.tensors.convert import narrow, widen
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.layout import Array, Piece, boxes, c_strides, gather
from ckptfs.tensors.ranges import Blocks, Memory
from ckptfs.tensors.tensor import Shape, Tensor

# How many values are worked on at a time, as float64.
_VALUES = CHUNK // 8


def constant(value: float, dtype: DType, corner: Shape, shape: Shape) -> Piece:
    return Piece(corner, shape, Memory(narrow(np.array([value]), dtype).tobytes()), (0,) * len(shape))


def mean(tensor: Tensor, axis: int, corner: Shape, shape: Shape) -> Piece:
    """Each new row is the mean of the old ones."""
    strides = c_strides((*shape[:axis], 1, *shape[axis + 1 :]))
    return Piece(corner, shape, _Mean(tensor, axis), (*strides[:axis], 0, *strides[axis + 1 :]))


def normal(variable: Tensor, tensor: Tensor, corner: Shape, shape: Shape) -> Piece:
    """Random, with the mean and deviation of the old values. `tensor` is `variable`, or an average of it.

    The seed comes from the variable's values and not its name, so the names of a tied weight get the same rows.
    """
    progress.start("Reading", tensor.nbytes * (1 if tensor is variable else 2))
    found = statistics(tensor)
    own = found if tensor is variable else statistics(variable)
    seed = int.from_bytes(hashlib.sha256(ascii((own.mean, own.std, corner)).encode()).digest()[:8], "little")
    return Piece(corner, shape, _Normal(tensor.dtype, math.prod(shape), seed, found.mean, found.std), c_strides(shape))


class _Computed(Blocks):
    def __init__(self, dtype: DType, count: int) -> None:
        super().__init__(count * dtype.itemsize)
        self._dtype, self.block_size = dtype, _VALUES * dtype.itemsize

    def make(self, start: int, stop: int) -> bytes:
        with np.errstate(all="ignore"):
            values = self.values(start // self._dtype.itemsize, stop // self._dtype.itemsize)
        return narrow(values, self._dtype).tobytes()

    @abstractmethod
    def values(self, start: int, stop: int) -> Array: ...


class _Normal(_Computed):
    def __init__(self, dtype: DType, count: int, seed: int, centre: float, deviation: float) -> None:
        super().__init__(dtype, count)
        self._seed, self._centre, self._deviation = seed, centre, deviation

    def values(self, start: int, stop: int) -> Array:
        return np.random.default_rng([self._seed, start]).normal(self._centre, self._deviation, stop - start)


class _Mean(_Computed):
    """The tensor is taken to have three axes: those before `axis`, itself, and those after."""

    def __init__(self, tensor: Tensor, axis: int) -> None:
        self._data, self._length = tensor.data, tensor.shape[axis]
        self._shape = math.prod(tensor.shape[:axis]), math.prod(tensor.shape[axis + 1 :])
        super().__init__(tensor.dtype, math.prod(self._shape))

    def values(self, start: int, stop: int) -> Array:
        return np.concatenate([self._of_box(*box).ravel() for box in boxes(self._shape, start, stop)])

    def _of_box(self, corner: Shape, shape: Shape) -> Array:
        strides = c_strides((self._shape[0], self._length, self._shape[1]))
        total = np.zeros(shape)
        # Whole runs of the file at a time: as much of the middle axis as fits, and only then more of the first.
        rows = min(max(4 * _VALUES // shape[1], 1), self._length)
        planes = max(4 * _VALUES // (rows * shape[1]), 1)
        for plane, row in itertools.product(range(0, shape[0], planes), range(0, self._length, rows)):
            extent = min(planes, shape[0] - plane), min(rows, self._length - row), shape[1]
            part = np.empty(extent, f"V{self._dtype.itemsize}")
            gather(self._data, (corner[0] + plane) * strides[0] + row * strides[1] + corner[1], strides, part)
            old = widen(part.reshape(-1).view(np.uint8), self._dtype).reshape(extent)
            total[plane : plane + planes] += old.sum(1, np.float64)
            progress.advance(0)
        return total / self._length
