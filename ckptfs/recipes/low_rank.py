"""The recipe that folds a LoRA's two thin matrices into a weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache as once
from functools import partial

import numpy as np

from ckptfs.recipes import Recipe
from ckptfs.recipes.blocks import STEP, calculated
from ckptfs.recipes.merging import in_range, read_floats, working_type
from ckptfs.storage import cache, progress
from ckptfs.tensors.convert import widen
from ckptfs.tensors.layout import Array, gather_ranges
from ckptfs.tensors.tensor import Tensor

# How many values of a thin matrix are held in one piece.
_PANEL = 1 << 19


@dataclass(frozen=True)
class LowRank(Recipe):
    """Of the inputs W, A [r, in] and B [out, r]: W + scale * B A, in W's dtype. Further axes count as part of `in`.

    A fourth input is DoRA's: the length that the weights of each output are then scaled to.
    """

    scale: float
    # Whether W is [in, out], as an embedding is.
    is_transposed: bool

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        weight, down, up, *lengths = inputs
        kind, rank = working_type(inputs), down.shape[0]
        left, right = _Factor(up, rank, 1, kind), _Factor(down, rank, 0, kind)
        if self.is_transposed:
            left, right = right, left
        width = math.prod(weight.shape[1:])
        step = max(2 * STEP // width, 1) * width

        def summed(start: int, stop: int) -> Array:
            rows = read_floats(weight, start, stop, kind).reshape(-1, width)
            mine = left.part(start // width, stop // width).T
            for at in range(0, width, right.panel):
                change = mine @ right.part(at, min(at + right.panel, width))
                change *= self.scale
                rows[:, at : at + right.panel] += change
            return rows

        @once
        def column_factors() -> Array:
            squares = np.zeros(width)
            for start in range(0, weight.count, step):
                squares += np.square(summed(start, min(start + step, weight.count))).sum(0)
                progress.advance(0)
            factors: Array = (read_floats(lengths[0], 0, width, kind) / np.sqrt(squares)).astype(kind)
            return factors

        def values(start: int, stop: int) -> Array:
            rows = summed(start, stop)
            if lengths and self.is_transposed:
                rows *= column_factors()
            elif lengths:
                wanted = read_floats(lengths[0], start // width, stop // width, kind)
                rows *= (wanted / np.linalg.norm(rows, axis=1))[:, None]
            return in_range(rows, weight)

        return calculated(weight.dtype, weight.shape, values, inputs, step)


class _Factor:
    """A thin matrix, seen as [rank, length]. Every run of rows needs it again, so its panels go in the block cache."""

    def __init__(self, tensor: Tensor, rank: int, rank_axis: int, kind: type) -> None:
        self._tensor, self._rank, self._rank_axis, self._kind = tensor, rank, rank_axis, kind
        self._length, self._key = tensor.count // rank, object()
        self.panel = max(_PANEL // rank, 1)

    def part(self, start: int, stop: int) -> Array:
        parts = []
        for at in range(start - start % self.panel, stop, self.panel):
            panel: Array = np.frombuffer(cache.cached((self._key, at), partial(self._read, at)), self._kind)
            parts.append(panel.reshape(self._rank, -1)[:, max(start - at, 0) : stop - at])
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)

    def _read(self, start: int) -> bytes:
        dtype, order = self._tensor.dtype, -1 if self._rank_axis else 1
        picks = (range(self._rank), range(start, min(start + self.panel, self._length)))[::order]
        box = gather_ranges(self._tensor.data, (self._rank, self._length)[::order], dtype.itemsize, picks)
        values: Array = widen(box.reshape(-1).view(np.uint8), dtype).reshape(box.shape).astype(self._kind, copy=False)
        return (values.T if self._rank_axis else values).tobytes()
