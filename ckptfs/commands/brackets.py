"""Flat values as nested lists, in text or in JSON, a few at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

_LINE_WIDTH = 100
_JSON_RUN = 4096


class _Run(NamedTuple):
    """Neighbours in one innermost list."""

    # The index of the first of them.
    start: list[int]
    words: list[str]
    # How many lists begin before them, and end after them.
    opened: int
    closed: int


def _runs(shape: Sequence[int], words: Iterable[str], most: int) -> Iterator[_Run]:
    remaining, index = iter(words), [0] * len(shape)
    while run := list(islice(remaining, min(most, shape[-1] - index[-1]))):
        start, closed = list(index), 0
        opened = next((count for count, place in enumerate(reversed(index)) if place), len(shape))
        index[-1] += len(run)
        while closed < len(shape) and index[-1 - closed] == shape[-1 - closed]:
            index[-1 - closed] = 0
            closed += 1
            if closed < len(shape):
                index[-1 - closed] += 1
        yield _Run(start, run, opened, closed)


def as_json(shape: Sequence[int], words: Iterable[str]) -> Iterator[str]:
    """Pieces of one JSON value. An array with no elements is `[]`, whatever its shape."""
    if not (shape and math.prod(shape)):
        yield from ["[]"] if shape else words
        return
    for run in _runs(shape, words, _JSON_RUN):
        yield ", " * any(run.start) + "[" * run.opened + ", ".join(run.words) + "]" * run.closed


def as_text(shape: Sequence[int], words: Iterable[str], width: int, edge: int | None = None) -> Iterator[str]:
    """Lines as NumPy prints them. With `edge`, `words` are only that many from each end of the longer axes."""
    if not math.prod(shape):
        yield "[]"
        return
    depth, shown = len(shape), abridged(shape, edge)
    has_gap = [short < full for short, full in zip(shown, shape, strict=True)]
    per_line = shown[-1] if has_gap[-1] else max((_LINE_WIDTH - depth) // (width + 1), 1)
    for run in _runs(shown, words, per_line):
        # The axis whose index has just gone up.
        axis = depth - 1 - run.opened
        if axis >= 0:
            yield from [""] * (run.opened > 1)
            if has_gap[axis] and run.start[axis] == edge:
                yield from [" " * (axis + 1) + "...", *[""] * (run.opened > 1)]
        cells = [word.rjust(width) for word in run.words]
        if edge and has_gap[-1]:
            cells.insert(edge, "...")
        yield ("[" * run.opened).rjust(depth) + " ".join(cells) + "]" * run.closed


def abridged(shape: Sequence[int], edge: int | None) -> list[int]:
    return [length if edge is None else min(length, 2 * edge) for length in shape]
