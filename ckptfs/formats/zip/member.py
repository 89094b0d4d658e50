"""One file in an archive. Its bytes follow a local header, whose length only that header tells:

magic, version, flags, method, time, date, CRC, stored size, size, name length, extra length | name | extra
"""

import struct
import zlib
from dataclasses import dataclass
from functools import partial

from ckptfs.errors import Damaged
from ckptfs.formats.zip import LOCAL_MAGIC
from ckptfs.formats.zip.inflate import Inflated
from ckptfs.storage import File, Source
from ckptfs.tensors.ranges import Checked, Sized

LOCAL_HEADER = struct.Struct("<4s5H3I2H")
STORED, DEFLATED = 0, 8
HAS_DESCRIPTOR, UTF8_NAME = 1 << 3, 1 << 11
DESCRIPTOR_MAGIC = b"PK\7\x08"


@dataclass(eq=False, slots=True)
class Member:
    file: File
    name: str
    size: int
    stored_size: int
    crc: int
    is_deflated: bool
    header_offset: int
    # Year, month, day, hour, minute, second.
    modified: tuple[int, ...]
    verify: bool
    comment: bytes
    flags: int
    # As the directory spells it. `name` stops at a NUL.
    whole_name: str
    # Of its bytes, once its local header has been read.
    start: int | None = None

    @property
    def has_crc(self) -> bool:
        """Whether a checksum was stored. PyTorch can be told to compute none, and then writes zero."""
        return bool(self.crc) or not self.size

    def data(self, tensor: str | None = None) -> Source:
        """The contents, checked before they are first served. `tensor` is whose they are, for the error."""
        stored = _Stored(self, tensor)
        contents = self.unchecked(tensor) if self.is_deflated else stored
        if not (self.verify and self.has_crc):
            return contents
        return Checked(contents, extend_crc, self.crc, stored)

    def unchecked(self, tensor: str | None = None) -> Source:
        """The contents, for reading a header without a pass over all that follows it."""
        stored = self.stored(tensor)
        if not self.is_deflated:
            return stored
        return Inflated(stored, self.size, partial(self.damage, "cannot be decompressed", tensor))

    def stored(self, tensor: str | None = None) -> Source:
        """The bytes as they lie in the archive."""
        return _Stored(self, tensor)

    def note_start(self, header: bytes) -> None:
        """Learn `start` from the bytes at `header_offset`, if they are a local header and the member fits after it."""
        fields = LOCAL_HEADER.unpack_from(header)
        start = self.header_offset + LOCAL_HEADER.size + fields[-2] + fields[-1]
        if fields[0] == LOCAL_MAGIC and start + self.stored_size <= self.file.size:
            self.start = start

    def damage(self, cause: str, tensor: str | None) -> Damaged:
        if tensor is None:
            return Damaged(self.file.path, f"{self.name} in it {cause}", "Copy or download the file again")
        return Damaged(tensor, cause, f"{self.file.path} is damaged. Copy it again, or replace or remove this tensor")


def extend_crc(crc: int, data: memoryview) -> int:
    return zlib.crc32(data, crc)


class _Stored(Sized):
    """The local header is read on first use, so that opening an archive reads only its directory."""

    __slots__ = ("_member", "_tensor")

    def __init__(self, member: Member, tensor: str | None) -> None:
        self._member, self._tensor, self._size = member, tensor, member.stored_size

    def __call__(self) -> Damaged:
        """The error for a bad checksum. A bound method for each member would take as much memory again."""
        return self._member.damage("fails its checksum", self._tensor)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_part(offset, buffer, self._size)

    def read_part(self, offset: int, buffer: memoryview, end: int) -> None:
        file, start = self.extent()
        file.read_part(start + offset, buffer, start + end)

    def verify(self) -> None:
        self.extent()

    def extent(self) -> tuple[File, int]:
        member = self._member
        if member.start is None:
            member.note_start(member.file.read(member.header_offset, LOCAL_HEADER.size))
        if member.start is None:
            raise member.damage("is not where the zip directory says", self._tensor)
        return member.file, member.start
