"""What an HDF5 file holds that the library does not show: bytes after its end, and names that damage has cut off.

The file has been opened by the library. Newer groups have checksums, but h5py by default writes these, which have none:

    superblock   signature | version | ... sizes of an address and a length ... | base | another address | end
    header       1 | ... | size (u32, at 8) | messages (at 16), each: type (u16) | size (u16) | 4 bytes | body
    B-tree node  TREE | type | level | count (u16) | two addresses | key, child, key, child ...
    leaf         SNOD | version | 0 | count (u16) | entries, and then zeros
"""

from collections.abc import Iterator, Mapping

from ckptfs.formats.accounting import unexplained
from ckptfs.formats.keras import SIGNATURE
from ckptfs.storage import Source
from ckptfs.storage.stream import Window
from ckptfs.text import some

_FIRST_USER_BLOCK = 512
_CONTINUATION, _SYMBOL_TABLE = 0x10, 0x11
_TREE, _LEAF = b"TREE", b"SNOD"
# Of one group's header.
_MOST_MESSAGES = 1 << 16


def unaccounted(name: str, file: Source, groups: Mapping[str, int]) -> list[str]:
    """`groups` are the addresses of those to look into, by key. Free space is not told from other unused space."""
    structure = _Structure(file)
    found = unexplained(name, file, [(0, structure.end)], "its HDF5 file")
    if cut := structure.cut_short(groups):
        found.append(f"{name}: is damaged, and has more members than it lists in {some('/' + key for key in cut)}")
    return found


class _Structure:
    def __init__(self, file: Source) -> None:
        self._file, self._start = Window(file), 0
        while self._start < file.size and self._read(0, len(SIGNATURE)) != SIGNATURE:
            self._start = max(2 * self._start, _FIRST_USER_BLOCK)
        version = self._number(8, 1)
        self._is_old = version < 2
        sizes, first = (13, 24 + 4 * version) if self._is_old else (9, 12)
        self._address, self._length = self._number(sizes, 1), self._number(sizes + 1, 1)
        self._room = {_LEAF: 2 * self._number(16, 2), _TREE: 2 * self._number(18, 2)}
        # A user block that was put in front later has moved everything.
        self.end = self._pointer(first + 2 * self._address) - self._pointer(first) + self._start

    def _read(self, at: int, size: int) -> bytes:
        return self._file.read(self._start + at, size)

    def _number(self, at: int, size: int) -> int:
        return int.from_bytes(self._read(at, size), "little")

    def _pointer(self, at: int) -> int:
        return self._number(at, self._address)

    def cut_short(self, groups: Mapping[str, int]) -> list[str]:
        """The groups in which a node has an entry in use just after the last that it counts."""
        cut: dict[str, None] = {}
        seen: set[int] = set()
        uncounted: dict[int, str] = {}
        for key, header in groups.items() if self._is_old else ():
            waiting = list(self._roots(header))
            for node in waiting:
                kind, count = self._read(node, 4), self._number(node + 6, 2)
                if node in seen or kind not in self._room:
                    continue
                seen.add(node)
                has_room = count < self._room[kind]
                if kind == _TREE:
                    first, step = node + 8 + 2 * self._address + self._length, self._address + self._length
                    waiting += (self._pointer(first + index * step) for index in range(min(count, self._room[kind])))
                    if has_room:
                        uncounted[self._pointer(first + count * step)] = key
                elif has_room and self._pointer(node + 8 + count * (self._length + self._address + 24) + self._length):
                    cut[key] = None
        # Old libraries leave other nodes' children in a B-tree node's spare room.
        lost = (key for node, key in uncounted.items() if node not in seen and self._read(node, 4) in self._room)
        return list(cut | dict.fromkeys(lost))

    def _roots(self, header: int) -> Iterator[int]:
        """The root of a group's B-tree, if it is of the kind that has one."""
        blocks = [(header + 16, self._number(header + 8, 4))] if self._read(header, 1) == b"\1" else []
        left = _MOST_MESSAGES
        for start, size in blocks:
            at = start
            while at + 8 <= start + size and (left := left - 1) > 0:
                kind, body = self._number(at, 2), at + 8
                if kind == _SYMBOL_TABLE:
                    yield self._pointer(body)
                    return
                if kind == _CONTINUATION:
                    blocks.append((self._pointer(body), self._number(body + self._address, self._length)))
                at = body + self._number(at + 2, 2)
