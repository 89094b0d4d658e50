"""`cat`: print a tensor's values as nested lists, in text or JSON, a few at a time."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

import click

from ckptfs.commands.verb import TREE_PATH, Data, Line, Streamed, verb
from ckptfs.errors import Refused
from ckptfs.messages import phrase
from ckptfs.tensors.paths import decode
from ckptfs.workspace import Workspace
from ckptfs.workspace.selection import split_slice

if TYPE_CHECKING:
    from ckptfs.tensors.layout import Array

# As NumPy does, more values than this are abridged to the ends of each axis.
_MOST_IN_FULL = 1000
_EDGE = 3
_MOST_ABRIDGED = 100_000
_WIDEST_COLUMN = 24
_LINE_WIDTH = 100
# Values in one piece of JSON.
_JSON_RUN = 4096
_NOT_FINITE = {"nan": '"NaN"', "inf": '"Infinity"', "-inf": '"-Infinity"'}
_JSON_WORDS = {"True": "true", "False": "false", **_NOT_FINITE}


def _render(data: Streamed) -> Iterator[Line]:
    shape, batches = data.head["shape"], iter(data.batches)
    if not shape:
        ((word,),) = batches
        yield from (tuple(line.split("\t")) for line in word.removesuffix("\n").split("\n"))
        return
    if data.head["dtype"] == "string":
        batches = ([json.dumps(word, ensure_ascii=False) for word in batch] for batch in batches)
    first: list[str] = next(batches, [])
    width = min(max(map(len, first), default=0), _WIDEST_COLUMN)
    words = chain(first, chain.from_iterable(batches))
    yield from _as_text(shape, words, width, _EDGE if data.head["abridged"] else None)


def _to_json(data: Streamed) -> Iterator[str]:
    head, words = data.head, chain.from_iterable(data.batches)
    is_quoted = head["dtype"] == "string" or head["dtype"].startswith("complex")
    values = map(json.dumps, words) if is_quoted else (_JSON_WORDS.get(word, word) for word in words)
    yield json.dumps(head)[:-1] + ', "values": '
    yield from _as_json(_shown_shape(head["shape"], _EDGE if head["abridged"] else None), values)
    yield "}\n"


@verb(
    "cat",
    render=_render,
    to_json=_to_json,
    example="cat runs/bert global_step\ncat runs/bert 'bert/pooler/kernel[0, :5]'",
    allows_dashes=True,
)
@click.argument("path", type=TREE_PATH)
@click.argument("index", metavar="[SLICE]", default="")
@click.option("--all", "in_full", is_flag=True, help="Print every value, however many there are.")
def cat(workspace: Workspace, path: str, index: str = "", in_full: bool = False) -> Data:
    """Print a tensor's values, or a slice of them.

    A slice is written as in NumPy, after the path or as a word of its own. Over 1,000 values are abridged.
    """
    from ckptfs.analysis.slicing import Part

    path, index = (workspace.resolve(path), index) if index else split_slice(workspace, path)
    tensor = workspace.tensors[path]
    part = Part(path, tensor, index)
    shown = math.prod(_shown_shape(part.shape, _EDGE))
    is_abridged = not in_full and math.prod(part.shape) > max(_MOST_IN_FULL, shown)
    if shown > _MOST_ABRIDGED and not in_full:
        raise Refused(path, "has too many axes to abridge", phrase("Give a slice, or add `--all`"))
    head = {"path": path, "dtype": tensor.dtype.name, "shape": list(part.shape), "abridged": is_abridged}
    return Streamed(head, map(_words, [part.edges(_EDGE)] if is_abridged else part.batches()))


def _words(values: "Array") -> list[str]:
    """Values as text, each number in the fewest digits that give it back."""
    if values.dtype.kind == "O":
        return [decode(value) for value in values]
    words: list[str] = values.astype(str).tolist()
    return [word.strip("()") for word in words] if values.dtype.kind == "c" else words


class _Run(NamedTuple):
    """Consecutive values of one innermost list."""

    # The index of the first of them.
    start: list[int]
    words: list[str]
    # How many lists begin before them, and end after them.
    opened: int
    closed: int


def _runs(shape: Sequence[int], words: Iterable[str], most: int) -> Iterator[_Run]:
    """Cut values in C order into runs of at most `most`."""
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


def _as_json(shape: Sequence[int], words: Iterable[str]) -> Iterator[str]:
    """Pieces of one JSON value. An array with no elements is `[]`, whatever its shape."""
    if not (shape and math.prod(shape)):
        yield from ["[]"] if shape else words
        return
    for run in _runs(shape, words, _JSON_RUN):
        yield (", " if any(run.start) else "") + "[" * run.opened + ", ".join(run.words) + "]" * run.closed


def _as_text(shape: Sequence[int], words: Iterable[str], width: int, edge: int | None = None) -> Iterator[str]:
    """Lines as NumPy prints them. With `edge`, `words` are only that many from each end of the longer axes."""
    if not math.prod(shape):
        yield "[]"
        return
    depth, shown = len(shape), _shown_shape(shape, edge)
    has_gap = [short < full for short, full in zip(shown, shape, strict=True)]
    per_line = shown[-1] if has_gap[-1] else max((_LINE_WIDTH - depth) // (width + 1), 1)
    for run in _runs(shown, words, per_line):
        # The axis whose index has just gone up.
        axis = depth - 1 - run.opened
        if axis >= 0:
            yield from [""] if run.opened > 1 else []
            if has_gap[axis] and run.start[axis] == edge:
                yield from [" " * (axis + 1) + "...", *([""] if run.opened > 1 else [])]
        cells = [word.rjust(width) for word in run.words]
        if edge and has_gap[-1]:
            cells.insert(edge, "...")
        yield ("[" * run.opened).rjust(depth) + " ".join(cells) + "]" * run.closed


def _shown_shape(shape: Sequence[int], edge: int | None) -> list[int]:
    """The shape that is left when only `edge` places are shown from each end of every axis."""
    return [length if edge is None else min(length, 2 * edge) for length in shape]
