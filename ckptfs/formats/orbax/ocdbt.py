"""OCDBT, tensorstore's B-tree of keys whose values are inline or are ranges of data files.

    frame     magic, u64 whole length, version 0, compression, body, CRC-32C of all that
    manifest  configuration, file table, the latest versions (the last is live), older versions
    node      u8 height, file table, keys, and then values (height 0) or children

Numbers are varints, and the entries of a table are stored column by column.
"""

import struct
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress
from operator import add, gt, not_, xor
from typing import NamedTuple, cast

from ckptfs.errors import Corrupt, Damaged, FormatError
from ckptfs.formats.compressed import decompressed
from ckptfs.formats.orbax.folder import AGAIN, Folder, kept_small
from ckptfs.storage import Source
from ckptfs.storage.crc32c import crc32c
from ckptfs.tensors import limits
from ckptfs.tensors.paths import decode, encode
from ckptfs.tensors.ranges import Concatenation, Memory, Range, Unreadable

_MANIFEST_MAGIC, _NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
_NO_ROOT = (1 << 64) - 1
LARGEST_INLINE = 1024


class Stored(Range):
    """A value that is a range of the data file `name`."""

    __slots__ = ("name",)

    def __init__(self, name: str, source: Source, start: int, size: int) -> None:
        super().__init__(source, start, size)
        self.name = name


# What is stored under a key. An inline value is its bytes.
Value = bytes | Source


def source_of(value: Value) -> Source:
    return Memory(value) if isinstance(value, bytes) else value


def part_of(value: Source, start: int, size: int) -> Source:
    if isinstance(value, Stored):
        return Stored(value.name, value.source, value.start + start, size)
    return Memory(value.read(start, size)) if isinstance(value, Memory) else Range(value, start, size)


@dataclass(frozen=True)
class Version:
    # The manifest's first fields, which never change.
    configuration: bytes
    generation: int
    time_ns: int

    @classmethod
    def first(cls, identity: bytes, time_ns: int) -> "Version":
        """With the settings that Orbax uses."""
        return cls(identity[:16] + _varints([0, LARGEST_INLINE, 10**8]) + b"\4\1" + bytes(4), 1, time_ns)


class _Body:
    def __init__(self, frame: Source, magic: bytes, path: str) -> None:
        limits.check(f"{path}: the size of a node", frame.size, limits.BLOCK_BYTES)
        self.path, self.position = path, 0
        header = frame.read(0, 14)
        if frame.size < 18 or header[:12] != magic + struct.pack("<Q", frame.size):
            raise Corrupt(path, "is cut short, has grown, or is not part of an OCDBT store", AGAIN)
        data = frame.read(14, frame.size - 18)
        if struct.pack("<I", crc32c(data, crc32c(header))) != frame.read(frame.size - 4):
            raise Corrupt(path, "fails its checksum", AGAIN)
        if header[12] or header[13] > 1:
            raise FormatError(path, "is of a version of OCDBT that ckptfs does not read")
        body = decompressed(Memory(data), limits.BLOCK_BYTES) if header[13] else data
        if body is None:
            raise self.malformed()
        limits.check(f"{path}: the size of a node", len(body), limits.BLOCK_BYTES)
        self.data = body

    def malformed(self) -> Corrupt:
        return Corrupt(self.path, "has a malformed OCDBT node", AGAIN)

    def skip(self, size: int) -> int:
        """Returns where the bytes that it passes start."""
        if self.position + size > len(self.data):
            raise self.malformed()
        self.position += size
        return self.position - size

    def take(self, size: int) -> bytes:
        return self.data[self.skip(size) : self.position]

    def number(self) -> int:
        return self.numbers(1)[0]

    def numbers(self, count: int) -> list[int]:
        limits.check(f"{self.path}: the number of entries", count, limits.GRAPH_NODES)
        if len(run := self.data[self.position : self.position + count]) == count and run.isascii():
            self.position += count
            return list(run)
        numbers, value, shift = [], 0, 0
        for end, byte in enumerate(memoryview(self.data)[self.position :], self.position + 1):
            if byte >= 0x80:
                value, shift = value | (byte - 0x80) << shift, shift + 7
                if shift >= 70:
                    break
                continue
            numbers.append(value | byte << shift)
            if len(numbers) == count:
                self.position = end
                return numbers
            value = shift = 0
        raise self.malformed()

    def names(self, has_third_column: bool) -> tuple[Iterator[bytes], list[int]]:
        """Names that each share a prefix with the one before, and their numbers in a third column."""
        count = self.number()
        shared, lengths = [0, *self.numbers(max(count - 1, 0))][:count], self.numbers(count)
        third = self.numbers(count) if has_third_column else [0] * count
        limits.check(f"{self.path}: the size of the keys", sum(shared) + sum(lengths), limits.INDEX_BYTES)
        if any(map(gt, shared[1:], map(add, shared, lengths))):
            raise self.malformed()
        return _expanded(shared, lengths, self.take(sum(lengths))), third

    def table(self) -> list[tuple[bytes, int]]:
        """The paths of files, each with the length of its directory."""
        return list(zip(*self.names(True), strict=True))

    def files(self, table: list[tuple[bytes, int]], count: int) -> list[tuple[bytes, int]]:
        numbers = self.numbers(count)
        if any(number >= len(table) for number in numbers):
            raise self.malformed()
        return [table[number] for number in numbers]


