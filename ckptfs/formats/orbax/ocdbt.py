"""OCDBT, tensorstore's B-tree of keys whose values are inline or are ranges of data files.

    frame     magic, u64 whole length, version 0, compression, body, CRC-32C of all that
    manifest  configuration, file table, the latest versions (the last is live), older versions
    node      u8 height, file table, keys, and then values (height 0) or children

Numbers are varints, and the entries of a table are stored column by column.
"""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from ckptfs.errors import Corrupt, Damaged, FormatError
from ckptfs.formats.compressed import decompressed
from ckptfs.formats.orbax.folder import AGAIN, Folder
from ckptfs.storage import Source
from ckptfs.storage.crc32c import crc32c
from ckptfs.tensors import limits
from ckptfs.tensors.paths import decode, encode
from ckptfs.tensors.ranges import Memory, Range, Unreadable

_MANIFEST_MAGIC, _NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
_NO_ROOT = (1 << 64) - 1
LARGEST_INLINE = 1024


class Stored(Range):
    """A value that is a range of the data file `name`."""

    __slots__ = ("name",)

    def __init__(self, name: str, source: Source, start: int, size: int) -> None:
        super().__init__(source, start, size)
        self.name = name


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
        data, self.path, self.position = frame.read(), path, 0
        if len(data) < 18 or data[:12] != magic + struct.pack("<Q", len(data)):
            raise Corrupt(path, "is cut short, has grown, or is not part of an OCDBT store", AGAIN)
        if struct.pack("<I", crc32c(data[:-4])) != data[-4:]:
            raise Corrupt(path, "fails its checksum", AGAIN)
        if data[12] or data[13] > 1:
            raise FormatError(path, "is of a version of OCDBT that ckptfs does not read")
        body = decompressed(Memory(data[14:-4]), limits.BLOCK_BYTES) if data[13] else data[14:-4]
        if body is None:
            raise self.malformed()
        limits.check(f"{path}: the size of a node", len(body), limits.BLOCK_BYTES)
        self.data = body

    def malformed(self) -> Corrupt:
        return Corrupt(self.path, "has a malformed OCDBT node", AGAIN)

    def take(self, size: int) -> bytes:
        if self.position + size > len(self.data):
            raise self.malformed()
        self.position += size
        return self.data[self.position - size : self.position]

    def number(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if self.position >= len(self.data):
                break
            byte = self.data[self.position]
            self.position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise self.malformed()

    def numbers(self, count: int) -> list[int]:
        limits.check(f"{self.path}: the number of entries", count, limits.GRAPH_NODES)
        if len(run := self.data[self.position : self.position + count]) == count and max(run, default=0) < 0x80:
            self.position += count
            return list(run)
        return [self.number() for _ in range(count)]

    def names(self, has_third_column: bool) -> list[tuple[bytes, int]]:
        """Names that each share a prefix with the one before, with their numbers in a third column."""
        count = self.number()
        shared, lengths = [0, *self.numbers(max(count - 1, 0))][:count], self.numbers(count)
        third = self.numbers(count) if has_third_column else [0] * count
        limits.check(f"{self.path}: the size of the keys", sum(shared) + sum(lengths), limits.INDEX_BYTES)
        names, name = [], b""
        for kept, length in zip(shared, lengths, strict=True):
            if kept > len(name):
                raise self.malformed()
            names.append(name := name[:kept] + self.take(length))
        return list(zip(names, third, strict=True))

    def files(self, table: list[tuple[bytes, int]], count: int) -> list[tuple[bytes, int]]:
        numbers = self.numbers(count)
        if any(number >= len(table) for number in numbers):
            raise self.malformed()
        return [table[number] for number in numbers]


class Store:
    """The live version of the store in a folder."""

    def __init__(self, folder: Folder, manifest: str) -> None:
        self._folder = folder
        self.values: dict[str, Source] = {}
        self.nodes: list[Stored] = []
        self._seen: set[tuple[str, int]] = set()
        # By file that is missing or cut short.
        self.damage: dict[str, str] = {}
        body = _Body(folder[manifest], _MANIFEST_MAGIC, folder.path(manifest))
        body.take(16)
        if body.numbers(3)[0]:
            raise FormatError(body.path, "has numbered manifests, which Orbax does not write and ckptfs does not read")
        body.take(1)
        body.take(4 if body.number() else 0)
        configuration, table, count = body.data[: body.position], body.names(True), body.number()
        if not count:
            raise body.malformed()
        generation, height = body.numbers(count)[-1], body.take(count)[-1]
        file = body.files(table, count)[-1]
        offset, length, *_ = (body.numbers(count)[-1] for _ in range(5))
        self.version = Version(configuration, generation, int.from_bytes(body.take(8 * count)[-8:], "little"))
        if offset != _NO_ROOT:
            self._read_node(self._range(file[0], offset, length), file[0][: file[1]], b"", height)

    def _range(self, path: bytes, offset: int, size: int) -> Stored:
        file = self._folder.get(name := decode(path))
        if file is None or offset + size > file.size:
            error = Damaged(self._folder.path(name), "is cut short" if file else "is missing", AGAIN)
            self.damage[name] = str(error)
            file = Unreadable(offset + size, error)
        return Stored(name, file, offset, size)

    def _read_node(self, node: Stored, base: bytes, prefix: bytes, height: int) -> None:
        """Its files' paths are relative to `base`, and its keys to `prefix`."""
        node.verify()
        body = _Body(node, _NODE_MAGIC, self._folder.path(node.name))
        if body.take(1)[0] != height or (node.name, node.start) in self._seen:
            raise body.malformed()
        self._seen.add((node.name, node.start))
        self.nodes.append(node)
        table, keys = body.names(True), body.names(height > 0)
        if height:
            columns = body.files(table, len(keys)), body.numbers(len(keys)), body.numbers(len(keys))
            for (key, common), (path, own_base), offset, size in zip(keys, *columns, strict=True):
                child = self._range(base + path, offset, size)
                self._read_node(child, base + path[:own_base], prefix + key[:common], height - 1)
            return
        limits.check(f"{body.path}: the number of keys", len(self.values) + len(keys), limits.GRAPH_NODES)
        sizes, are_in_files = body.numbers(len(keys)), body.numbers(len(keys))
        count = sum(map(bool, are_in_files))
        places = zip(body.files(table, count), body.numbers(count), strict=True)
        inline = lru_cache(maxsize=256)(Memory)  # many arrays have the same description
        for (key, _), size, is_in_file in zip(keys, sizes, are_in_files, strict=True):
            if is_in_file:
                (path, _), offset = next(places)
                self.values[decode(prefix + key)] = self._range(base + path, offset, size)
            else:
                self.values[decode(prefix + key)] = inline(bytes(body.take(size)))

    def used_bytes(self) -> dict[str, int]:
        return used_bytes([*self.nodes, *self.values.values()])


def used_bytes(values: Iterable[Source]) -> dict[str, int]:
    """For each file that some of `values` are in, how much of it they take."""
    used: dict[str, int] = {}
    for name, _, size in {(value.name, value.start, value.size) for value in values if isinstance(value, Stored)}:
        used[name] = used.get(name, 0) + size
    return used


def _varints(numbers: Iterable[int]) -> bytes:
    data = bytearray()
    for number in numbers:
        while number >= 0x80:
            data.append(number & 0x7F | 0x80)
            number >>= 7
        data.append(number)
    return bytes(data)


def _common_length(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second))
    difference = int.from_bytes(first[:length], "big") ^ int.from_bytes(second[:length], "big")
    return length - (difference.bit_length() + 7) // 8


