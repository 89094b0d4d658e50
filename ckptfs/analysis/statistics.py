"""A tensor's statistics, in one pass. They are of its finite values, and are accumulated in float64."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptfs.analysis.scan import reals
from ckptfs.storage import CHUNK
from ckptfs.tensors.layout import Array
from ckptfs.tensors.tensor import Tensor

# Between this and its reciprocal, squares neither overflow nor vanish.
_SAFE_TO_SQUARE = 1e140
# Where the mean makes up more of the sum of squares, subtracting it afterwards would cancel too many digits.
_MOSTLY_MEAN = 0.99


@dataclass
class Statistics:
    """Running statistics of a tensor's values. While `finite` is 0, only the counts mean anything."""

    count: int = 0
    finite: int = 0
    zeros: int = 0
    nan: int = 0
    inf: int = 0
    # Integers stay integers, and so exact.
    min: float = math.inf
    max: float = -math.inf
    # Into the flattened tensor.
    argmax: int = 0
    mean: float = 0.0
    std: float = 0.0

    @property
    def norm(self) -> float:
        return math.hypot(self.mean, self.std) * math.sqrt(self.finite)

    def add(self, block: Array, scratch: Array) -> None:
        """Take in the next values. `scratch` is float64 and at least as long."""
        start, finite = self.count, block
        self.count += block.size
        low, high = block.min().item(), block.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            finite, nan = block[np.isfinite(block)], int(np.count_nonzero(np.isnan(block)))
            self.nan, self.inf = self.nan + nan, self.inf + block.size - finite.size - nan
            if not finite.size:
                return
            low, high = finite.min().item(), finite.max().item()
        self.min = min(self.min, low)
        if high > self.max:
            self.max, self.argmax = high, start + int((block == high).argmax())
        if low <= 0 <= high:
            self.zeros += int(np.count_nonzero(finite == 0))
        mean, std = (low, 0.0) if low == high else _moments(finite, max(-low, high), scratch[: finite.size])
        if self.finite:
            mean, std = pooled((self.finite, self.mean, self.std), (finite.size, mean, std))
        self.finite, self.mean, self.std = self.finite + finite.size, float(mean), float(std)


def pooled(first: tuple[Any, Any, Any], second: tuple[Any, Any, Any]) -> tuple[Any, Any]:
    """The mean and deviation of two samples together, from each one's count, mean and deviation. Also of arrays."""
    old, new = (sample[0] / np.maximum(first[0] + second[0], 1) for sample in (first, second))
    half_shift = second[1] / 2 - first[1] / 2  # the whole may be more than a float holds
    within = np.hypot(first[2] * np.sqrt(old), second[2] * np.sqrt(new))
    return first[1] + half_shift * new + half_shift * new, np.hypot(within, half_shift * (2 * np.sqrt(old * new)))


def unit_for(peak: float) -> float:
    """A power of two to divide values up to `peak` by before they are squared."""
    return 1.0 if 1 / _SAFE_TO_SQUARE < peak < _SAFE_TO_SQUARE else math.ldexp(0.5, math.frexp(peak)[1])


def _moments(block: Array, peak: float, wide: Array) -> tuple[float, float]:
    wide[...] = block
    if (unit := unit_for(peak)) != 1:
        wide /= unit
    mean, square = float(wide.sum()) / wide.size, float(wide.dot(wide)) / wide.size
    if mean * mean < _MOSTLY_MEAN * square:
        return mean * unit, math.sqrt(square - mean * mean) * unit
    wide -= mean
    return mean * unit, math.sqrt(wide.dot(wide) / wide.size) * unit


def statistics(tensor: Tensor) -> Statistics:
    """The statistics of a numeric tensor. Complex values count as their magnitudes."""
    found, scratch = Statistics(), np.empty(min(tensor.count, CHUNK // tensor.dtype.itemsize))
    with np.errstate(all="ignore"):
        for block in reals(tensor):
            found.add(block, scratch)
    return found


def histogram(tensor: Tensor, found: Statistics, bins: int) -> tuple[list[float], list[int]]:
    """The edges and counts of equal bins from the least finite value to the greatest. It takes a second pass."""
    low, high = float(found.min), float(found.max)
    if low == high:
        return [low, high], [found.finite]
    if tensor.dtype.kind in ("int", "bool"):
        bins = min(bins, int(found.max - found.min) + 1)
    edges = np.linspace(low / 2, high / 2, bins + 1) * 2  # the whole range may be more than a float holds
    edges[0], edges[-1] = low, high
    edges = edges.clip(low, high)
    counts = np.zeros(bins, np.int64)
    with np.errstate(all="ignore"):
        for block in reals(tensor):
            counts += np.histogram(block, edges)[0]
    return edges.tolist(), counts.tolist()