def _expanded(shared: list[int], lengths: list[int], rests: bytes) -> Iterator[bytes]:
    name, start = b"", 0
    for kept, length in zip(shared, lengths, strict=True):
        yield (name := name[:kept] + rests[start : (start := start + length)])


class Node(NamedTuple):
    """What a manifest or a parent says of a node."""

    # The file, and how much of that path is the directory that the node's own paths start from.
    path: bytes
    base_length: int
    offset: int
    size: int
    # Of all that is in or under it.
    key_count: int
    node_bytes: int
    value_bytes: int


class OnlyNode(NamedTuple):
    """A node that has all the keys of its store, and whose paths start from the store's directory."""

    node: Node
    first: bytes
    last: bytes


@dataclass(frozen=True)
class Store:
    """One version of a store, without its keys."""

    version: Version
    # Its nodes, and those of its values that are not inline.
    ranges: Sequence[Stored]
    only_node: OnlyNode | None
    # Of each file that is missing or cut short.
    damage: Sequence[str] = ()

    def used_bytes(self) -> dict[str, int]:
        return used_bytes(self.ranges)


def read_store(folder: Folder, manifest: str) -> tuple[Store, dict[str, Value]]:
    """The live version, and its values by key."""
    reader = _Reader(folder, manifest)
    values, only_node = reader.values, None
    if values and not (reader.height or reader.root.base_length):
        only_node = OnlyNode(reader.root, encode(next(iter(values))), encode(next(reversed(values))))
    return Store(reader.version, reader.ranges, only_node, list(reader.damage.values())), values


