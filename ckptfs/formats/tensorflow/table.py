"""The sorted table that holds a bundle's index, or a whole V1 checkpoint.

    file   = data blocks | metaindex block | index block | footer
    footer = metaindex handle | index handle | zeros to 40 bytes | magic u64
    handle = offset varint | size varint
    block  = records | restart offsets u32... | restart count u32,  then: compression byte | masked CRC u32
    record = shared key bytes varint | new key bytes varint | value size varint | key suffix | value

The index block maps a key at or after each data block's last to that block's handle.
"""

import struct
from collections.abc import Iterable, Iterator

from ckptfs.errors import Corrupt, FormatError
from ckptfs.formats.accounting import unexplained
from ckptfs.formats.tensorflow import checksum
from ckptfs.formats.tensorflow.magic import FOOTER_SIZE, MAGIC, is_table
from ckptfs.storage import File, Source
from ckptfs.tensors import limits

TRAILER_SIZE = 5

Handle = tuple[int, int]
Record = tuple[bytes, bytes]

PLAIN, _SNAPPY = 0, 1
_BLOCK_SIZE = 262_144
_RESTART_INTERVAL = 16
# Snappy's best: a three-byte copy that stands for 64 bytes.
_SNAPPY_MOST_GROWTH = 22
# A slice's key is its tensor's, escaped, and then its extents.
_LONGEST_KEY = 2 * limits.KEY_BYTES + 2048


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    number = 0
    for index, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, position + index + 1
    raise Corrupt("a number is cut short")


def read_table(file: Source) -> Iterator[Record]:
    previous, key_bytes = None, 0
    for _, handle in data_blocks(file):
        for key, value in block_records(read_block(file, handle)):
            if previous is not None and key <= previous:
                raise Corrupt("its keys are out of order")
            previous, key_bytes = key, key_bytes + len(key)
            if key_bytes > limits.INDEX_BYTES:
                limits.check("the total length of its keys", key_bytes, limits.INDEX_BYTES)
            yield key, value


def data_blocks(file: Source) -> list[tuple[bytes, Handle]]:
    """Each data block's handle, with a key at or after its last."""
    if not is_table(file):
        raise Corrupt("it is cut short, or is not a TensorFlow table")
    footer = file.read(file.size - FOOTER_SIZE)
    index_handle = _read_handle(footer, read_varint(footer, read_varint(footer, 0)[1])[1], file)
    blocks, end, key_bytes = [], 0, 0
    for key, value in block_records(read_block(file, index_handle)):
        offset, size = _read_handle(value, 0, file)
        if offset < end:
            raise Corrupt("its blocks overlap")
        end = offset + size + TRAILER_SIZE
        key_bytes += len(key)
        limits.check("the total length of its keys", key_bytes, limits.INDEX_BYTES)
        blocks.append((key, (offset, size)))
    return blocks


def unaccounted(file: File) -> list[str]:
    """What a table's file holds besides its blocks and its footer."""
    footer, position = file.read(file.size - FOOTER_SIZE), 0
    handles = [handle for _, handle in data_blocks(file)]
    for _ in ("metaindex", "index"):
        offset, position = read_varint(footer, position)
        size, position = read_varint(footer, position)
        handles.append((offset, size))
    spans = [(offset, offset + size + TRAILER_SIZE) for offset, size in handles]
    return unexplained(file.path, file, [*spans, (file.size - FOOTER_SIZE, file.size)], "the blocks of its table")


def _read_handle(data: bytes, position: int, file: Source) -> Handle:
    offset, position = read_varint(data, position)
    size, _ = read_varint(data, position)
    if offset + size + TRAILER_SIZE > file.size:
        raise Corrupt("a block lies past its end")
    return offset, size


