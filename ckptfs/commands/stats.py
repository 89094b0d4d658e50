"""`stats`: summarise each tensor's values."""

import itertools
import math
from collections.abc import Iterator, Sequence

import click

from ckptfs.commands.options import role_option
from ckptfs.commands.render import columns, number, share, signature
from ckptfs.commands.verb import TREE_PATH, Data, verb
from ckptfs.errors import UsageError
from ckptfs.messages import phrase
from ckptfs.text import format_shape, natural_order
from ckptfs.workspace import Workspace
from ckptfs.workspace.selection import select

_FIELDS = ("min", "max", "mean", "std", "norm", "argmax", "zeros", "nan", "inf")
_NUMBER_COLUMNS = range(2, 2 + len(_FIELDS))
_LONGEST_BAR = 40
_SPARKS = " ▁▂▃▄▅▆▇█"


def _cells(values: Sequence[Data], shape: Sequence[int]) -> list[str]:
    """One row's statistics as text. Its argmax is shown as an index into `shape`."""
    *sizes, argmax, zeros, nan, inf = values
    index = [(argmax or 0) // math.prod(shape[axis + 1 :]) % shape[axis] for axis in range(len(shape)) if all(shape)]
    place = "-" if argmax is None or not shape else format_shape(index)
    return [*map(number, sizes), place, share(zeros), f"{nan:,}", f"{inf:,}"]


def _lines(row: Data) -> Iterator[list[str]]:
    values, shape, axes = [row[name] for name in _FIELDS], row["shape"], row.get("axes")
    if axes is None:
        yield [row["path"], signature(row), *_cells(values, shape)]
        return
    for index in itertools.product(*([":"] if axis in axes else range(length) for axis, length in enumerate(shape))):
        own = values
        for position in index:
            own = own if position == ":" else [field[position] for field in own]
        yield [row["path"], f"[{','.join(map(str, index))}]", *_cells(own, [shape[axis] for axis in axes])]


def _sparks(row: Data) -> str:
    counts = row.get("histogram", {}).get("counts", ())
    return "".join(_SPARKS[math.ceil(count / max(counts) * (len(_SPARKS) - 1))] for count in counts)


def _bars(histogram: Data) -> Iterator[str]:
    edges, counts = histogram["edges"], histogram["counts"]
    rows = (
        (number(low), "to", number(high), f"{count:,}", "█" * math.ceil(count / max(counts) * _LONGEST_BAR))
        for (low, high), count in zip(itertools.pairwise(edges), counts, strict=True)
    )
    return columns(rows, right=(0, 2, 3))


def _render(rows: Data) -> Iterator[str]:
    has_bars = len(rows) == 1 and "histogram" in rows[0]
    heading = ["path", "slice" if any("axes" in row for row in rows) else "type", *_FIELDS]
    lines = ([*line, "" if has_bars else _sparks(row)] for row in rows for line in _lines(row))
    yield from columns(itertools.chain([heading], lines), right=_NUMBER_COLUMNS)
    if has_bars and len(rows[0]["histogram"]["counts"]) > 1:
        yield ""
        yield from _bars(rows[0]["histogram"])


@verb(
    "stats",
    render=_render,
    example="stats runs/bert --role weight --sort max --top 10\nstats runs/bert bert/pooler/kernel.npy --axis 1",
)
@click.argument("pattern", default=".", type=TREE_PATH)
@role_option
@click.option("--axis", "axes", type=int, multiple=True, metavar="N", help="Reduce only this axis. May be repeated.")
@click.option("--histogram", is_flag=True, help="Add a histogram of each tensor. A lone tensor always has one.")
@click.option("--sort", type=click.Choice(_FIELDS), help="Order by this statistic: largest first, or for min, least.")
@click.option("--top", type=click.IntRange(min=1), metavar="N", help="Show only the first N of that order.")
def stats(
    workspace: Workspace,
    pattern: str | None = None,
    roles: Sequence[str] = (),
    axes: Sequence[int] = (),
    histogram: bool = False,
    sort: str | None = None,
    top: int | None = None,
) -> Data:
    """Show each tensor's min, max, mean, std, norm, argmax, share of zeros, and NaN and Inf counts.

    NaN and Inf are counted and otherwise left out. Sums are in float64. Complex values count as their magnitudes.
    """
    from ckptfs.operations.stats import report

    if axes and histogram:
        raise UsageError("a histogram is of a whole tensor", hint=phrase("Leave out `--histogram` or `--axis`"))
    if sort is not None and sort not in _FIELDS:
        raise UsageError(f"{sort} is not a statistic", hint=f"Sort by one of: {', '.join(_FIELDS)}")
    if sort and axes:
        raise UsageError("only whole tensors are sorted", hint=phrase("Leave out `--sort` or `--axis`"))
    if top is not None and (top < 1 or not sort):
        raise UsageError(phrase("`--top` takes a number of at least 1, and needs `--sort`"))
    paths = sorted(select(workspace, pattern, roles), key=natural_order)
    rows = report({path: workspace.tensors[path] for path in paths}, axes, histogram or len(paths) == 1)
    if sort:
        sign = 1 if sort == "min" else -1
        rows.sort(key=lambda row: math.inf if row[sort] is None else sign * row[sort])
    return rows[:top]