class _Reader:
    def __init__(self, folder: Folder, manifest: str) -> None:
        self._folder = folder
        self.values: dict[str, Value] = {}
        self.ranges: list[Stored] = []
        self._seen: set[tuple[str, int]] = set()
        self.damage: dict[str, str] = {}
        body = _Body(folder[manifest], _MANIFEST_MAGIC, folder.path(manifest))
        body.take(16)
        if body.numbers(3)[0]:
            raise FormatError(body.path, "has numbered manifests, which Orbax does not write and ckptfs does not read")
        body.take(1)
        body.take(4 if body.number() else 0)
        configuration, table, count = body.data[: body.position], body.table(), body.number()
        if not count:
            raise body.malformed()
        generation, self.height = body.numbers(count)[-1], body.take(count)[-1]
        self.root = root = Node(*body.files(table, count)[-1], *(body.numbers(count)[-1] for _ in range(5)))
        self.version = Version(configuration, generation, int.from_bytes(body.take(8 * count)[-8:], "little"))
        if root.offset != _NO_ROOT:
            self._read_node(
                self._range(root.path, root.offset, root.size), root.path[: root.base_length], b"", self.height
            )

    def _range(self, path: bytes, offset: int, size: int) -> Stored:
        file = self._folder.get(name := decode(path))
        if file is None or offset + size > file.size:
            error = Damaged(self._folder.path(name), "is cut short" if file else "is missing", AGAIN)
            self.damage[name] = str(error)
            file = Unreadable(offset + size, error)
        self.ranges.append(Stored(sys.intern(name), file, offset, size))
        return self.ranges[-1]

    def _read_node(self, node: Stored, base: bytes, prefix: bytes, height: int) -> None:
        """Its files' paths are relative to `base`, and its keys to `prefix`."""
        node.verify()
        body = _Body(node, _NODE_MAGIC, self._folder.path(node.name))
        if body.take(1)[0] != height or (node.name, node.start) in self._seen:
            raise body.malformed()
        self._seen.add((node.name, node.start))
        table, (keys, commons) = body.table(), body.names(height > 0)
        count = len(commons)
        if height:
            columns = commons, body.files(table, count), body.numbers(count), body.numbers(count)
            for key, common, (path, own_base), offset, size in zip(keys, *columns, strict=True):
                child = self._range(base + path, offset, size)
                self._read_node(child, base + path[:own_base], prefix + key[:common], height - 1)
            return
        limits.check(f"{body.path}: the number of keys", len(self.values) + count, limits.GRAPH_NODES)
        sizes, are_in_files = body.numbers(count), body.numbers(count)
        count -= are_in_files.count(0)
        places = zip(body.files(table, count), body.numbers(count), strict=True)
        data, start = body.data, body.skip(sum(compress(sizes, map(not_, are_in_files))))
        values, same = self.values, lru_cache(maxsize=256)(bytes)  # many arrays have the same description
        for key, size, is_in_file in zip(keys, sizes, are_in_files, strict=True):
            if is_in_file:
                (path, _), offset = next(places)
                values[decode(prefix + key)] = self._range(base + path, offset, size)
            else:
                values[decode(prefix + key)] = same(data[start : (start := start + size)])


def used_bytes(values: Iterable[Value | None]) -> dict[str, int]:
    """For each file that some of `values` are in, how much of it they take."""
    used: dict[str, int] = {}
    for name, _, size in {(value.name, value.start, value.size) for value in values if isinstance(value, Stored)}:
        used[name] = used.get(name, 0) + size
    return used


def _varints(numbers: Sequence[int]) -> bytes:
    if max(numbers, default=0) < 0x80:
        return bytes(numbers)
    data = bytearray()
    for number in numbers:
        while number >= 0x80:
            data.append(number & 0x7F | 0x80)
            number >>= 7
        data.append(number)
    return bytes(data)


