"""Small groups and contiguous datasets, read from their bytes. The library takes several times as long to open one.

This knows only the spelling that h5py writes by default, and leaves anything else, damage included, to the library.
`accounting` draws the header, the B-tree node and the leaf. Besides:

    heap     HEAP | 0 (u32) | size | first free block, or 1 | address of the names
    entry    offset of its name in the heap | address of its header | 2 for a soft link (u32) | 20 bytes
    layout   3 | 1 for contiguous | address | size
"""

import struct
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from operator import lt
from typing import Any

from ckptfs.formats.keras import SIGNATURE
from ckptfs.storage import Source
from ckptfs.storage.stream import Window
from ckptfs.tensors.paths import decode

# Of version 0, with 8-byte addresses and lengths, and nodes of the usual sizes.
_SUPERBLOCK = SIGNATURE + struct.pack("<5x2Bx2H4xQ", 8, 8, 4, 16, 0)
_HEADER, _MESSAGE, _PAIR = struct.Struct("<2H2I4x"), struct.Struct("<2HI"), struct.Struct("<2Q")
# Its start (signature, level and count, siblings, first key), its first child, and the next key and child.
_TREE = struct.Struct("<32sQ16s")
_TREE_START = b"TREE\0\0\1\0" + b"\xff" * 16 + bytes(8)
# Its signature, size, first free block, and the address of its names.
_HEAP = struct.Struct("<8s3Q")
_LEAF_ENTRIES, _LEAF_SIZE = 8, 328
# By the number of entries in use: their addresses; and its start, their names' offsets and kinds, and the rest.
_LEAVES = {
    n: (struct.Struct(f"<8x{n * '8xQ24x'}"), struct.Struct(f"<8s{n * 'Q8xI20x'}{(_LEAF_ENTRIES - n) * 40}s"))
    for n in range(1, _LEAF_ENTRIES + 1)
}
_LAYOUT, _CONTINUATION, _SYMBOL_TABLE = 0x8, 0x10, 0x11
# Padding, attributes and the time of the last change.
_IGNORED = {0x0, 0xC, 0x12}
# Its dataspace, type, fill value and layout.
_OF_A_DATASET = {0x1, 0x3, 0x5, _LAYOUT}
_NO_FREE_BLOCK, _SOFT_LINK = 1, 2
_LARGEST_BLOCK = 4096
# The header of a group with no attributes, up to the addresses of its tree and its heap.
_BARE_GROUP = _HEADER.pack(1, 1, 1, 24) + _MESSAGE.pack(_SYMBOL_TABLE, _PAIR.size, 0)
# The library puts a new group's tree, heap and first 88 bytes of names right after that header.
_TREE_AT, _HEAP_AT, _NAMES_AT, _GROUP_SIZE = 40, 584, 616, 704
# All of that: the addresses in the header, `_TREE` and the rest of its node, `_HEAP`, and the names.
_GROUP = struct.Struct("<24x2Q32sQ16s488x8s3Q88s")
_ADDRESS_SIZE, _MOST_KNOWN = 8, 256
# After so many small datasets in a row, headers lie close together, and are read in larger pages.
_SMALL_DATASET, _SMALL_IN_A_ROW, _LARGE_PAGE = 4096, 256, 64 << 10

# Each name in a group, with its object's address if it is a hard link.
Links = list[tuple[str, int | None]]


@dataclass(slots=True)
class Contiguous:
    """A dataset. Two with one `form` differ only in their attributes, and in where their bytes start."""

    form: Hashable
    start: int


