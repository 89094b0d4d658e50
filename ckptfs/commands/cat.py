"""Printing values."""

import json
import math
from collections.abc import Iterator
from itertools import chain

import click

from ckptfs.analysis.slicing import Part
from ckptfs.commands import brackets
from ckptfs.commands.verb import TREE_PATH, Data, Line, Streamed, verb
from ckptfs.errors import Refused
from ckptfs.tensors.layout import Array
from ckptfs.tensors.paths import decode
from ckptfs.workspace import Workspace

# As NumPy does, more values than this are abridged to the ends of each axis.
_MOST_IN_FULL = 1000
_EDGE = 3
_MOST_ABRIDGED = 100_000
_WIDEST_COLUMN = 24
_NOT_FINITE = {"nan": '"NaN"', "inf": '"Infinity"', "-inf": '"-Infinity"'}
_JSON_WORDS = {"True": "true", "False": "false", **_NOT_FINITE}


def _words(values: Array) -> list[str]:
    """Each number in the fewest digits that give it back."""
    if values.dtype.kind == "O":
        return [decode(value) for value in values]
    words: list[str] = values.astype(str).tolist()
    return [word.strip("()") for word in words] if values.dtype.kind == "c" else words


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
    yield from brackets.as_text(shape, words, width, _EDGE if data.head["abridged"] else None)


def _to_json(data: Streamed) -> Iterator[str]:
    head, words = data.head, chain.from_iterable(data.batches)
    is_quoted = head["dtype"] == "string" or head["dtype"].startswith("complex")
    values = map(json.dumps, words) if is_quoted else (_JSON_WORDS.get(word, word) for word in words)
    yield json.dumps(head)[:-1] + ', "values": '
    yield from brackets.as_json(brackets.abridged(head["shape"], _EDGE if head["abridged"] else None), values)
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
    path, index = (workspace.resolve(path), index) if index else _split_slice(workspace, path)
    tensor = workspace.tensors[path]
    part = Part(path, tensor, index)
    shown = math.prod(brackets.abridged(part.shape, _EDGE))
    is_abridged = not in_full and math.prod(part.shape) > max(_MOST_IN_FULL, shown)
    if shown > _MOST_ABRIDGED and not in_full:
        raise Refused(f"{path}: has too many axes to abridge. Give a slice, or add --all")
    head = {"path": path, "dtype": tensor.dtype.name, "shape": list(part.shape), "abridged": is_abridged}
    return Streamed(head, map(_words, [part.edges(_EDGE)] if is_abridged else part.batches()))


def _split_slice(workspace: Workspace, name: str) -> tuple[str, str]:
    """A path may have brackets of its own, so the longest one that exists is meant."""
    starts = [at for at, letter in enumerate(name) if letter == "["] if name.endswith("]") else []
    for start in (len(name), *reversed(starts)):
        if path := workspace.find(name[:start]):
            return path, name[start:]
    return workspace.resolve(name[: starts[0]] if starts else name), ""
