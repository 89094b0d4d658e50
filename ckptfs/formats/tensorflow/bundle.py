"""Reading a tensor bundle: `PREFIX.index` and `PREFIX.data-NNNNN-of-NNNNN`, as tensors under literal keys."""

import hashlib
import math
from collections.abc import Container, Iterable
from functools import cached_property
from operator import attrgetter

from ckptfs import storage
from ckptfs.errors import Corrupt, Damaged, FormatError, NotFound
from ckptfs.formats.discovery.unrecognised import refuse_placeholder
from ckptfs.formats.tensorflow import checksum
from ckptfs.formats.tensorflow.dtypes import dtype_numbered
from ckptfs.formats.tensorflow.filenames import INDEX_SUFFIX, shard_name
from ckptfs.formats.tensorflow.index import Entry, read_index
from ckptfs.formats.tensorflow.slices import assemble, slice_key, unreadable
from ckptfs.formats.tensorflow.table import read_varint, varint
from ckptfs.messages import Message
from ckptfs.storage import File, Sink, Source
from ckptfs.tensors import limits
from ckptfs.tensors.dtypes import STRING, VARIANT, DType
from ckptfs.tensors.paths import decode, encode
from ckptfs.tensors.ranges import Checked, Range, Sized
from ckptfs.tensors.tensor import Shape, Tensor
from ckptfs.text import counted

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"

# No download or clone leaves a placeholder larger than this.
_LARGEST_PLACEHOLDER = 1 << 20


