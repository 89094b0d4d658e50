"""Small groups and contiguous datasets, read from their bytes. The library takes several times as long to open one.

This knows only the spelling that h5py writes by default, and leaves anything else, damage included, to the library.
`accounting` draws the header, the B-tree node and the leaf. Besides:

    heap     HEAP | 0 (u32) | size | first free block, or 1 | address of the names
    entry    offset of its name in the heap | address of its header | 2 for a soft link (u32) | 20 bytes
    layout   3 | 1 for contiguous | address | size
"""

import struct
from collections.abc import Hashable
from typing import Any, NamedTuple

from ckptfs.formats.keras import SIGNATURE
from ckptfs.storage import Source
from ckptfs.storage.stream import Window

# Of version 0, with 8-byte addresses and lengths, and nodes of the usual sizes.
_SUPERBLOCK = SIGNATURE + struct.pack("<5x2Bx2H4xQ", 8, 8, 4, 16, 0)
_HEADER, _MESSAGE, _PAIR = struct.Struct("<2H2I4x"), struct.Struct("<2HI"), struct.Struct("<2Q")
# Up to the child after the first: its signature, level and count, siblings, and then key, child, key, child.
_TREE, _HEAP = struct.Struct("<8s6Q"), struct.Struct("<8s3Q")
_LEAF, _ENTRY, _LEAF_ENTRIES = struct.Struct("<6sH"), struct.Struct("<2QI20x"), 8
_LEAF_SIZE = _LEAF.size + _LEAF_ENTRIES * _ENTRY.size
_ZEROS = bytes(_LEAF_SIZE)
_LAYOUT, _CONTINUATION, _SYMBOL_TABLE = 0x8, 0x10, 0x11
# Padding, attributes and the time of the last change.
_IGNORED = {0x0, 0xC, 0x12}
# Its dataspace, type, fill value and layout.
_OF_A_DATASET = {0x1, 0x3, 0x5, _LAYOUT}
_NO_ADDRESS, _NO_FREE_BLOCK, _SOFT_LINK = (1 << 64) - 1, 1, 2
_LARGEST_BLOCK = 4096
# The header of a group with no attributes, up to the addresses of its tree and its heap.
_BARE_GROUP = _HEADER.pack(1, 1, 1, 24) + _MESSAGE.pack(_SYMBOL_TABLE, _PAIR.size, 0)
# The library puts a new group's tree, heap and first 88 bytes of names right after that header.
_TREE_AT, _HEAP_AT, _NAMES_AT, _GROUP_SIZE = 40, 584, 616, 704
_ADDRESS_SIZE, _MOST_KNOWN = 8, 256
# After so many small datasets in a row, headers lie close together, and are read in larger pages.
_SMALL_DATASET, _SMALL_IN_A_ROW, _LARGE_PAGE = 4096, 256, 64 << 10

# Each name in a group, with its object's address if it is a hard link.
Links = list[tuple[bytes, int | None]]


class Contiguous(NamedTuple):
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
                form = tuple(messages.items())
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
        parts = _PAIR.unpack_from(block, len(_BARE_GROUP))
        if parts == (address + _TREE_AT, address + _HEAP_AT) and address + _GROUP_SIZE <= self._end:
            heap = _HEAP.unpack_from(block, _HEAP_AT)
            if heap[1] == _GROUP_SIZE - _NAMES_AT and heap[3] == address + _NAMES_AT:
                return self._links(_TREE.unpack_from(block, _TREE_AT), heap, block[_NAMES_AT:])
        return self._scattered_group(*parts)

    def _scattered_group(self, tree_address: int, heap_address: int) -> Links:
        heap = _HEAP.unpack(self._read(heap_address, _HEAP.size))
        return self._links(_TREE.unpack(self._read(tree_address, _TREE.size)), heap, self._read(heap[3], heap[1]))

    def _links(self, tree: tuple[Any, ...], heap: tuple[Any, ...], names: bytes) -> Links:
        """Of a group that has one leaf, with nothing in use beyond what its nodes count."""
        head, size, free, _ = heap
        following, length = (free, 0) if free == _NO_FREE_BLOCK else _PAIR.unpack(names[free : free + _PAIR.size])
        if head != b"HEAP\0\0\0\0" or following != _NO_FREE_BLOCK or free + length > size:
            raise ValueError
        head, before, after, low, leaf, high, spare = tree
        if (head, before, after, low, spare) != (b"TREE\0\0\1\0", _NO_ADDRESS, _NO_ADDRESS, 0, 0):
            raise ValueError
        node = self._read(leaf, _LEAF_SIZE)
        head, count = _LEAF.unpack_from(node)
        end = _LEAF.size + count * _ENTRY.size
        if (
            head != b"SNOD\1\0"
            or not 0 < count <= _LEAF_ENTRIES
            or not _ZEROS.startswith(node[end:])
            or names[:1] != b"\0"
        ):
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
