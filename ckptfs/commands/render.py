"""What the verbs' reports share: columns and lists, numbers, tensors' types, and the wording of what was done."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar

from ckptfs.commands.verb import Data
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, format_shape, printable, some

_WIDEST_PADDING = 72
_MOST_ROWS = 10
_HANGING = "    "
# Set while a report is printed to a terminal. In a pipe or a file, each row stays on one line.
TERMINAL_WIDTH = ContextVar[int | None]("terminal width", default=None)


def columns(rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> Iterator[str]:
    """Rows with their cells aligned: to the left, or for the column numbers in `right`, to the right."""
    return itertools.chain.from_iterable(lines_by_row(rows, right))


def lines_by_row(rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> Iterator[list[str]]:
    """As `columns`. A table that is wider than the terminal gives each row several lines, so nothing is cut off."""
    table = [[printable(cell) for cell in row] for row in rows]
    widths: dict[int, int] = {}
    for row in table:
        for number, cell in enumerate(row):
            widths[number] = max(widths.get(number, 0), min(len(cell), _WIDEST_PADDING))
    starts = _line_starts(list(widths.values()), len(widths) - 1 not in right)
    for row in table:
        cells = [cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(row)]
        first, *rest = ("  ".join(cells[a:b]).rstrip(" ") for a, b in itertools.pairwise([*starts, len(widths)]))
        yield [first, *(_HANGING + line for line in rest if line)]


def _line_starts(widths: list[int], may_end_in_text: bool) -> list[int]:
    """The columns that begin a row's lines. The last line is filled first, which keeps the numbers together."""
    if (width := TERMINAL_WIDTH.get()) is None:
        return [0]
    if may_end_in_text and widths and widths[-1] == _WIDEST_PADDING:
        widths = widths[:-1]  # sentences, which may as well wrap
    starts, end = [], len(widths)
    while end > 1 and sum(widths[:end]) + 2 * end > width:  # with room for a list's indent
        start = end - 1
        while start > 1 and len(_HANGING) + sum(widths[start - 1 : end]) + 2 * (end - start + 1) <= width:
            start -= 1
        starts.append(end := start)
    return [0, *reversed(starts)]


def listed(rows: Iterable[Sequence[str]], in_full: bool) -> Iterator[str]:
    """Indented columns. Unless `in_full`, a long list is cut short with "and N more"."""
    rows = list(rows)
    shown = rows if in_full or len(rows) <= _MOST_ROWS + 1 else rows[:_MOST_ROWS]
    yield from (f"  {line}" for line in columns(shown))
    if len(shown) < len(rows):
        yield f"  and {len(rows) - len(shown):,} more"


def tensors_named(paths: Sequence[str]) -> str:
    """The path if there is one, and otherwise the count and the first few."""
    return paths[0] if len(paths) == 1 else f"{counted(len(paths), 'tensor')}: {some(paths)}"


def number(value: float | None) -> str:
    return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"


def share(value: float | None) -> str:
    """A fraction as a percentage, which is never rounded to 0% or 100%."""
    if value is None:
        return "-"
    return f"{value:.0%}" if value in (0, 1) else f"{min(max(value, 0.001), 0.999):.1%}"


def type_data(tensor: Tensor) -> dict[str, Data]:
    data: dict[str, Data] = {"dtype": tensor.dtype.name, "shape": list(tensor.shape)}
    if stored := tensor.quantization:
        data["stored_type"] = stored
    return data


def differing_scopes(moves: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Each pair of paths, less the components that both end in."""
    scopes, before, after = ("", ""), "\0", "\0"
    for old, new in moves:
        # Most moved just as the one before them.
        if not (old.startswith(before) and new == after + old[len(before) :]):
            first, second = old.split("/"), new.split("/")
            while first and second and first[-1] == second[-1]:
                del first[-1], second[-1]
            scopes = "/".join(first), "/".join(second)
            before, after = scopes[0] + "/", scopes[1] + "/"
        yield scopes


def with_names(rows: Iterable[Data], names: Mapping[str, str]) -> list[Data]:
    """The rows, with a `name` for each `path` that has one of the program's."""
    return [row | {"name": names[row["path"]]} if row["path"] in names else row for row in rows]


def signature(row: Data) -> str:
    """The dtype and shape of a row that has the fields of `type_data`, as one word."""
    return str(row.get("stored_type", row["dtype"])) + ("" if is_unknown(row) else format_shape(row["shape"]))


def is_unknown(row: Data) -> bool:
    """Whether the row is of a tensor whose value is not to be had. Its shape then means nothing."""
    return bool(row["dtype"] == "unknown")


def done(data: Data, past: str, present: str) -> str:
    """The first word of a report: "Removed", or for a dry run "Would remove"."""
    return f"Would {present}" if data["dry_run"] else past


def with_warnings(data: Data, warnings: list[str]) -> Data:
    """For a verb whose JSON has the field `warnings` only when there are some."""
    return data | {"warnings": warnings} if warnings else data


def remarks(data: Data) -> Iterator[str]:
    """The lines for a result's notes and warnings."""
    yield from (f"note: {note}" for note in data.get("notes", ()))
    yield from (f"warning: {warning}" for warning in data.get("warnings", ()))
