"""Recipes that merge the same tensor of several models. The result has the dtype of the first, and is rounded once.

What they need to know of a whole tensor, an angle or a threshold, is found in passes at the first read.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ckptfs.errors import Refused
from ckptfs.messages import phrase
from ckptfs.recipes import Recipe
from ckptfs.recipes.blocks import STEP, calculated, read_values
from ckptfs.storage import progress
from ckptfs.tensors.layout import Array
from ckptfs.tensors.tensor import Tensor

# Beyond this cosine, two tensors are so nearly parallel that slerp takes the straight line.
_PARALLEL = 0.9995
# The least size that float16 rounds to infinity.
_FLOAT16_OVERFLOW = 65520


@dataclass(frozen=True)
class Linear(Recipe):
    """The weighted mean of its inputs."""

    weights: tuple[float, ...]

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        return _merged(inputs, _mean(inputs, self.weights))


@dataclass(frozen=True)
class TaskSum(Recipe):
    """Its last input, the base, plus the weighted differences of the others from it."""

    weights: tuple[float, ...]

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        return _merged(inputs, _added_to(inputs[-1], inputs[:-1], self.weights))


@dataclass(frozen=True)
class Dare(Recipe):
    """As `TaskSum`, but each difference is kept with the chance `density`, and then divided by that."""

    weights: tuple[float, ...]
    density: float
    seed: int

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        def combine(differences: list[Array], weights: list[float], start: int) -> Array:
            for at, difference in enumerate(differences):
                # Seeded by values and not by a name, so that two copies of a tied weight stay equal.
                random = np.random.default_rng([self.seed, at, start, zlib.crc32(difference[:1024].tobytes())])
                difference *= random.random(difference.size, np.float32) < self.density
            return _sum(differences, [weight / self.density for weight in weights])

        return _merged(inputs, _added_to(inputs[-1], inputs[:-1], self.weights, combine))


@dataclass(frozen=True)
class Ties(Recipe):
    """Its last input, the base, plus a weighted mean of the others' differences from it.

    Of each input only the largest differences count, a share of `density`, and of those only the ones that have the
    sign of their weighted sum.
    """

    weights: tuple[float, ...]
    density: float

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        *models, base = inputs

        @cache
        def cuts() -> list[tuple[int, int]]:
            counting = (model for model, weight in zip(models, self.weights, strict=True) if weight)
            return [_cut(model, base, self.density, working_type(inputs)) for model in counting]

        def combine(differences: list[Array], weights: list[float], start: int) -> Array:
            for difference, weight, (least, until) in zip(differences, weights, cuts(), strict=True):
                ranks, middle = _ranks(difference), max(until - start, 0)
                difference[:middle] *= ranks[:middle] >= least
                difference[middle:] *= ranks[middle:] > least
                difference *= weight
            sign = np.copysign(1, sum(differences, np.zeros_like(differences[0])))
            total, divisor = np.zeros_like(sign), np.zeros_like(sign)
            for difference, weight in zip(differences, weights, strict=True):
                difference *= sign
                total += np.maximum(difference, 0)
                divisor += (difference > 0) * sign.dtype.type(weight)
            divisor += divisor == 0
            mean: Array = total * sign / divisor
            return mean

        return _merged(inputs, _added_to(base, models, self.weights, combine))


@dataclass(frozen=True)
class Slerp(Recipe):
    """The point at `share` of the arc from its first input to its second, each taken as one vector."""

    share: float

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        (first, second), kind = inputs, working_type(inputs)
        straight = _mean(inputs, (1 - self.share, self.share))

        @cache
        def angle() -> float | None:
            sums = np.zeros(3)
            for start, stop in _runs(first):
                a, b = read_floats(first, start, stop, kind), read_floats(second, start, stop, kind)
                sums += np.einsum("i,i", a, b), np.einsum("i,i", a, a), np.einsum("i,i", b, b)
            cosine = sums[0] / np.sqrt(sums[1] * sums[2])  # NaN where one is all zeros, or not finite
            return math.acos(cosine) if abs(cosine) <= _PARALLEL and np.isfinite(sums).all() else None

        def values(start: int, stop: int) -> Array:
            if (arc := angle()) is None:
                return straight(start, stop)
            weights = [math.sin(share * arc) / math.sin(arc) for share in (1 - self.share, self.share)]
            return _sum([read_floats(tensor, start, stop, kind) for tensor in inputs], weights)

        return _merged(inputs, values)


def working_type(tensors: Sequence[Tensor]) -> type[np.floating[Any]]:
    return np.float64 if any(tensor.dtype.name == "float64" for tensor in tensors) else np.float32


def read_floats(tensor: Tensor, start: int, stop: int, kind: type[np.floating[Any]]) -> Array:
    return read_values(tensor, start, stop).astype(kind, copy=False)


def in_range(values: Array, like: Tensor) -> Array:
    """Raises rather than let float16 make infinities of them. The other floats have float32's range."""
    if like.dtype.name == "float16":
        sizes = np.abs(values)
        if np.isfinite(sizes[sizes >= _FLOAT16_OVERFLOW]).any():
            raise Refused(
                like.key or like.describe(),
                "a merged value is too large for float16",
                phrase("Take the merge back with `undo`, and `cast` to a wider dtype first"),
            )
    return values


