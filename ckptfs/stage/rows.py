"""Names with their JSON, as rows of the journal. Each has a row, unless they are so many that they are packed.

A packed row has a name that no file has, `/0`, `/1` and so on. Its value is the zlib of a JSON object of names and
texts. An ordinary row overrides that.
"""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any

from ckptfs.stage.blobs import BlobStore
from ckptfs.stage.journal import Journal
from ckptfs.stage.nodes import Node, Nodes, Stored, decode_node, encode_node
from ckptfs.tensors.paths import decode, encode

# More names than this are packed.
MOST_ROWS = 1_000
_PER_PACKED_ROW = 10_000
# In `tensors`, the node of a name that a packed row has, and that is no longer edited.
_TAKEN_BACK = ""

Row = tuple[bytes, str | bytes | None]


def packed(texts: Iterable[tuple[str, str | None]]) -> Iterator[Row]:
    rest = iter(texts)
    for number in count():
        if not (some := dict(islice(rest, _PER_PACKED_ROW))):
            return
        yield b"/%d" % number, zlib.compress(json.dumps(some).encode(), 1)


def texts_in(rows: Sequence[Row]) -> Iterator[tuple[str, Any]]:
    """Raises ValueError if a packed row is damaged."""
    for _, value in rows:
        if isinstance(value, bytes):
            try:
                yield from dict(json.loads(zlib.decompress(value))).items()
            except zlib.error as error:
                raise ValueError(error) from None
    yield from ((decode(name), value) for name, value in rows if not isinstance(value, bytes))


def rows_of(nodes: Nodes) -> Iterator[Row]:
    """A node with staged bytes always has a row, so that those are found without unpacking."""
    if len(nodes) <= MOST_ROWS:
        return _plain_rows(nodes)
    return _mostly_packed(nodes)


def _plain_rows(nodes: Nodes) -> Iterator[Row]:
    return ((encode(name), encode_node(node)) for name, node in nodes.items())


def _mostly_packed(nodes: Nodes) -> Iterator[Row]:
    own = {
        name: node for name, node in nodes.items() if node and type(node.value) is not Stored and node.value.contents
    }
    yield from packed((name, node and encode_node(node)) for name, node in nodes.items() if name not in own)
    yield from _plain_rows(own)


def nodes_in(rows: Sequence[Row], blobs: BlobStore) -> dict[str, Node | None]:
    nodes: dict[str, Node | None] = {}
    for name, text in texts_in(rows):
        if text == _TAKEN_BACK:
            nodes.pop(name, None)
        else:
            nodes[name] = text and decode_node(text, blobs)
    return nodes


# The table `tensors`, which is changed name by name. While it has packed rows, a setting counts its names.


def _is_packed(journal: Journal) -> bool:
    return bool(journal.rows("SELECT 1 FROM tensors WHERE name = ?", b"/0"))


def count_edits(journal: Journal) -> int:
    found: int = journal.setting("edits") if _is_packed(journal) else journal.rows("SELECT count(*) FROM tensors")[0][0]
    return found


def write_all_edits(journal: Journal, edits: Nodes) -> None:
    journal.change("DELETE FROM tensors")
    journal.change("INSERT INTO tensors VALUES (?, ?)", rows_of(edits))
    journal.set(edits=len(edits))


def write_edits(journal: Journal, edits: Nodes, taken_back: Sequence[str], total: int) -> None:
    """`total` is how many names are edited afterwards."""
    if _is_packed(journal):
        journal.change("REPLACE INTO tensors VALUES (?, ?)", ((encode(name), _TAKEN_BACK) for name in taken_back))
        journal.set(edits=total)
    elif taken_back:
        journal.change("DELETE FROM tensors WHERE name = ?", ((encode(name),) for name in taken_back))
    if edits:
        journal.change("REPLACE INTO tensors VALUES (?, ?)", _plain_rows(edits))
