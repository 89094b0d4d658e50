"""Names with their JSON, as rows of the journal. Each has a row, unless they are so many that they are packed.

A packed row has a name that no file has, `/0`, `/1` and so on. Its value is the zlib of JSON: an object of names and
texts, or the three lists of `_packed_paths`. An ordinary row overrides that.
"""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from ckptfs.stage.blobs import BlobStore
from ckptfs.stage.journal import Journal
from ckptfs.stage.nodes import Nodes, Stored, decode_node, encode_node
from ckptfs.stage.table import NodeTable
from ckptfs.tensors.paths import decode, encode

# More names than this are packed.
MOST_ROWS = 1_000
_PER_PACKED_ROW = 2_000
# In `tensors`, the node of a name that a packed row has, and that is no longer edited.
_TAKEN_BACK = ""

Row = tuple[bytes, str | bytes | None]


def _rows_packed(pieces: Iterable[object]) -> Iterator[Row]:
    for number, piece in enumerate(pieces):
        yield b"/%d" % number, zlib.compress(json.dumps(piece).encode(), 1)


def _packed_texts(texts: Iterable[tuple[str, str | None]]) -> Iterator[object]:
    rest = iter(texts)
    while some := dict(islice(rest, _PER_PACKED_ROW)):
        yield some


def _packed_paths(table: NodeTable) -> Iterator[object]:
    """Paths with no tensor, paths with one of the checkpoint's, and for each of those its path in the checkpoint.

    The third list is nearly always the same as the first or second, and is then just that one's index.
    """
    absent, present = [path for path, source in table.plain.items() if source is None], table.arriving()
    sources = list(filter(None, table.plain.values()))
    for start in range(0, max(len(absent), len(present)), _PER_PACKED_ROW):
        *lists, third = (paths[start : start + _PER_PACKED_ROW] for paths in (absent, present, sources))
        yield [*lists, lists.index(third) if third in lists else third]


def _unpacked(rows: Sequence[Row]) -> Iterator[Any]:
    """Raises ValueError if a packed row is damaged."""
    try:
        yield from (json.loads(zlib.decompress(value)) for _, value in rows if isinstance(value, bytes))
    except zlib.error as error:
        raise ValueError(error) from None


def _unpacked_texts(rows: Sequence[Row]) -> Iterator[tuple[str, Any]]:
    return ((decode(name), value) for name, value in rows if not isinstance(value, bytes))


def packed(texts: Iterable[tuple[str, str | None]]) -> Iterator[Row]:
    return _rows_packed(_packed_texts(texts))


def texts_in(rows: Sequence[Row]) -> Iterator[tuple[str, Any]]:
    """Of rows that `packed` gave, and ordinary ones. Raises ValueError if one is damaged."""
    for piece in _unpacked(rows):
        yield from dict(piece).items()
    yield from _unpacked_texts(rows)


def rows_of(nodes: Nodes) -> Iterator[Row]:
    """A node with staged bytes always has a row, so that those are found without unpacking."""
    if len(nodes) <= MOST_ROWS:
        return _plain_rows(nodes)
    return _mostly_packed(NodeTable.of(nodes))


def _plain_rows(nodes: Nodes) -> Iterator[Row]:
    return ((encode(name), encode_node(node)) for name, node in nodes.items())


def _mostly_packed(table: NodeTable) -> Iterator[Row]:
    nodes = table.others
    own = {
        name: node for name, node in nodes.items() if node and type(node.value) is not Stored and node.value.contents
    }
    texts = ((name, node and encode_node(node)) for name, node in nodes.items() if name not in own)
    yield from _rows_packed(chain(_packed_paths(table), _packed_texts(texts)))
    yield from _plain_rows(own)


def nodes_in(rows: Sequence[Row], blobs: BlobStore) -> NodeTable:
    table = NodeTable()

    def add(texts: Iterable[tuple[str, Any]]) -> None:
        for name, text in texts:
            if text == _TAKEN_BACK:
                table.pop(name, None)
            else:
                table[name] = text and decode_node(text, blobs)

    for piece in _unpacked(rows):
        if isinstance(piece, dict):
            add(piece.items())
            continue
        absent, present, sources = piece
        sources = {0: absent, 1: present}[sources] if isinstance(sources, int) else sources
        if {*map(type, chain(absent, present, sources))} != {str}:
            raise ValueError("not a list of paths")
        table.plain.update(dict.fromkeys(absent))
        table.plain.update(zip(present, sources, strict=True))
    add(_unpacked_texts(rows))
    return table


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
