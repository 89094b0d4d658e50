"""The recipe that gives a part of a tensor new values, and keeps the bits of the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ckptfs.recipes import Recipe
from ckptfs.recipes.blocks import STEP
from ckptfs.tensors.convert import widen
from ckptfs.tensors.layout import Array, c_strides
from ckptfs.tensors.ranges import Blocks
from ckptfs.tensors.tensor import Shape, Tensor

CONDITIONS: dict[str, Callable[[Array], Array]] = {
    "nan": np.isnan,
    "inf": np.isinf,
    "nonfinite": lambda values: ~np.isfinite(values),
}


@dataclass(frozen=True)
class Overwrite(Recipe):
    """Its input, with given values in the elements that lie in a slice and meet a condition."""

    # For each axis, the start, stop and step of a range.
    ranges: tuple[tuple[int, int, int], ...]
    # The stored bytes of the values in hexadecimal, and their shape, which broadcasts to that of the ranges.
    given: str
    given_shape: Shape
    # One of CONDITIONS, or nothing for the whole slice.
    where: str = ""
    is_quick = True

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        return Tensor(inputs[0].dtype, inputs[0].shape, _Overwritten(inputs[0], self))


class _Overwritten(Blocks):
    def __init__(self, old: Tensor, recipe: Overwrite) -> None:
        super().__init__(old.data.size)
        self._old, self.block_size = old, STEP * old.dtype.itemsize
        self._given = np.frombuffer(bytes.fromhex(recipe.given), f"V{old.dtype.itemsize}")
        self._condition = CONDITIONS[recipe.where] if recipe.where else None
        axes, strides = [range(*ends) for ends in recipe.ranges], c_strides(old.shape)
        steps = [
            0 if n == 1 else step for n, step in zip(recipe.given_shape, c_strides(recipe.given_shape), strict=True)
        ]
        # An axis that is taken whole, with one value along it, decides nothing.
        self._axes = [
            (axis, length, stride, step)
            for axis, length, stride, step in zip(axes, old.shape, strides, steps, strict=True)
            if step or len(axis) < length
        ]
        ends = [sorted((axis[0] * stride, axis[-1] * stride)) for axis, stride in zip(axes, strides, strict=True)]
        self._first, self._last = sum(low for low, _ in ends), sum(high for _, high in ends)

    def make(self, start: int, stop: int) -> bytes:
        stored, size = np.empty(stop - start, np.uint8), self._old.dtype.itemsize
        self._old.data.read_into(start, stored.data)
        low, high = max(start // size, self._first), min(stop // size, self._last + 1)
        if low < high:
            part = stored[low * size - start : high * size - start]
            places = np.arange(low, high)
            if self._condition:
                places = places[self._condition(widen(part.copy(), self._old.dtype))]
            sources = np.zeros(len(places), np.int64)
            for axis, length, stride, step in self._axes:
                number, rest = np.divmod(places // stride % length - axis.start, axis.step)
                inside = (rest == 0) & (number >= 0) & (number < len(axis))
                places, sources = places[inside], (sources + number * step)[inside]
            part.view(self._given.dtype)[places - low] = self._given[sources]
        return stored.tobytes()

    def verify(self) -> None:
        self._old.data.verify()
