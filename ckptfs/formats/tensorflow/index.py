"""A bundle's index: a table whose empty key holds a header, and whose other keys say where bytes are.

Importing protobuf takes a fifth of the time of a listing. So records that are spelled as TensorFlow usually spells
them are read here, and protobuf reads all others, judges what is malformed, and writes.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptfs.errors import Corrupt, FormatError
from ckptfs.formats.tensorflow.dtypes import NUMBERS
from ckptfs.formats.tensorflow.table import Record, build_table, read_table
from ckptfs.tensors import limits
from ckptfs.tensors.paths import decode
from ckptfs.tensors.ranges import Memory
from ckptfs.tensors.tensor import Shape, Tensor

if TYPE_CHECKING:
    from ckptfs.formats.tensorflow.protos import Message

_VERSION = 1

# Each field is a tag byte and a value. These varints are too short to overflow or to be negative.
_VARINTS = {b"int32": rb"([\x80-\xff]{0,3}[\0-\x7f])", b"int64": rb"([\x80-\xff]{0,8}[\0-\x7f])"}
# num_shards, and a version whose producer is 1.
_USUAL_HEADER = re.compile(rb"\x08%(int32)b\x1a\x02\x08\x01" % _VARINTS)
# dtype, and the length of the shape that follows.
_BEFORE_SHAPE = re.compile(rb"\x08[\0-\x7f]\x12[\0-\x7f]")
# The length of what follows, and size.
_DIMENSION = re.compile(rb"\x12([\0-\x7f])(?:\x08%(int64)b)?" % _VARINTS)
# shard_id, offset, size and crc32c, each left out if it is zero.
_AFTER_SHAPE = re.compile(
    rb"(?:\x18%(int32)b)?(?:\x20%(int64)b)?(?:\x28%(int64)b)?(?:\x35(....))?" % _VARINTS, re.DOTALL
)


@cache
def _classes() -> dict[str, Any]:
    from ckptfs.formats.tensorflow import protos

    return protos.declare(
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


def _parse(name: str, encoded: bytes, what: str) -> "Message":
    from ckptfs.formats.tensorflow import protos

    return protos.parse(_classes()[name], encoded, what)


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

    def moved(self, shard: int, offset: int) -> bytes:
        """The same entry, checksum and unknown fields included, for bytes in another place."""
        if (shard, offset) == (self.shard, self.offset):
            return self.encoded
        return _encode(_classes()["Entry"].FromString(self.encoded), shard_id=shard, offset=offset)


def parse_entry(encoded: bytes) -> Entry:
    return usual_entry(encoded) or any_entry(encoded)


def usual_entry(encoded: bytes) -> Entry | None:
    """None unless it has only the fields of a whole tensor, once each and in order."""
    end = 4 + encoded[3] if len(encoded) > 3 else 0
    shape, rest = _usual_shape(encoded[:end]), _AFTER_SHAPE.fullmatch(encoded, end)
    if shape is None or rest is None:
        return None
    shard, offset, size, crc = rest.groups(b"")
    masked_crc = int.from_bytes(crc, "little")
    return Entry(encoded, encoded[1], shape, _repeated(shard), _number(offset), _repeated(size), masked_crc, ())


@lru_cache(maxsize=256)
def _usual_shape(encoded: bytes) -> Shape | None:
    """From the start of an entry. It is one object for all the tensors that have it."""
    if not _BEFORE_SHAPE.match(encoded) or len(encoded) != 4 + encoded[3]:
        return None
    shape, position = [], 4
    while position < len(encoded):
        dimension = _DIMENSION.match(encoded, position)
        if not dimension or dimension.end() != position + 2 + dimension[1][0]:
            return None
        shape.append(_number(dimension[2] or b""))
        position = dimension.end()
    return tuple(shape)


def _number(varint: bytes) -> int:
    number = 0
    for byte in varint[::-1]:
        number = number << 7 | byte & 0x7F
    return number


# For the numbers that many entries have in common.
_repeated = lru_cache(maxsize=256)(_number)


def any_entry(encoded: bytes) -> Entry:
    entry = _parse("Entry", encoded, "an entry")
    shape, slices = tuple(dimension.size for dimension in entry.shape.dim), tuple(map(extents_of, entry.slices))
    return Entry(encoded, entry.dtype, shape, entry.shard_id, entry.offset, entry.size, entry.crc32c, slices)


def extents_of(slice_message: "Message") -> tuple[tuple[int, int], ...]:
    return tuple((axis.start, axis.length if axis.HasField("length") else -1) for axis in slice_message.extent)


def new_entry(tensor: Tensor, shard: int, offset: int, size: int, masked_crc: int) -> bytes:
    entry = _classes()["Entry"](
        dtype=NUMBERS[tensor.dtype], shape={"dim": [{"size": length} for length in tensor.shape]}
    )
    return _encode(entry, shard_id=shard, offset=offset, size=size, crc32c=masked_crc)


def _encode(entry: "Message", **fields: int) -> bytes:
    for name, value in fields.items():
        if value:
            setattr(entry, name, value)
        else:
            entry.ClearField(name)
    encoded: bytes = entry.SerializeToString()
    return encoded


class Header(NamedTuple):
    encoded: bytes
    shard_count: int
    big_endian: bool


# One shard, little-endian, produced by version 1.
NEW_HEADER = Header(b"\x08\x01\x1a\x02\x08\x01", 1, False)


def usual_header(encoded: bytes) -> Header | None:
    match = _USUAL_HEADER.fullmatch(encoded)
    return Header(encoded, _number(match[1]), False) if match else None


def any_header(encoded: bytes) -> Header:
    header = _parse("Header", encoded, "its header")
    if header.version.min_consumer > _VERSION or _VERSION in header.version.bad_consumers:
        raise FormatError("it needs a newer reader than this ckptfs has")
    if header.num_shards < 0 or header.endianness not in (0, 1):
        raise Corrupt("its header is malformed")
    return Header(encoded, header.num_shards, header.endianness == 1)


def read_index(data: bytes) -> tuple[Header, dict[str, Entry]]:
    """The header, and the entries by their decoded keys."""
    records = read_table(Memory(data))
    key, value = next(records, (None, b""))
    if key != b"":
        raise FormatError("it has no header")
    header, entries = usual_header(value) or any_header(value), {}
    limits.check("the number of shards", header.shard_count, limits.SHARDS)
    for key, value in records:
        entries[decode(key)] = usual_entry(value) or any_entry(value)
        if len(entries) > limits.TENSORS:
            limits.check("the number of entries", len(entries), limits.TENSORS)
    return header, entries


def build_index(header: Header, shard_count: int, entries: Iterable[Record]) -> bytes:
    encoded = header.encoded
    if shard_count != header.shard_count:
        encoded = _encode(_classes()["Header"].FromString(encoded), num_shards=shard_count)
    return build_table([(b"", encoded), *sorted(entries)])