class PlainObjects:
    def __init__(self, file: Source) -> None:
        self._file, self._window, self._end = file, Window(file), 0
        # By a dataset's header without the address of its bytes: its form and size. Those of a model repeat a few.
        self._known: dict[tuple[bytes, bytes], tuple[Hashable, int]] = {}
        # Where in a header that address has been found.
        self._holes: list[int] = []
        self._small_in_a_row = 0
        superblock = self._window.read(0, 48)
        if superblock.startswith(_SUPERBLOCK):
            self._end = min(int.from_bytes(superblock[40:], "little"), file.size)

    def at(self, address: int) -> Links | Contiguous | None:
        """The group or dataset with its header there; None if it is not plain."""
        try:
            block = self._window.read(address, _GROUP_SIZE) if address < self._end else b""
            if block.startswith(_BARE_GROUP):
                return self._group(address, block)
            size = _HEADER.size + _HEADER.unpack_from(block)[-1]
            header = block[:size] if size <= len(block) and address + size <= self._end else b""
            for hole in self._holes:
                if known := self._known.get((header[:hole], header[hole + _ADDRESS_SIZE :])):
                    return self._dataset(int.from_bytes(header[hole : hole + _ADDRESS_SIZE], "little"), *known)
            messages, hole = self._messages(address)
            if len(messages) == 1 and _SYMBOL_TABLE in messages:
                return self._scattered_group(*_PAIR.unpack(messages[_SYMBOL_TABLE]))
            if messages.keys() == _OF_A_DATASET and (layout := messages[_LAYOUT]).startswith(b"\3\1"):
                start, size = _PAIR.unpack_from(layout, 2)
                messages[_LAYOUT] = layout[10:]
                form = repr(messages)  # a string keeps its hash
                if hole and header and len(self._known) < _MOST_KNOWN:
                    self._holes += [] if hole in self._holes else [hole]
                    self._known[header[:hole], header[hole + _ADDRESS_SIZE :]] = form, size
                return self._dataset(start, form, size)
        except (ValueError, struct.error):
            pass
        return None

    def _dataset(self, start: int, form: Hashable, size: int) -> Contiguous | None:
        if size >= _SMALL_DATASET:
            if self._small_in_a_row >= _SMALL_IN_A_ROW:
                self._window = Window(self._file)
            self._small_in_a_row = 0
        else:
            self._small_in_a_row += 1
            if self._small_in_a_row == _SMALL_IN_A_ROW:
                self._window = Window(self._file, _LARGE_PAGE)
        return Contiguous(form, start) if 0 < start <= self._end - size else None

    def _read(self, address: int, size: int) -> bytes:
        if size > _LARGEST_BLOCK or address + size > self._end:
            raise ValueError
        return self._window.read(address, size)

    def _messages(self, address: int) -> tuple[dict[int, bytes], int]:
        """Those that matter here, by type; and where its layout has an address, or 0 unless it is in one piece."""
        version, left, _, size = _HEADER.unpack(self._read(address, _HEADER.size))
        found: dict[int, bytes] = {}
        hole = 0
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
                    hole = _HEADER.size + body + 2 if kind == _LAYOUT else hole
        return {} if left else found, hole if len(blocks) == 1 else 0

    def _group(self, address: int, block: bytes) -> Links:
        """Of a group with no attributes. `block` starts with its header, and nearly always has all but its leaf."""
        if address + _GROUP_SIZE <= self._end:
            tree_at, heap_at, start, leaf, end, head, size, free, names_at, names = _GROUP.unpack_from(block)
            if tree_at - _TREE_AT == heap_at - _HEAP_AT == names_at - _NAMES_AT == address and size == len(names):
                return _links(start + end, head, free, names, self._read(leaf, _LEAF_SIZE))
        return self._scattered_group(*_PAIR.unpack_from(block, len(_BARE_GROUP)))

    def _scattered_group(self, tree_address: int, heap_address: int) -> Links:
        head, size, free, names_address = _HEAP.unpack(self._read(heap_address, _HEAP.size))
        start, leaf, end = _TREE.unpack(self._read(tree_address, _TREE.size))
        if start != _TREE_START:  # as with any large group, whose other parts are then not worth fetching
            raise ValueError
        return _links(start + end, head, free, self._read(names_address, size), self._read(leaf, _LEAF_SIZE))


def _links(tree: bytes, heap_start: bytes, free: int, text: bytes, leaf: bytes) -> Links:
    if leaf[6] not in _LEAVES:
        raise ValueError
    addresses, others = _LEAVES[leaf[6]]
    names = _names(tree, heap_start, free, text, others.unpack(leaf))
    if len(names) == 1:  # as most are, and much quicker
        return [(names[0], addresses.unpack_from(leaf)[0])]
    return list(zip(names, addresses.unpack_from(leaf), strict=True))


@lru_cache(_MOST_KNOWN)  # the groups of a model repeat a few
def _names(tree: bytes, heap_start: bytes, free: int, text: bytes, leaf: tuple[Any, ...]) -> list[str]:
    """Of a group that has one leaf, with nothing in use beyond what its nodes count. It is given no addresses."""
    leaf_start, offsets, kinds, unused = leaf[0], leaf[1:-1:2], leaf[2:-1:2], leaf[-1]
    following, length = (free, 0) if free == _NO_FREE_BLOCK else _PAIR.unpack(text[free : free + _PAIR.size])
    if heap_start != b"HEAP\0\0\0\0" or following != _NO_FREE_BLOCK or free + length > len(text) or text[:1] != b"\0":
        raise ValueError
    if tree != _TREE_START + _PAIR.pack(offsets[-1], 0) or leaf_start != b"SNOD\1\0%c\0" % len(offsets):
        raise ValueError
    names = [text[offset : text.index(0, offset)] for offset in offsets]
    # The library finds a name by its order.
    if unused.count(0) != len(unused) or max(kinds) >= _SOFT_LINK or not all(map(lt, [b"", *names], names)):
        raise ValueError
    return list(map(decode, names))
