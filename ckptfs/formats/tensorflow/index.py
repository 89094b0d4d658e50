"""A bundle's index: a table whose empty key holds a header, and whose other keys say where bytes are."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from ckptfs.errors import Corrupt, FormatError
from ckptfs.formats.tensorflow import protos
from ckptfs.formats.tensorflow.protos import NUMBERS, Message
from ckptfs.formats.tensorflow.table import Record, build_table, read_table
from ckptfs.tensors import limits
from ckptfs.tensors.ranges import Memory
from ckptfs.tensors.tensor import Shape, Tensor

_CLASSES = protos.declare(
    {
        **protos.SHAPES_AND_SLICES,
        "Version": ["int32 producer = 1", "int32 min_consumer = 2", "repeated int32 bad_consumers = 3"],
        "Header": ["int32 num_shards = 1", "int32 endianness = 2", "Version version = 3"],
        "Entry": [
            "int32 dtype = 1",
            "Shape shape = 2",
            "int32 shard_id = 3",
            "int64 offset = 4",
            "int64 size = 5",
            "fixed32 crc32c = 6",
            "repeated Slice slices = 7",
        ],
    }
)
_Header, _Entry = _CLASSES["Header"], _CLASSES["Entry"]
_VERSION = 1


@dataclass(slots=True, eq=False)
class Entry:
    """One record of the index. A sliced tensor's has no bytes: each slice has an entry of its own."""

    encoded: bytes
    dtype: int
    shape: Shape
    shard: int
    offset: int
    size: int
    masked_crc: int
    # For each slice, (start, length) on each axis. A length of -1 is the whole axis.
    slices: tuple[tuple[tuple[int, int], ...], ...]

    @classmethod
    def parse(cls, encoded: bytes) -> "Entry":
        entry = protos.parse(_Entry, encoded, "an entry")
        shape = _shape(entry.shape.SerializeToString())
        slices = tuple(map(extents_of, entry.slices)) if entry.slices else ()
        return cls(encoded, entry.dtype, shape, entry.shard_id, entry.offset, entry.size, entry.crc32c, slices)

    def moved(self, shard: int, offset: int) -> bytes:
        """The same entry, checksum and unknown fields included, for bytes in another place."""
        if (shard, offset) == (self.shard, self.offset):
            return self.encoded
        return _encode(_Entry.FromString(self.encoded), shard_id=shard, offset=offset)


@lru_cache(maxsize=256)
def _shape(encoded: bytes) -> Shape:
    """One object for all the tensors that have it. Going by its bytes is quicker than walking its message."""
    return tuple(dimension.size for dimension in _CLASSES["Shape"].FromString(encoded).dim)


def extents_of(slice_message: Message) -> tuple[tuple[int, int], ...]:
    return tuple((axis.start, axis.length if axis.HasField("length") else -1) for axis in slice_message.extent)


def new_entry(tensor: Tensor, shard: int, offset: int, size: int, masked_crc: int) -> bytes:
    entry = _Entry(dtype=NUMBERS[tensor.dtype], shape={"dim": [{"size": length} for length in tensor.shape]})
    return _encode(entry, shard_id=shard, offset=offset, size=size, crc32c=masked_crc)


def _encode(entry: Message, **fields: int) -> bytes:
    for name, value in fields.items():
        if value:
            setattr(entry, name, value)
        else:
            entry.ClearField(name)
    encoded: bytes = entry.SerializeToString()
    return encoded


@dataclass(frozen=True)
class Header:
    encoded: bytes
    shard_count: int
    big_endian: bool

    @classmethod
    def parse(cls, encoded: bytes) -> "Header":
        header = protos.parse(_Header, encoded, "its header")
        if header.version.min_consumer > _VERSION or _VERSION in header.version.bad_consumers:
            raise FormatError("it needs a newer reader than this ckptfs has")
        if header.num_shards < 0 or header.endianness not in (0, 1):
            raise Corrupt("its header is malformed")
        limits.check("the number of shards", header.num_shards, limits.SHARDS)
        return cls(encoded, header.num_shards, header.endianness == 1)


NEW_HEADER = Header.parse(_Header(num_shards=1, version={"producer": _VERSION}).SerializeToString())


def read_index(data: bytes) -> tuple[Header, dict[bytes, Entry]]:
    records = read_table(Memory(data))
    key, value = next(records, (None, b""))
    if key != b"":
        raise FormatError("it has no header")
    header, entries = Header.parse(value), {}
    for key, value in records:
        entries[key] = Entry.parse(value)
        if len(entries) > limits.TENSORS:
            limits.check("the number of entries", len(entries), limits.TENSORS)
    return header, entries


def build_index(header: Header, shard_count: int, entries: Iterable[Record]) -> bytes:
    encoded = _encode(_Header.FromString(header.encoded), num_shards=shard_count)
    return build_table([(b"", encoded), *sorted(entries)])
