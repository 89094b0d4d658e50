"""How far apart the values of two tensors of one shape are, in one pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ckptfs.analysis.scan import is_numeric, numbers
from ckptfs.analysis.statistics import unit_for
from ckptfs.storage import CHUNK, progress
from ckptfs.tensors.layout import Array
from ckptfs.tensors.tensor import Tensor


@dataclass(frozen=True)
class Tolerance:
    """Values agree if |new - old| <= absolute + relative * |old|."""

    absolute: float = 0.0
    relative: float = 0.0


@dataclass(slots=True)
class Distance:
    # How many values disagree, and in how many of those one side is NaN or Inf.
    values: int = 0
    not_finite: int = 0
    # The rest is of the places where both sides are finite: the largest |new - old|, and two Euclidean norms.
    largest: float = 0.0
    norm_of_difference: float = 0.0
    norm_of_old: float = 0.0

    @property
    def relative(self) -> float:
        if not self.norm_of_difference:
            return 0.0
        return self.norm_of_difference / self.norm_of_old if self.norm_of_old else math.inf

    def add(self, old: Array, new: Array, tolerance: Tolerance, scratch: Array) -> None:
        """`scratch` is as long as they are, and of a type that holds both."""
        scratch[...] = old
        norm = _norm(scratch)
        allowed = tolerance.absolute + tolerance.relative * np.abs(scratch) if tolerance.relative else None
        np.subtract(scratch, new, out=scratch)
        largest = _peak(scratch)
        if not math.isfinite(largest) and not (both := np.isfinite(old) & np.isfinite(new)).all():
            unlike = int(np.count_nonzero(~both & (old != new) & ~(np.isnan(old) & np.isnan(new))))
            self.values, self.not_finite = self.values + unlike, self.not_finite + unlike
            if both.any():
                self.add(old[both], new[both], tolerance, scratch[: np.count_nonzero(both)])
            return
        if allowed is not None or tolerance.absolute:
            self.values += int(np.count_nonzero(np.abs(scratch) > (tolerance.absolute if allowed is None else allowed)))
        else:
            self.values += int(np.count_nonzero(old != new if old.dtype == new.dtype else scratch != 0))
        self.largest = max(self.largest, largest)
        self.norm_of_old = math.hypot(self.norm_of_old, norm)
        self.norm_of_difference = math.hypot(self.norm_of_difference, _norm(scratch))


def _peak(block: Array) -> float:
    return float(np.abs(block).max() if block.dtype.kind == "c" else np.maximum(block.max(), -block.min()))


def _norm(block: Array) -> float:
    norm = math.sqrt(np.vdot(block, block).real)
    if norm and unit_for(norm) == 1 and norm < math.inf:
        return norm
    unit = unit_for(_peak(block))
    scaled = block / unit
    return math.sqrt(np.vdot(scaled, scaled).real) * unit


def _blocks(tensor: Tensor, length: int) -> Iterator[Array]:
    for block in numbers(tensor):
        for start in range(0, block.size, length):
            yield block[start : start + length]


def _holding_both(old: Tensor, new: Tensor) -> type[np.inexact]:
    dtypes = old.dtype, new.dtype
    if any(dtype.kind == "complex" for dtype in dtypes):
        return np.complex128
    return np.longdouble if any(dtype.kind == "int" and dtype.itemsize == 8 for dtype in dtypes) else np.float64


def distance(old: Tensor, new: Tensor, tolerance: Tolerance) -> Distance | None:
    """How far apart two tensors are, or None if they cannot be subtracted. NaN equals NaN, and 0 equals -0."""
    if not (is_numeric(old) and is_numeric(new)):
        progress.advance(old.nbytes + new.nbytes)
        return None
    length = CHUNK // max(old.dtype.itemsize, new.dtype.itemsize)
    found, scratch = Distance(), np.empty(min(length, old.count), _holding_both(old, new))
    equal_blocks, has_differed = 0, False
    with np.errstate(all="ignore"):
        for before, after in zip(_blocks(old, length), _blocks(new, length), strict=True):
            if before.dtype != after.dtype or not _same_bits(before, after):
                found.add(before, after, tolerance, scratch[: before.size])
                has_differed = True
            elif has_differed:
                _add_equal(found, before, scratch)
            else:
                equal_blocks += 1
        # Equal tensors need no norm, so that of an equal beginning was put off.
        for before in islice(_blocks(old, length), equal_blocks if has_differed else 0):
            _add_equal(found, before, scratch)
    return found


def _same_bits(first: Array, second: Array) -> bool:
    word = np.uint8 if first.nbytes % 8 else np.uint64
    left, right = first.view(word), second.view(word)
    return bool(left[0] == right[0] and (left == right).all())


def _add_equal(found: Distance, block: Array, scratch: Array) -> None:
    wide = scratch[: block.size]
    wide[...] = block
    if not math.isfinite(norm := _norm(wide)):
        norm = _norm(np.where(np.isfinite(wide), wide, 0))
    found.norm_of_old = math.hypot(found.norm_of_old, norm)
