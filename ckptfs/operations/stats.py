"""Statistics as plain data, with None for what is not a finite number."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ckptfs.analysis.axes import AxisStatistics, axis_of
from ckptfs.analysis.scan import is_numeric, scan
from ckptfs.analysis.statistics import Statistics, histogram, statistics
from ckptfs.errors import UsageError
from ckptfs.messages import phrase
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted

Fields = dict[str, Any]

_OF_FINITE_VALUES = ("min", "max", "mean", "std", "norm", "argmax")
_BINS = 16
# Each is nine numbers in the report, which is held whole. This has room for the largest vocabularies.
_MOST_RESULTS = 300_000


def finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def report(tensors: Mapping[str, Tensor], axes: Sequence[int] = (), with_histogram: bool = False) -> list[Fields]:
    numeric = {path: tensor for path, tensor in tensors.items() if is_numeric(tensor)}
    if axes:
        own_axes = _check_axes(numeric, axes)
        found = scan("Reading", numeric, lambda path: _along(numeric[path], own_axes[path]))
    else:
        whole = scan("Reading", numeric, lambda path: statistics(numeric[path]))
        found = {path: _whole(whole[path]) for path in numeric}
        if with_histogram:
            spread = {path: tensor for path, tensor in numeric.items() if whole[path].finite}
            bins = scan("Counting", spread, lambda path: histogram(spread[path], whole[path], _BINS))
            for path, (edges, counts) in bins.items():
                found[path]["histogram"] = {"edges": edges, "counts": counts}
    blank = _whole(Statistics())
    return [
        {"path": path, "dtype": tensor.dtype.name, "shape": list(tensor.shape), **found.get(path, blank)}
        | ({"stored_type": tensor.quantization} if tensor.quantization else {})
        for path, tensor in tensors.items()
    ]


def _whole(found: Statistics) -> Fields:
    fields = {name: finite(getattr(found, name)) if found.finite else None for name in _OF_FINITE_VALUES}
    return fields | {"zeros": found.zeros / found.count if found.count else None, "nan": found.nan, "inf": found.inf}


def _check_axes(tensors: Mapping[str, Tensor], axes: Sequence[int]) -> dict[str, list[int]]:
    own_axes, results = {}, 0
    for path, tensor in tensors.items():
        own_axes[path] = sorted({axis_of(path, tensor, axis) for axis in axes})
        results += math.prod(length or 1 for axis, length in enumerate(tensor.shape) if axis not in own_axes[path])
        if results > _MOST_RESULTS:
            raise UsageError(
                path,
                f"brings this to {counted(results, 'result')}, over the limit of {_MOST_RESULTS:,}",
                phrase("Reduce further with another `--axis`, or name fewer tensors"),
            )
    return own_axes


def _along(tensor: Tensor, axes: list[int]) -> Fields:
    found = AxisStatistics(tensor, axes)

    def listed(values: Any, is_known: Any) -> Any:
        return np.where(is_known & np.isfinite(values), np.asarray(values).astype(object), np.array(None)).tolist()

    fields = {name: listed(getattr(found, name), found.finite > 0) for name in _OF_FINITE_VALUES}
    zeros = listed(found.zeros / max(found.count, 1), found.count > 0)
    return fields | {"zeros": zeros, "nan": found.nan.tolist(), "inf": found.inf.tolist(), "axes": axes}
