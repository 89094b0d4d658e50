"""A table's values as ranges. One block can hold a tensor of gigabytes, so it is never read whole."""

import hashlib
import struct
from bisect import bisect_left
from collections.abc import Iterator

from ckptfs.errors import Corrupt, FormatError
from ckptfs.formats.tensorflow import checksum, table
from ckptfs.formats.tensorflow.table import TRAILER_SIZE, Handle, read_varint
from ckptfs.storage import File, Source, cache
from ckptfs.tensors import limits
from ckptfs.tensors.ranges import Checked, Range, Sized


class Records:
    def __init__(self, file: File, verify: bool) -> None:
        self._file, self._verify = file, verify
        blocks = table.data_blocks(file)
        self._last_keys, self._handles = [key for key, _ in blocks], [handle for _, handle in blocks]
        self._values: dict[int, dict[bytes, Source]] = {}
        self._cache_key = object()  # not itself, or the cache would keep its file open
        # The latest block that was too large for the cache.
        self._large: tuple[Handle, bytes] | None = None

    def digest(self) -> bytes:
        """A hash of every block's stored checksum, which identifies the file without reading its data."""
        trailers = (self._file.read(offset + size, TRAILER_SIZE) for offset, size in self._handles)
        return hashlib.sha256(b"".join(trailers)).digest()

    def find(self, key: bytes) -> Source:
        number = bisect_left(self._last_keys, key)
        if number < len(self._handles) and number not in self._values:
            self._values[number] = dict(_values_in(self._block(self._handles[number])))
        value = self._values.get(number, {}).get(key)
        if value is None:
            raise Corrupt("a record is missing")
        return value

    def _block(self, handle: Handle) -> Source:
        offset, size = handle
        compression, masked_crc = struct.unpack("<BI", self._file.read(offset + size, TRAILER_SIZE))
        if compression != table.PLAIN:
            return _Decompressed(self, handle)
        stored: Source = Range(self._file, offset, size + 1)
        if self._verify:
            stored = Checked(stored, checksum.extend, checksum.unmask(masked_crc), _checksum_failure)
        return Range(stored, 0, size)

    def decompressed(self, handle: Handle) -> bytes:
        """A compressed block's contents, in memory: Snappy can only be decoded whole."""
        large = self._large
        if large and large[0] == handle:
            return large[1]
        self._large = large = None
        block = cache.cached(
            (self._cache_key, handle), lambda: table.read_block(self._file, handle, limits.MESSAGE_BYTES)
        )
        if len(block) > cache.SMALLEST_SIZE:
            self._large = (handle, block)
        return block


class _Decompressed(Sized):
    def __init__(self, records: Records, handle: Handle) -> None:
        super().__init__(len(records.decompressed(handle)))
        self._records, self._handle = records, handle

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = memoryview(self._records.decompressed(self._handle))[offset : offset + len(buffer)]


def _checksum_failure() -> FormatError:
    return Corrupt("a block fails its checksum")


def _values_in(block: Source) -> Iterator[tuple[bytes, Source]]:
    end = table.records_end(block.size, block.read(max(block.size - 4, 0)))
    position, key = 0, b""
    while position < end:
        shared, fresh, size, width = table.read_record_sizes(block.read(position, 30), 0)
        start = position + width + fresh
        if shared > len(key) or start + size > end:
            raise Corrupt("a record runs past its block")
        key, position = key[:shared] + block.read(position + width, fresh), start + size
        yield key, Range(block, start, size)


def field_of(message: Source, number: int) -> Source:
    """The bytes of a message's nested message or packed numbers, found without reading them; none if absent."""
    found, position = Range(message, 0, 0), 0
    while position < message.size:
        head = message.read(position, 20)
        tag, width = read_varint(head, 0)
        if tag & 7 == _LENGTH_FIRST:
            size, width = read_varint(head, width)
        elif tag & 7 == _VARINT:
            size = read_varint(head, width)[1] - width
        else:
            size = _FIXED_SIZES.get(tag & 7, message.size)
        if position + width + size > message.size:
            raise Corrupt("a record is malformed")
        if tag == number << 3 | _LENGTH_FIRST:
            found = Range(message, position + width, size)
        position += width + size
    return found


_VARINT, _LENGTH_FIRST, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