def _names(names: list[bytes], third_column: bytes = b"") -> bytes:
    shared = list(map(_common_length, [b"", *names], names))
    rests = [name[count:] for name, count in zip(names, shared, strict=True)]
    return _varints([len(names), *shared[1:], *map(len, rests)]) + third_column + b"".join(rests)


def _frame(magic: bytes, body: bytes) -> Memory:
    data = magic + struct.pack("<Q", len(body) + 18) + b"\0\0" + body
    return Memory(data + struct.pack("<I", crc32c(data)))


def index_of(values: Mapping[str, Source], version: Version, node_name: str) -> tuple[Source, Source]:
    """A manifest with this one version, and its one node for the file `node_name`. What is not Stored goes inline."""
    keys = sorted(values, key=encode)
    ordered = [values[key] for key in keys]
    stored = [value for value in ordered if isinstance(value, Stored)]
    files = {name: number for number, name in enumerate(sorted({value.name for value in stored}))}
    node = _frame(
        _NODE_MAGIC,
        b"\0"
        + _names(list(map(encode, files)), bytes(len(files)))
        + _names(list(map(encode, keys)))
        + _varints(value.size for value in ordered)
        + bytes(isinstance(value, Stored) for value in ordered)
        + _varints([*(files[value.name] for value in stored), *(value.start for value in stored)])
        + b"".join(value.read() for value in ordered if not isinstance(value, Stored)),
    )
    root = (
        [0, node.size, len(keys), node.size, sum(value.size for value in stored)] if keys else [_NO_ROOT] * 2 + [0] * 3
    )
    table = _names([encode(node_name) if keys else b""], b"\0")
    versions = _varints([1, version.generation, 0, 0, *root]) + struct.pack("<Q", version.time_ns)
    return _frame(_MANIFEST_MAGIC, version.configuration + table + versions + b"\0"), node