class Bundle:
    def __init__(self, prefix: str, verify: bool = True) -> None:
        self.prefix, self._verify = prefix, verify
        # The shapes and item sizes that have been found within the limits.
        self._possible: set[tuple[Shape, int]] = set()
        self.index_file = storage.open_file(prefix + INDEX_SUFFIX)
        try:
            self._read()
        except FormatError as error:
            refuse_placeholder(self.index_file)
            raise type(error)(self.index_file.path, error, "Copy or download it again") from None

    def _read(self) -> None:
        limits.check("its size", self.index_file.size, limits.INDEX_BYTES)
        data = self.index_file.read()
        self.fingerprint = hashlib.sha256(data).hexdigest()
        self.header, self.entries = read_index(data)
        self.shards = [self._open_shard(shard) for shard in range(self.header.shard_count)]
        # Why each shard that cannot serve all its entries cannot.
        self.damage = self._find_damage()
        pieces = {piece for key, entry in self.entries.items() if entry.slices for piece in self.slice_keys(key)}
        self.has_graph = GRAPH_KEY in self.entries
        # All but the graph, which most commands have no need to see as a tensor.
        self.tensors = self._tensors({GRAPH_KEY, *pieces})

    @cached_property
    def graph(self) -> Tensor:
        return self._tensor(GRAPH_KEY, self.entries[GRAPH_KEY])

    def read_graph(self) -> bytes:
        """The graph's one string. Going through `graph` would import NumPy, and double the time to list."""
        entry = self.entries[GRAPH_KEY]
        if dtype_numbered(entry.dtype) is not STRING or entry.shape or entry.slices:
            raise FormatError("it is not a single string")
        limits.check("its size", entry.size, limits.INDEX_BYTES)
        stored = self.stored(entry)
        length, start = read_varint(stored.read(0, 10), 0)
        lengths_crc, graph = stored.read(start, 4), stored.read(start + 4)
        crc = checksum.extend(0, _word(length, self.header.big_endian))
        crc = checksum.mask(checksum.extend(checksum.extend(crc, lengths_crc), graph))
        if length != stored.size - start - 4 or (self._verify and crc != entry.masked_crc):
            raise _checksum_failure(GRAPH_KEY, self.shards[entry.shard])
        return graph

    @property
    def files(self) -> list[File]:
        return [self.index_file, *(shard for shard in self.shards if shard is not None)]

    def shard_path(self, shard: int) -> str:
        return shard_name(self.prefix, shard, self.header.shard_count)

    def slice_keys(self, key: str) -> list[str]:
        slices = self.entries[key].slices
        limits.check("the rank of a slice", max(map(len, slices), default=0), limits.RANK)
        return [decode(slice_key(encode(key), extents)) for extents in slices]

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor` is one of this bundle's own, whose bytes and checksum can be used as they are."""
        if tensor.key == GRAPH_KEY:
            return self.has_graph and tensor is self.graph
        return tensor.key is not None and self.tensors.get(tensor.key) is tensor

    def is_lost(self, entry: Entry) -> bool:
        shard = self.shards[entry.shard]
        return shard is None or (entry.size > 0 and entry.offset + entry.size > shard.size)

    def stored(self, entry: Entry) -> Source:
        """An entry's bytes, unchecked."""
        shard = self.shards[entry.shard]
        if shard is None or self.is_lost(entry):
            raise Damaged(self.damage[entry.shard])
        return Range(shard, entry.offset, entry.size)

    def dead_bytes(self, shard: int, live: Iterable[Entry]) -> int:
        """How much of a shard none of its `live` entries uses."""
        file, used, end = self.shards[shard], 0, 0
        for entry in sorted(live, key=attrgetter("offset")):
            if entry.size and (stop := entry.offset + entry.size) > end:
                used += entry.size if entry.offset >= end else stop - end
                end = stop
        return max(file.size - used, 0) if file else 0

    def by_shard(self) -> list[list[Entry]]:
        grouped: list[list[Entry]] = [[] for _ in self.shards]
        for entry in self.entries.values():
            if not entry.slices:
                grouped[entry.shard].append(entry)
        return grouped

    def _open_shard(self, shard: int) -> File | None:
        try:
            return storage.open_file(self.shard_path(shard), among=self.header.shard_count)
        except NotFound:
            return None

    def _find_damage(self) -> dict[int, str]:
        sizes = [-1 if shard is None else shard.size for shard in self.shards]
        lost: dict[int, list[Entry]] = {}
        for key, entry in self.entries.items():
            if entry.slices:
                continue
            if not (0 <= entry.shard < len(sizes) and entry.offset >= 0 <= entry.size):
                raise Corrupt(f"the entry of {key} points outside the checkpoint")
            if entry.offset + entry.size > sizes[entry.shard] and self.is_lost(entry):
                lost.setdefault(entry.shard, []).append(entry)
        return {shard: self._describe_loss(shard, lost[shard]) for shard in sorted(lost)}

    def _describe_loss(self, shard: int, lost: list[Entry]) -> str:
        file, consequence = self.shards[shard], f"so {counted(len(lost), 'tensor')} cannot be read"
        if file is None:
            return Message(self.shard_path(shard), f"this shard is missing, {consequence}", "Copy or download it")
        if file.size < _LARGEST_PLACEHOLDER:
            try:
                refuse_placeholder(file)
            except FormatError as error:
                return str(error)
        needed = max(entry.offset + entry.size for entry in lost)
        return Message(
            file.path,
            f"truncated at {file.size:,} of {needed:,} bytes, or from another step than its index, {consequence}",
            "Copy or download it again",
        )

    def _tensors(self, left_out: Container[str]) -> dict[str, Tensor]:
        """Once an entry has proved to be plain numbers, so are all of its form in its shard, if that is whole."""
        tensors: dict[str, Tensor] = {}
        plain: dict[tuple[int, Shape, int, int], tuple[DType, File]] = {}
        for key, entry in self.entries.items():
            if key in left_out:
                continue
            form = entry.dtype, entry.shape, entry.size, entry.shard
            if (known := plain.get(form)) and not entry.slices:
                tensors[key] = Tensor(known[0], entry.shape, _CheckedEntry(key, known[1], entry), key)
                continue
            tensors[key] = tensor = self._tensor(key, entry)
            if isinstance(tensor.data, _CheckedEntry) and not entry.slices and entry.shard not in self.damage:
                plain[form] = tensor.dtype, tensor.data.shard
        return tensors

    def _tensor(self, key: str, entry: Entry) -> Tensor:
        dtype = dtype_numbered(entry.dtype)
        if (kind := (entry.shape, dtype.itemsize)) not in self._possible:
            limits.check_shape(key, *kind)
            self._possible.add(kind)
        if not entry.slices:
            return self._whole(key, dtype, entry)
        pieces = [self.entries.get(name) for name in self.slice_keys(key)]
        tensors = [self._tensor(key, piece) if piece and not piece.slices else None for piece in pieces]
        return assemble(key, dtype, entry.shape, list(zip(entry.slices, tensors, strict=True)))

    def _whole(self, key: str, dtype: DType, entry: Entry) -> Tensor:
        stored_size = None if dtype.itemsize else entry.size
        try:
            data = self._data(key, dtype, entry)
        except Damaged as error:
            data = unreadable(dtype, entry.shape, Damaged(key, error))
        return Tensor(dtype, entry.shape, data, key, stored_size)

    def _data(self, key: str, dtype: DType, entry: Entry) -> Source:
        data, count, shard = self.stored(entry), math.prod(entry.shape), self.shards[entry.shard]
        assert shard is not None
        crc = checksum.unmask(entry.masked_crc) if self._verify else None
        if dtype is STRING:
            from ckptfs.formats.tensorflow.strings import StoredStrings

            return StoredStrings(str(_checksum_failure(key, shard)), data, count, crc, self.header.big_endian)
        if dtype.kind == "opaque":
            if dtype is VARIANT and crc is not None:
                return _CheckedVariant(str(_checksum_failure(key, shard)), data, crc)
            return data
        if entry.size != count * dtype.itemsize:
            raise Damaged(f"the index gives it {entry.size:,} bytes, which its shape does not", hint="Replace it")
        if crc is not None:
            data = _CheckedEntry(key, shard, entry)
        if self.header.big_endian:
            from ckptfs.tensors.layout import byte_swapped

            data = byte_swapped(data, dtype)
        return data


class _CheckedEntry(Checked):
    """An entry's numbers. Nearly every tensor has one, so it works out what `Checked` holds only when it is read."""

    __slots__ = ("_entry", "_key", "shard")
    _extend = staticmethod(checksum.extend)

    def __init__(self, key: str, shard: File, entry: Entry) -> None:
        self._key, self.shard, self._entry = key, shard, entry
        self._passed = self._lock = None

    @property
    def size(self) -> int:
        return self._entry.size

    @property
    def unchecked(self) -> Source:  # type: ignore[override]
        return Range(self.shard, self._entry.offset, self._entry.size)

    @property
    def _expected(self) -> int:  # type: ignore[override]
        return checksum.unmask(self._entry.masked_crc)

    def _failure(self) -> Damaged:
        return _checksum_failure(self._key, self.shard)


def _checksum_failure(key: str, shard: File | None) -> Damaged:
    return Damaged(
        key,
        "fails its checksum",
        f"{shard and shard.path} is damaged, or is from another step than its index. Copy the checkpoint again, or "
        "replace or remove this tensor",
    )


def write_graph(sink: Sink, graph: bytes, big_endian: bool) -> int:
    """What `write_strings` writes and returns for this one string."""
    crc = checksum.extend(0, _word(len(graph), big_endian))
    lengths_crc = _word(checksum.mask(crc), big_endian)
    sink.write(varint(len(graph)) + lengths_crc)
    sink.write(graph)
    return checksum.extend(checksum.extend(crc, lengths_crc), graph)


def _word(number: int, big_endian: bool) -> bytes:
    return (number % 2**32).to_bytes(4, "big" if big_endian else "little")


def variant_crc(stored: Source) -> int | None:
    """The checksum of a variant tensor, such as an iterator's state. None if `stored` is not laid out as one:

        for each element: varint length | serialized value | masked running CRC, u32

    The running CRC takes each length as u64, then the value, then the stored CRC.
    """
    crc = position = 0
    while position < stored.size:
        try:
            length, width = read_varint(stored.read(position, 10), 0)
        except FormatError:
            return None
        position += width
        if position + length + 4 > stored.size:
            return None
        crc = checksum.extend(crc, length.to_bytes(8, "little"))
        for chunk in Range(stored, position, length + 4).chunks():
            crc = checksum.extend(crc, chunk)
        position += length + 4
    return crc


class _CheckedVariant(Sized):
    """A variant tensor's bytes, which are only ever checked and copied."""

    def __init__(self, damage: str, stored: Source, crc: int) -> None:
        super().__init__(stored.size)
        self._damage, self._stored, self._crc, self._passed = damage, stored, crc, False

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.verify()
        self._stored.read_into(offset, buffer)

    def verify(self) -> None:
        if not self._passed and variant_crc(self._stored) != self._crc:
            raise Damaged(self._damage)
        self._passed = True
