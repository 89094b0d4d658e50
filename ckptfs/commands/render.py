"""Pieces that several verbs' renderings share."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from ckptfs.text import printable

_WIDEST_PADDING = 72


def columns(rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> Iterator[str]:
    """Rows with their cells aligned: to the left, or for the column numbers in `right`, to the right."""
    table = [[printable(cell) for cell in row] for row in rows]
    widths: dict[int, int] = {}
    for row in table:
        for number, cell in enumerate(row):
            widths[number] = max(widths.get(number, 0), min(len(cell), _WIDEST_PADDING))
    for row in table:
        cells = (cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(row))
        yield "  ".join(cells).rstrip(" ")