def read_block(file: Source, handle: Handle, limit: int = limits.BLOCK_BYTES) -> bytes:
    offset, size = handle
    limits.check("the size of a block", size, limit)
    stored = file.read(offset, size + TRAILER_SIZE)
    compression, expected = struct.unpack_from("<BI", stored, size)
    if checksum.mask(checksum.extend(0, memoryview(stored)[: size + 1])) != expected:
        raise Corrupt("a block fails its checksum")
    if compression == PLAIN:
        return stored[:size]
    if compression != _SNAPPY:
        raise FormatError(f"a block has the unknown compression {compression}")
    import cramjam

    claimed, _ = read_varint(stored, 0)
    limits.check("the size of a decompressed block", claimed, min(limit, size * _SNAPPY_MOST_GROWTH))
    try:
        return bytes(cramjam.snappy.decompress_raw(stored[:size]))
    except cramjam.DecompressionError:
        raise Corrupt("a block does not decompress") from None


def records_end(block_size: int, last_word: bytes) -> int:
    end = block_size - 4 - 4 * int.from_bytes(last_word, "little")
    if end < 0:
        raise Corrupt("a block is too short for its restart points")
    return end


def read_record_sizes(data: bytes, position: int) -> tuple[int, int, int, int]:
    """A record's three numbers, and the position after them."""
    shared, position = read_varint(data, position)
    fresh, position = read_varint(data, position)
    size, position = read_varint(data, position)
    limits.check("the length of a key", shared + fresh, _LONGEST_KEY)
    return shared, fresh, size, position


def block_records(block: bytes) -> Iterator[Record]:
    end = records_end(len(block), block[-4:])
    position, key = 0, b""
    while position < end:
        shared, fresh, size = block[position : position + 3]
        if (shared | fresh | size) < 0x80:
            position += 3
        else:
            shared, fresh, size, position = read_record_sizes(block, position)
        value_start = position + fresh
        if shared > len(key) or value_start + size > end:
            raise Corrupt("a record runs past its block")
        key = key[:shared] + block[position:value_start]
        position = value_start + size
        yield key, block[value_start:position]


class _BlockBuilder:
    def __init__(self, restart_interval: int) -> None:
        self.data, self.restarts = bytearray(), [0]
        self.count, self.last_key, self.restart_interval = 0, b"", restart_interval

    def add(self, key: bytes, value: bytes) -> None:
        shared = 0
        if self.count % self.restart_interval:
            shared = _shared_length(key, self.last_key)
        elif self.count:
            self.restarts.append(len(self.data))
        sizes = (shared, len(key) - shared, len(value))
        self.data += bytes(sizes) if max(sizes) < 0x80 else b"".join(map(varint, sizes))
        self.data += key[shared:] + value
        self.count, self.last_key = self.count + 1, key

    def is_full(self) -> bool:
        return len(self.data) + 4 * len(self.restarts) + 4 >= _BLOCK_SIZE

    def append_to(self, table: bytearray) -> bytes:
        """Returns the block's handle."""
        block = self.data + struct.pack(f"<{len(self.restarts) + 1}IB", *self.restarts, len(self.restarts), PLAIN)
        handle = varint(len(table)) + varint(len(block) - 1)
        table += block + struct.pack("<I", checksum.mask(checksum.extend(0, memoryview(block))))
        return handle


def _shared_length(first: bytes, second: bytes) -> int:
    if (length := len(first)) != len(second):
        length = min(length, len(second))
        first, second = first[:length], second[:length]
    difference = int.from_bytes(first, "big") ^ int.from_bytes(second, "big")
    return length - (difference.bit_length() + 7) // 8


def build_table(records: Iterable[Record]) -> bytes:
    """`records` must be sorted by key."""
    table = bytearray()
    index, block = _BlockBuilder(1), _BlockBuilder(_RESTART_INTERVAL)
    for key, value in records:
        block.add(key, value)
        if block.is_full():
            index.add(key, block.append_to(table))
            block = _BlockBuilder(_RESTART_INTERVAL)
    if block.count:
        index.add(block.last_key, block.append_to(table))
    handles = _BlockBuilder(1).append_to(table) + index.append_to(table)
    table += handles.ljust(FOOTER_SIZE - len(MAGIC), b"\0") + MAGIC
    return bytes(table)
