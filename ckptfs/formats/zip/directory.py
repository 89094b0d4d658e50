"""An archive's directory in its usual spelling, read from its bytes. `zipfile` takes several times as long.

This knows what PyTorch, NumPy and ckptfs write, and leaves anything else, damage included, to `zipfile`.

    entry    magic, made by, version, flags, method, time, date, CRC, stored size, size,
             lengths of name, extra and comment, disk, two attributes, offset | name | extra | comment
"""

import struct
from functools import lru_cache

from ckptfs.formats.zip import END_MAGIC
from ckptfs.formats.zip.member import DEFLATED, HAS_DESCRIPTOR, LOCAL_HEADER, STORED, UTF8_NAME, Member
from ckptfs.storage import File
from ckptfs.tensors import limits

ENTRY_MAGIC, END_64_MAGIC, LOCATOR_MAGIC, ZIP64_FIELD = b"PK\1\2", b"PK\6\6", b"PK\6\7", b"\1\0"
END, END_64, LOCATOR = struct.Struct("<4s4H2IH"), struct.Struct("<4sQ2H2I4Q"), struct.Struct("<4sIQI")
ALL_ONES = 0xFFFFFFFF
BEST_DEFLATE_RATIO = 1032

# Only the fields that matter, with the time and date as one.
_ENTRY = struct.Struct("<4s2x3H4I3H8xI")
_NEWEST_VERSION = 63
_OTHER_FLAGS = ~(HAS_DESCRIPTOR | UTF8_NAME)


def usual_directory(file: File, verify: bool) -> tuple[list[Member], int] | None:
    """The members and where the directory starts. None unless all is as usual, which includes having no comment."""
    try:
        start, size = _place(file)
        return _members(file, file.read(start, size), verify), start
    except (ValueError, struct.error):
        return None


def _place(file: File) -> tuple[int, int]:
    """The start and size of a directory that is directly followed by the end records."""
    records = END_64.size + LOCATOR.size + END.size
    if file.size < records:
        raise ValueError
    tail, end = file.read(file.size - records), file.size - END.size
    magic, *_, size, start, comment_size = END.unpack_from(tail, records - END.size)
    if magic != END_MAGIC or comment_size:
        raise ValueError
    if (locator := LOCATOR.unpack_from(tail, END_64.size))[0] == LOCATOR_MAGIC:
        end = file.size - records
        magic, rest, *_, size, start = END_64.unpack_from(tail)
        if (magic, rest, *locator[1:]) != (END_64_MAGIC, END_64.size - 12, 0, end, 1):
            raise ValueError
    if start + size != end or size > limits.INDEX_BYTES:
        raise ValueError
    return start, size


def _members(file: File, directory: bytes, verify: bool) -> list[Member]:
    members, at, end, room = [], 0, len(directory), file.size - LOCAL_HEADER.size
    while at < end:
        fields = _ENTRY.unpack_from(directory, at)
        magic, version, flags, method, time, crc, stored_size, size, name_size, extra_size, comment, offset = fields
        first = at + _ENTRY.size
        at = first + name_size
        name = directory[first:at].decode("utf-8" if flags & UTF8_NAME else "ascii")
        if extra_size:
            size, stored_size, offset = _widened((size, stored_size, offset), directory[at : at + extra_size])
            at += extra_size
        if magic != ENTRY_MAGIC or version > _NEWEST_VERSION or flags & _OTHER_FLAGS or comment or "\0" in name:
            raise ValueError
        if method == STORED and size == stored_size:
            stored_size = size  # one object
        elif method != DEFLATED or size > stored_size * BEST_DEFLATE_RATIO:
            raise ValueError
        if offset + stored_size > room or at > end:
            raise ValueError
        modified = _modified(time)
        members.append(
            Member(file, name, size, stored_size, crc, method == DEFLATED, offset, modified, verify, b"", flags, name)
        )
    return members


def _widened(numbers: tuple[int, int, int], extra: bytes) -> list[int]:
    """`extra` must be a zip64 field, with just the numbers that are all ones."""
    kind, size, *wide = struct.unpack(f"<2sH{numbers.count(ALL_ONES)}Q", extra)
    if (kind, size) != (ZIP64_FIELD, len(extra) - 4):
        raise ValueError
    return [wide.pop(0) if number == ALL_ONES else number for number in numbers]


@lru_cache(maxsize=256)
def _modified(packed: int) -> tuple[int, ...]:
    date, time = divmod(packed, 1 << 16)
    return (date >> 9) + 1980, date >> 5 & 0xF, date & 0x1F, time >> 11, time >> 5 & 0x3F, (time & 0x1F) * 2
