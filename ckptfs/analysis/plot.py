"""A picture of one tensor: a heat map and a histogram."""

import math
from typing import Any

import numpy as np

from ckptfs.analysis.axes import real_boxes
from ckptfs.analysis.figures import drawing, label
from ckptfs.analysis.scan import is_numeric
from ckptfs.analysis.statistics import Statistics, histogram, statistics
from ckptfs.errors import Refused
from ckptfs.messages import phrase
from ckptfs.storage import progress
from ckptfs.tensors.layout import Array
from ckptfs.tensors.tensor import Shape, Tensor

# Fewer than the map has pixels, so that no cell is lost in drawing.
_MOST_CELLS = 320
_BINS = 80
_NOT_FINITE = "#00c800"
# matplotlib's own arithmetic overflows on larger values.
_LARGEST_DRAWN = 1e300


def plot(path: str, tensor: Tensor, output: str) -> None:
    if not (is_numeric(tensor) and tensor.count):
        raise Refused(path, f"is {tensor.describe()}, which has no numbers to plot")
    with drawing(output, (12, 5)) as figure, np.errstate(all="ignore"):
        progress.start("Reading", 3 * tensor.nbytes)
        found = statistics(tensor)
        if found.finite and max(-found.min, found.max) > _LARGEST_DRAWN:
            raise Refused(
                path, f"has values beyond {_LARGEST_DRAWN:g}, which cannot be drawn", phrase("See them with: `stats`")
            )
        figure.suptitle(
            f"{label(path)}   {tensor.describe()}{', magnitudes' if tensor.dtype.kind == 'complex' else ''}"
        )
        left, right = figure.subplots(1, 2, width_ratios=(3, 2))
        _draw_map(left, tensor, found)
        _draw_histogram(right, tensor, found)


def _split(shape: Shape) -> int:
    """Where to split the axes into rows and columns. The squarest matrix suits kernels, wherever their channels are."""
    return min(range(len(shape)), key=lambda at: max(math.prod(shape[:at]), math.prod(shape[at:])), default=0)


def matrix_shape(tensor: Tensor) -> tuple[int, int]:
    split = _split(tensor.shape)
    return math.prod(tensor.shape[:split]), math.prod(tensor.shape[split:])


def heat_map(tensor: Tensor) -> tuple[Array, tuple[int, int]]:
    """The cells, and how many rows and columns each stands for.

    A cell of several values is their largest magnitude: a mean would hide both an outlier and a dead row.
    """
    rows, columns = shape = matrix_shape(tensor)
    height, width = math.ceil(rows / _MOST_CELLS), math.ceil(columns / _MOST_CELLS)
    cells = np.zeros((math.ceil(rows / height), math.ceil(columns / width)))
    for (row, column), box in real_boxes(tensor, shape):
        part, is_pooled = box.astype(np.float64), height * width > 1
        if is_pooled:
            part = _pool(_pool(np.abs(part), 1, column, width), 0, row, height)
        place = cells[row // height :, column // width :][: part.shape[0], : part.shape[1]]
        place[...] = np.maximum(place, part) if is_pooled else part
    return cells, (height, width)


def _pool(box: Array, axis: int, first: int, step: int) -> Array:
    starts = np.arange(-(first % step), box.shape[axis], step).clip(0)
    return np.maximum.reduceat(box, starts, axis)


def colour_range(cells: Array) -> tuple[float, float]:
    """The values at the ends of the colour scale. Outliers lie beyond it, or they would leave the rest one colour."""
    finite = cells[np.isfinite(cells)]
    if not finite.size:
        return 0.0, 1.0
    low, high = np.percentile(finite, 1, method="higher"), np.percentile(finite, 99, method="lower")
    margin = high - low
    usual = finite[(finite >= low - margin) & (finite <= high + margin)] if margin > 0 else finite
    return float(usual.min()), float(usual.max())


def _draw_map(axes: Any, tensor: Tensor, found: Statistics) -> None:
    (rows, columns), (cells, (height, width)) = matrix_shape(tensor), heat_map(tensor)
    colours: dict[str, Any] = {"cmap": "magma"}
    low, high = colour_range(cells)
    if height * width > 1:
        colours |= {"vmin": 0, "vmax": high}
    elif not low < 0 < high:
        colours |= {"vmin": low, "vmax": high}
    else:
        peak = max(-low, high)
        colours = {"cmap": "RdBu_r", "vmin": -peak, "vmax": peak}
    extent = (-0.5, cells.shape[1] * width - 0.5, cells.shape[0] * height - 0.5, -0.5)
    image = axes.imshow(cells, aspect="auto", interpolation="nearest", extent=extent, **colours)
    image.set_cmap(image.get_cmap().with_extremes(bad=_NOT_FINITE))
    finite = cells[np.isfinite(cells)]
    beyond = bool((finite < image.norm.vmin).any()) + 2 * bool((finite > image.norm.vmax).any())
    axes.figure.colorbar(image, ax=axes, extend=("neither", "min", "max", "both")[beyond])
    title = f"largest magnitude in each {height} x {width} block" if height * width > 1 else "values"
    axes.set_title(f"{title}; NaN and Inf in green" if found.nan or found.inf else title, fontsize="medium")
    numbers, split = [str(axis) for axis in range(len(tensor.shape))], _split(tensor.shape)
    axes.spines[:].set_visible(False)  # they would cover the outermost cells
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    for ruler, names in ((axes.xaxis, numbers[split:]), (axes.yaxis, numbers[:split])):
        if names:
            ruler.set_label_text(f"axis {names[0]}" if len(names) == 1 else f"axes {', '.join(names)}, flattened")
            ruler.get_major_locator().set_params(integer=True, min_n_ticks=1)
        else:
            ruler.set_ticks([])


def _draw_histogram(axes: Any, tensor: Tensor, found: Statistics) -> None:
    lines = [f"{found.zeros / found.count:.1%} zeros, {found.nan:,} NaN, {found.inf:,} Inf"]
    if found.finite:
        lines.insert(0, f"min {found.min:.4g}, max {found.max:.4g}, mean {found.mean:.4g}, std {found.std:.4g}")
        edges, counts = histogram(tensor, found, _BINS)
        if len(counts) == 1:
            margin = max(abs(edges[0]) / 100, 0.5)
            edges, counts = [edges[0] + margin * step for step in (-9, -1, 1, 9)], [0, *counts, 0]
        axes.stairs(counts, edges, fill=True)
        # On a logarithmic scale a single outlier still shows.
        axes.set(yscale="log", ylim=(0.5, max(2 * max(counts), 10)), xlabel="value", ylabel="count")
        axes.locator_params("x", nbins=6)
    else:
        axes.set_axis_off()
    axes.set_title("\n".join(lines), fontsize="medium")