def _merged(inputs: Sequence[Tensor], values: Callable[[int, int], Array]) -> Tensor:
    first = inputs[0]
    return calculated(first.dtype, first.shape, lambda start, stop: in_range(values(start, stop), first), inputs)


def _mean(models: Sequence[Tensor], weights: Sequence[float]) -> Callable[[int, int], Array]:
    """As steps away from the heaviest model, so that a value which all agree on keeps its bits."""
    heaviest, total = weights.index(max(weights)), math.fsum(weights)
    shares = [0 if at == heaviest else weight / total for at, weight in enumerate(weights)]
    return _added_to(models[heaviest], models, shares)


def _added_to(
    base: Tensor,
    models: Sequence[Tensor],
    weights: Sequence[float],
    combine: Callable[[list[Array], list[float], int], Array] = lambda parts, weights, _: _sum(parts, weights),
) -> Callable[[int, int], Array]:
    """`base` plus what `combine` makes of the models' differences from it, their weights, and where the run starts."""
    kind = working_type([*models, base])
    # Nothing times NaN is still NaN, so a model without weight is not read.
    counting = [model for model, weight in zip(models, weights, strict=True) if weight]

    def values(start: int, stop: int) -> Array:
        origin = read_floats(base, start, stop, kind)
        if counting:
            is_finite = np.isfinite(origin).all()
            differences = [read_floats(model, start, stop, kind) for model in counting]
            for difference in differences:
                is_same = None if is_finite else difference == origin  # an infinity that all have, as in a mask
                difference -= origin
                if is_same is not None:
                    difference[is_same] = 0
            # Subtracting zero keeps the sign of a zero, and adding it does not.
            step = combine(differences, list(filter(None, weights)), start)
            origin -= np.subtract(0, step, out=step)
        return origin

    return values


def _sum(parts: list[Array], weights: Sequence[float]) -> Array:
    """Their weighted sum. It overwrites them."""
    for part, weight in zip(parts, weights, strict=True):
        part *= weight
    for part in parts[1:]:
        parts[0] += part
    return parts[0]


def _runs(tensor: Tensor) -> Iterator[tuple[int, int]]:
    for start in range(0, tensor.count, STEP):
        progress.advance(0)
        yield start, min(start + STEP, tensor.count)


def _ranks(differences: Array) -> Array:
    """Integers in the order of their sizes."""
    return differences.astype(np.float32, copy=False).view(np.int32) & 0x7FFFFFFF


def _cut(model: Tensor, base: Tensor, density: float, kind: type[np.floating[Any]]) -> tuple[int, int]:
    """The least rank among the largest differences, and the position from which those of just that rank are dropped.

    One pass counts ranks by their high half and one by their low half. A third parts equals, as are common in bfloat16.
    """

    def ranks() -> Iterator[tuple[int, Array]]:
        for start, stop in _runs(base):
            yield start, _ranks(read_floats(model, start, stop, kind) - read_floats(base, start, stop, kind))

    def locate(halves: Iterator[Array], wanted: int) -> tuple[int, int, int]:
        """The half that the `wanted`-th largest has, how many of those are wanted, and how many there are."""
        counts = np.zeros(1 << 16, np.int64)
        for part in halves:
            found = np.bincount(part)
            counts[: found.size] += found
        from_top = counts[::-1].cumsum()
        at = int(from_top.searchsorted(wanted))
        return 0xFFFF - at, wanted - int(from_top[at] - counts[~at]), int(counts[~at])

    if density >= 1:
        return 0, base.count
    high, wanted, _ = locate((part >> 16 for _, part in ranks()), max(int(density * base.count), 1))
    low, wanted, equals = locate((part[part >> 16 == high] & 0xFFFF for _, part in ranks()), wanted)
    least = high << 16 | low
    for start, part in ranks() if least and wanted < equals else ():
        found = np.flatnonzero(part == least)
        if wanted < found.size:
            return least, start + int(found[wanted])
        wanted -= found.size
    return least, base.count
