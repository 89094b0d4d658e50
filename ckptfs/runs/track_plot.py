"""A picture of one tensor over a run."""

import math
from typing import Any

from ckptfs.analysis.figures import label

INCHES = (10, 6)
_MOST_MARKERS = 100


def draw(figure: Any, tracked: dict[str, Any]) -> None:
    rows = tracked["steps"]
    is_numbered = all(row["step"] is not None for row in rows)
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
