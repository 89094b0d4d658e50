"""Small groups and contiguous datasets, read from their bytes. The library takes several times as long to open one.

This knows only the spelling that h5py writes by default, and leaves anything else, damage included, to the library.
`accounting` draws the header, the B-tree node and the leaf. Besides:

    heap     HEAP | 0 (u32) | size | first free block, or 1 | address of the names
    entry    offset of its name in the heap | address of its header | 2 for a soft link (u32) | 20 bytes
    layout   3 | 1 for contiguous | address | size
"""

import struct
from collections.abc import Hashable
from typing import NamedTuple

from ckptfs.formats.keras import SIGNATURE
from ckptfs.storage import Source
from ckptfs.storage.stream import Window

# Of version 0, with 8-byte addresses and lengths, and nodes of the usual sizes.
_SUPERBLOCK = SIGNATURE + struct.pack("<5x2Bx2H4xQ", 8, 8, 4, 16, 0)
_HEADER, _MESSAGE, _PAIR = struct.Struct("<2H2I4x"), struct.Struct("<2HI"), struct.Struct("<2Q")
# Up to the child after the first: its signature, level and count, siblings, and then key, child, key, child.
_TREE, _HEAP = struct.Struct("<8s6Q"), struct.Struct("<8s3Q")
_LEAF, _ENTRY, _LEAF_ENTRIES = struct.Struct("<6sH"), struct.Struct("<2QI20x"), 8
_LAYOUT, _CONTINUATION, _SYMBOL_TABLE = 0x8, 0x10, 0x11
# Padding, attributes and the time of the last change.
_IGNORED = {0x0, 0xC, 0x12}
# Its dataspace, type, fill value and layout.
_OF_A_DATASET = {0x1, 0x3, 0x5, _LAYOUT}
_NO_ADDRESS, _NO_FREE_BLOCK, _SOFT_LINK = (1 << 64) - 1, 1, 2
_LARGEST_BLOCK = 4096

# Each name in a group, with its object's address if it is a hard link.
Links = list[tuple[bytes, int | None]]


class Contiguous(NamedTuple):
    """A dataset. Two with one `form` differ only in their attributes, and in where their bytes start."""

    form: Hashable
    start: int


class PlainObjects:
    def __init__(self, file: Source) -> None:
        self._window, self._end = Window(file), 0
        superblock = self._window.read(0, 48)
        if superblock.startswith(_SUPERBLOCK):
            self._end = min(int.from_bytes(superblock[40:], "little"), file.size)

    def at(self, address: int) -> Links | Contiguous | None:
        """The group or dataset with its header there; None if it is not plain."""
        try:
            messages = self._messages(address) if self._end else {}
            if len(messages) == 1 and _SYMBOL_TABLE in messages:
                return self._links(*_PAIR.unpack(messages[_SYMBOL_TABLE]))
            if messages.keys() == _OF_A_DATASET and (layout := messages[_LAYOUT]).startswith(b"\3\1"):
                start, size = _PAIR.unpack_from(layout, 2)
                messages[_LAYOUT] = layout[10:]
                if 0 < start <= self._end - size:
                    return Contiguous(tuple(messages.items()), start)
        except (ValueError, struct.error):
            pass
        return None

    def _read(self, address: int, size: int) -> bytes:
        if size > _LARGEST_BLOCK or address + size > self._end:
            raise ValueError
        return self._window.read(address, size)

    def _messages(self, address: int) -> dict[int, bytes]:
        """Those of a header that matter here, by type."""
        version, left, _, size = _HEADER.unpack(self._read(address, _HEADER.size))
        found: dict[int, bytes] = {}
        blocks = [(address + _HEADER.size, size)] if version == 1 else []
        for start, size in blocks:
            block, at = self._read(start, size), 0
            while at < size:
                kind, length, flags = _MESSAGE.unpack_from(block, at)
                body, left = at + _MESSAGE.size, left - 1
                at = body + length
                if left < 0 or at > size or length % 8 or flags not in (0, 1, 4) or kind in found:
                    raise ValueError
                if kind == _CONTINUATION:
                    blocks.append(_PAIR.unpack(block[body:at]))
                elif kind not in _IGNORED:
                    found[kind] = block[body:at]
        return {} if left else found

    def _links(self, tree: int, heap: int) -> Links:
        """Of a group that has one leaf, with nothing in use beyond what its nodes count."""
        head, before, after, low, leaf, high, spare = _TREE.unpack(self._read(tree, _TREE.size))
        if (head, before, after, low, spare) != (b"TREE\0\0\1\0", _NO_ADDRESS, _NO_ADDRESS, 0, 0):
            raise ValueError
        names, node = self._names(heap), self._read(leaf, _LEAF.size + _LEAF_ENTRIES * _ENTRY.size)
        head, count = _LEAF.unpack_from(node)
        end = _LEAF.size + count * _ENTRY.size
        if head != b"SNOD\1\0" or not 0 < count <= _LEAF_ENTRIES or node[end:].strip(b"\0") or names[:1] != b"\0":
            raise ValueError
        links: Links = []
        last = b""
        for offset, address, kind in _ENTRY.iter_unpack(node[_LEAF.size : end]):
            name = names[offset : names.index(0, offset)]
            if name <= last or kind >= _SOFT_LINK:  # the library finds a name by its order
                raise ValueError
            links.append((last := name, address))
        if offset != high:
            raise ValueError
        return links

    def _names(self, heap: int) -> bytes:
        head, size, free, address = _HEAP.unpack(self._read(heap, _HEAP.size))
        names = self._read(address, size)
        following, length = (free, 0) if free == _NO_FREE_BLOCK else _PAIR.unpack(names[free : free + _PAIR.size])
        if head != b"HEAP\0\0\0\0" or following != _NO_FREE_BLOCK or free + length > size:
            raise ValueError
        return names
