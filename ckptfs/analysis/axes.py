"""Statistics along some axes of a tensor, as NumPy's `axis` gives them, in one pass."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ckptfs.analysis.scan import reals
from ckptfs.analysis.statistics import pooled
from ckptfs.errors import UsageError
from ckptfs.tensors.layout import Array, boxes
from ckptfs.tensors.tensor import Shape, Tensor


def axis_of(path: str, tensor: Tensor, axis: int) -> int:
    """`axis` counted from the front."""
    rank = len(tensor.shape)
    if not -rank <= axis < rank:
        way_out = f"Use {-rank} to {rank - 1}" if rank else "Name a tensor that is not a scalar"
        raise UsageError(path, f"is {tensor.describe()}, which has no axis {axis}", way_out)
    return axis % rank


def real_boxes(tensor: Tensor, shape: Shape) -> Iterator[tuple[Shape, Array]]:
    """The tensor, taken to have `shape`, as (corner, values) in C order."""
    start = 0
    for block in reals(tensor):
        done = 0
        for corner, extent in boxes(shape, start, start + block.size):
            yield corner, block[done : done + math.prod(extent)].reshape(extent)
            done += math.prod(extent)
        start += done


class AxisStatistics:
    """The fields of `Statistics` as arrays over the axes that are left. `argmax` is into the flattened others."""

    def __init__(self, tensor: Tensor, axes: Sequence[int]) -> None:
        self._axes = sorted(set(axes))
        self._kept = [axis for axis in range(len(tensor.shape)) if axis not in self._axes]
        self._reduced_shape = [tensor.shape[axis] for axis in self._axes]
        self.count = math.prod(self._reduced_shape)
        shape = [tensor.shape[axis] for axis in self._kept]
        self.finite, self.zeros, self.nan, self.argmax = (np.zeros(shape, np.int64) for _ in range(4))
        is_whole = tensor.dtype.kind in ("int", "bool")
        exact: np.dtype[Any] = np.dtype(tensor.dtype.descr.replace("b", "u") if is_whole else np.float64)
        self._least: float = np.iinfo(exact).min if is_whole else -math.inf
        self._most: float = np.iinfo(exact).max if is_whole else math.inf
        self.min, self.max = np.full(shape, self._most, exact), np.full(shape, self._least, exact)
        self.mean, self.std = np.zeros(shape), np.zeros(shape)
        with np.errstate(all="ignore"):
            for corner, box in real_boxes(tensor, tensor.shape):
                self._add(corner, box)
            self.inf = self.count - self.finite - self.nan
            self.norm = np.hypot(self.mean, self.std) * np.sqrt(self.finite)

    def _add(self, corner: Shape, box: Array) -> None:
        at: Any = (*(slice(corner[axis], corner[axis] + box.shape[axis]) for axis in self._kept), ...)
        rows = box.transpose(*self._kept, *self._axes).reshape(*self.min[at].shape, -1)
        good = np.isfinite(rows)
        self.nan[at] += np.isnan(rows).sum(-1)
        self.zeros[at] += (rows == 0).sum(-1)
        self.min[at] = np.minimum(self.min[at], np.where(good, rows, rows.dtype.type(self._most)).min(-1))
        candidates = np.where(good, rows, rows.dtype.type(self._least))
        # A box is a run in C order, so what it has of each row is a run too.
        first = np.ravel_multi_index([corner[axis] for axis in self._axes], self._reduced_shape)
        self.argmax[at] = np.where(candidates.max(-1) > self.max[at], first + candidates.argmax(-1), self.argmax[at])
        self.max[at] = np.maximum(self.max[at], candidates.max(-1))
        self._merge(at, np.where(good, rows, 0).astype(np.float64), good)

    def _merge(self, at: Any, wide: Array, good: Array) -> None:
        count = good.sum(-1)
        # Dividing by a power of two is exact, and keeps squares from overflowing or vanishing.
        unit = np.ldexp(0.5, np.frexp(np.abs(wide).max(-1))[1])
        wide /= unit[..., None]
        mean = wide.sum(-1) / np.maximum(count, 1)
        wide -= mean[..., None]
        wide *= good
        std = np.sqrt(np.einsum("...i,...i", wide, wide) / np.maximum(count, 1))
        self.mean[at], self.std[at] = pooled(
            (self.finite[at], self.mean[at], self.std[at]), (count, mean * unit, std * unit)
        )
        self.finite[at] += count