def _shared_lengths(names: list[bytes]) -> list[int]:
    """How much each name but the first has in common with the one before. They are in order, and differ."""
    width = max(lengths := list(map(len, names)))
    numbers = [int.from_bytes(name.ljust(width, b"\0"), "big") for name in names]
    differences = map(int.bit_length, map(xor, numbers, numbers[1:]))
    pairs = zip(differences, lengths, strict=False)
    return [common if (common := width - (bits + 7) // 8) < length else length for bits, length in pairs]


class _Names:
    """The columns of a table of names."""

    def __init__(self) -> None:
        self.count, self.whole_size, self.first, self.last = 0, 0, b"", b""
        self._shared, self._lengths, self._rests = bytearray(), bytearray(), bytearray()

    def extend(self, names: list[bytes]) -> "_Names":
        shared = _shared_lengths([self.last, *names])
        rests = [name[count:] for name, count in zip(names, shared, strict=True)]
        self._shared += _varints(shared if self.count else shared[1:])
        self._lengths += _varints(list(map(len, rests)))
        self._rests += b"".join(rests)
        if names:
            self.first, self.last = self.first if self.count else names[0], names[-1]
        self.count += len(names)
        self.whole_size += sum(map(len, names))
        return self

    def packed(self, third_column: bytes = b"") -> bytes:
        return b"".join([_varints([self.count]), self._shared, self._lengths, third_column, self._rests])


def _frame(magic: bytes, *body: Source) -> Source:
    parts = [Memory(magic + struct.pack("<Q", sum(part.size for part in body) + 18) + b"\0\0"), *body]
    checksum = 0
    for chunk in Concatenation(parts).chunks():
        checksum = crc32c(bytes(chunk), checksum)
    return Concatenation([*parts, Memory(struct.pack("<I", checksum))])


class Index(NamedTuple):
    """The files of a new version of a store."""

    manifest: Source
    node: Source
    only_node: OnlyNode | None = None


def index_of(batches: Iterable[Mapping[bytes, Value]], version: Version, node_name: str) -> Index:
    """A manifest with this one version, and its one node for the file `node_name`.

    Each batch of values has keys that sort after those of the one before. A value is bytes, or else Stored.
    """
    names, sizes, are_in_files = _Names(), bytearray(), bytearray()
    stored: list[Stored] = []
    inline: list[Source] = []
    for batch in batches:
        names.extend(keys := sorted(batch))
        values = list(map(batch.__getitem__, keys))
        sizes += _varints([len(value) if type(value) is bytes else cast(Stored, value).size for value in values])
        are_in_files += (flags := bytes([type(value) is not bytes for value in values]))
        stored += cast(Iterator[Stored], compress(values, flags))
        inline.append(kept_small([b"".join([value for value in values if type(value) is bytes])]))
    paths = sorted({value.name for value in stored}, key=encode)
    files = {name: number for number, name in enumerate(paths)}
    columns = [
        b"\0" + _Names().extend(list(map(encode, paths))).packed(bytes(len(paths))),
        names.packed(),
        bytes(sizes + are_in_files),
        _varints([*(files[value.name] for value in stored), *(value.start for value in stored)]),
    ]
    node, count = _frame(_NODE_MAGIC, *map(Memory, columns), *inline), names.count
    # What could not be read again is not written.
    limits.check("the size of the new OCDBT node", node.size, limits.BLOCK_BYTES)
    limits.check("the number of keys in the new OCDBT node", count, limits.GRAPH_NODES)
    limits.check("the size of the keys in the new OCDBT node", names.whole_size, limits.INDEX_BYTES)
    if not count:
        return Index(_manifest(version, Node(b"", 0, _NO_ROOT, _NO_ROOT, 0, 0, 0), 0), node)
    root = Node(encode(node_name), 0, 0, node.size, count, node.size, sum(value.size for value in stored))
    return Index(_manifest(version, root, 0), node, OnlyNode(root, names.first, names.last))


def side_by_side(stores: Iterable[Store], version: Version, node_name: str) -> Index | None:
    """A version with the keys of two stores, by a parent for their nodes. None unless one's keys follow the other's."""
    nodes = sorted((store.only_node for store in stores if store.only_node), key=lambda found: found.first)
    if len(nodes) != 2:
        return None
    # By whole directories, so that a key of one cannot pass for a chunk that an array of the other leaves out.
    if nodes[1].first <= nodes[0].last or nodes[1].first.partition(b"/")[0] == nodes[0].last.partition(b"/")[0]:
        return None
    children = [found.node for found in nodes]
    paths = sorted({child.path for child in children})
    body = b"\1" + _Names().extend(paths).packed(bytes(len(paths)))
    body += _Names().extend([found.first for found in nodes]).packed(bytes(2))
    body += bytes(paths.index(child.path) for child in children)
    columns = list(zip(*children, strict=True))[2:]
    node = _frame(_NODE_MAGIC, Memory(body + b"".join(map(_varints, columns))))
    key_count, node_bytes, value_bytes = map(sum, columns[2:])
    root = Node(encode(node_name), 0, 0, node.size, key_count, node_bytes + node.size, value_bytes)
    return Index(_manifest(version, root, 1), node)


def _manifest(version: Version, root: Node, height: int) -> Source:
    table = _Names().extend([root.path]).packed(b"\0")
    versions = _varints([1, version.generation, height, 0, *root[2:]]) + struct.pack("<Q", version.time_ns)
    return _frame(_MANIFEST_MAGIC, Memory(version.configuration + table + versions + b"\0"))
