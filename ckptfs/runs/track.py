"""One tensor over a run: its norm, how far it moves and where it first has a NaN, as figures and as a plot."""

import math
from typing import Any

import numpy as np

from ckptfs import formats
from ckptfs.analysis.figures import label
from ckptfs.analysis.scan import is_numeric, numbers
from ckptfs.analysis.statistics import Statistics, statistics
from ckptfs.errors import Damaged, FormatError, NotFound, Refused, Stale
from ckptfs.messages import phrase
from ckptfs.runs.run import Run, Step
from ckptfs.storage import progress
from ckptfs.tensors import patterns
from ckptfs.tensors.convert import converted
from ckptfs.tensors.dtypes import DTYPES
from ckptfs.tensors.tensor import Tensor
from ckptfs.workspace import Workspace

Row = dict[str, Any]
_MEASURES = ("norm", "change", "drift", "nan", "inf")
PLOT_INCHES = (10, 6)
_MOST_MARKERS = 100


def track(run: Run, name: str) -> dict[str, Any]:
    """One tensor's figures in each step. A step in which it cannot be read gets a `problem`."""
    steps = run.main_series or list(run.whole.values())
    if not steps:
        raise NotFound(run.directory, "none of its steps is whole", phrase("See: `steps`"))
    path = _path_in_any(steps, name)
    tracker = _Tracker(path)
    rows = [tracker.row(step, f"Step {position:,} of {len(steps):,}") for position, step in enumerate(steps, 1)]
    return {"path": path, "steps": rows, "first_nan": next((row["name"] for row in rows if row["nan"]), None)}


def _path_in_any(steps: list[Step], name: str) -> str:
    """The path that `name` spells in the latest step that has it. If none has, the error is about the last step."""
    errors: list[NotFound] = []
    for step in reversed(steps):
        with Workspace(step.checkpoint, "private") as workspace:
            if (path := workspace.find(name)) is None:
                errors = errors or [patterns.not_found(workspace.tensors, name)]
            elif is_numeric(tensor := workspace.tensors[path]):
                return path
            else:
                raise Refused(path, f"is {tensor.describe()}, which has no numbers to track")
    raise errors[0]


class _Tracker:
    def __init__(self, path: str) -> None:
        self._path = path
        self._first: Tensor | None = None
        self._previous: Tensor | None = None

    def row(self, step: Step, caption: str) -> Row:
        row = {"name": step.name, "step": step.number, **dict.fromkeys(_MEASURES), "problem": None}
        try:
            tensor = formats.open_checkpoint(step.checkpoint).tensors.get(self._path)
            if tensor is None or not is_numeric(tensor):
                return row | {"problem": "no such tensor" if tensor is None else f"is {tensor.describe()}"}
            progress.start(caption, 5 * tensor.nbytes)
            return row | self._measure(tensor)
        except (Damaged, FormatError, NotFound, Stale) as error:
            return row | {"problem": str(error)}

    def _measure(self, tensor: Tensor) -> Row:
        found = statistics(tensor)
        drift: float | None
        if self._first is None or self._previous is None or self._previous.shape != tensor.shape:
            self._first, change, drift = tensor, None, 0.0
        else:
            change = _distance(tensor, self._previous)
            drift = change if self._previous is self._first else _distance(tensor, self._first)
        self._previous = tensor
        return {"norm": _norm(found), "change": change, "drift": drift, "nan": found.nan, "inf": found.inf}


def _norm(found: Statistics) -> float | None:
    return found.norm if found.finite == found.count and math.isfinite(found.norm) else None


def _distance(first: Tensor, second: Tensor) -> float | None:
    """The Euclidean distance. None if either has a value that is not finite."""
    wide = DTYPES["complex128" if "complex" in (first.dtype.kind, second.dtype.kind) else "float64"]
    if first.dtype is not second.dtype:  # so that their blocks are equally long
        first, second = converted(first, wide), converted(second, wide)
    found = Statistics()
    with np.errstate(all="ignore"):
        for ours, theirs in zip(numbers(first), numbers(second), strict=True):
            found.add(np.abs(np.subtract(ours, theirs, dtype=wide.descr)), np.empty(ours.size))
    return _norm(found)


def draw(figure: Any, tracked: dict[str, Any]) -> None:
    rows = tracked["steps"]
    numbers = [row["step"] for row in rows]
    is_numbered = None not in numbers and numbers == sorted(numbers)
    places = [float(row["step"] if is_numbered else position) for position, row in enumerate(rows)]
    figure.suptitle(label(tracked["path"]))
    upper, lower = figure.subplots(2, 1, sharex=True)
    lines = (
        (upper, "norm", "norm"),
        (lower, "drift", "from the first step"),
        (lower, "change", "from the step before"),
    )
    for axes, measure, legend in lines:
        values = [math.nan if row[measure] is None else row[measure] for row in rows]
        axes.plot(places, values, marker="." if len(rows) <= _MOST_MARKERS else "", label=legend)
    for axes, title in ((upper, "L2 norm"), (lower, "L2 distance")):
        axes.set_ylabel(title)
        axes.grid(alpha=0.3)
        for place, row in zip(places, rows, strict=True):
            if row["name"] == tracked["first_nan"]:
                axes.axvline(place, color="red", linestyle="--", label=f"first NaN: {label(row['name'])}")
    # Steps with nothing to draw still belong on the axis.
    lower.update_datalim([(places[0], 0), (places[-1], 0)])
    lower.autoscale_view()
    lower.legend()
    if is_numbered:
        lower.set_xlabel("step")
        lower.locator_params(axis="x", integer=True)
        lower.ticklabel_format(axis="x", style="plain", useOffset=False)
    else:
        lower.set_xticks(places, [label(row["name"]) for row in rows], rotation=30, ha="right")
