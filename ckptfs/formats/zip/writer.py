"""Writing an archive from start to end, without seeking.

    for each member: local header, bytes, and for a new one a descriptor with the CRC and sizes
    the directory, an entry for each member
    the zip64 end record and its locator, where needed; the end record

A size or offset that outgrows its 32-bit field is all ones there, and is given in a zip64 extra field.
"""

import struct
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from ckptfs.errors import Refused
from ckptfs.formats.publication import Output
from ckptfs.formats.zip import END_MAGIC, LOCAL_MAGIC
from ckptfs.formats.zip.directory import (
    ALL_ONES,
    END,
    END_64,
    END_64_MAGIC,
    ENTRY_MAGIC,
    LOCATOR,
    LOCATOR_MAGIC,
    ZIP64_FIELD,
)
from ckptfs.formats.zip.member import (
    DEFLATED,
    DESCRIPTOR_MAGIC,
    HAS_DESCRIPTOR,
    LOCAL_HEADER,
    STORED,
    UTF8_NAME,
    Member,
    extend_crc,
)
from ckptfs.storage import File, Sink, Source, progress
from ckptfs.storage.local import LocalFile
from ckptfs.storage.reflinks import block_size, padding_for
from ckptfs.storage.stream import Window
from ckptfs.tensors.ranges import Collector, Concatenation, Deferred, Guarded, Memory, checksum_of

_DIRECTORY_ENTRY = struct.Struct("<4s6H3I5H2I")
_CRC_IN_DIRECTORY_ENTRY = 16
_VERSION, _VERSION_64 = 20, 45
_MADE_BY = 3 << 8 | _VERSION_64  # on Unix
_REGULAR_FILE, _DIRECTORY = 0o100644 << 16, 0o40755 << 16
_PADDING_FIELD = b"FB"
_MOST_IN_16_BITS = 0xFFFF
# Well under 32 bits: deflating can make data a little larger, after its header has been written.
_LARGE = 1 << 31
_MOST_PADDING = 1 << 15
# A member under this size costs more to ask the system for than to copy.
_SMALL, _PAGE = 4 << 10, 32 << 10
_EARLIEST = (1980, 1, 1, 0, 0, 0)


def estimate(members: Iterable[tuple[str, int]], alignment: int = 1) -> int:
    """About the size of an archive of members with these names and stored sizes."""
    overhead = LOCAL_HEADER.size + _DIRECTORY_ENTRY.size + 16 + alignment
    return sum(2 * len(name) + size + overhead for name, size in members) + END.size


@dataclass(slots=True)
class _Entry:
    name: bytes
    offset: int
    flags: int
    is_deflated: bool
    modified: tuple[int, ...]
    size: int
    stored_size: int = 0
    crc: int = 0
    comment: bytes = b""

    @property
    def is_large(self) -> bool:
        return max(self.size, self.stored_size) >= _LARGE

    def descriptor(self, is_large: bool) -> bytes:
        return struct.pack("<4sI2Q" if is_large else "<4s3I", DESCRIPTOR_MAGIC, self.crc, self.stored_size, self.size)

    def common_fields(self) -> tuple[int, ...]:
        """Version, flags, method, time and date, as both the local header and the directory have them."""
        return (
            _VERSION_64 if self.is_large or self.offset >= _LARGE else _VERSION,
            self.flags | UTF8_NAME,
            DEFLATED if self.is_deflated else STORED,
            *_time_and_date(self.modified),
        )


@lru_cache(maxsize=256)
def _time_and_date(modified: tuple[int, ...]) -> tuple[int, int]:
    year, month, day, hour, minute, second = modified
    return hour << 11 | minute << 5 | second // 2, (year - 1980) << 9 | month << 5 | day


class ZipWriter:
    """Call `add` and `copy` for the members, then `finish`. Their bytes start at multiples of `alignment`."""

    def __init__(self, sink: Sink, alignment: int = 1) -> None:
        self._sink, self._alignment = sink, alignment
        self._directory = bytearray()
        self._count = 0
        # On the file that a small member last came from. A sink that keeps sources unread has no use for one.
        self._window: tuple[File, Window] | None = None
        self._may_read = not isinstance(sink, Collector)

    def add(self, name: str, data: Source, deflate: bool = False) -> None:
        sink = self._sink
        entry = _Entry(_encode(name), sink.position, HAS_DESCRIPTOR, deflate, _EARLIEST, data.size)
        is_large = entry.is_large
        self._write_header(entry)
        start, compressor = sink.position, zlib.compressobj(wbits=-15) if deflate else None
        for chunk in data.chunks():
            entry.crc = zlib.crc32(chunk, entry.crc)
            sink.write(compressor.compress(chunk) if compressor else chunk)
            progress.advance(len(chunk))
        if compressor:
            sink.write(compressor.flush())
        entry.stored_size = sink.position - start
        self._close(entry, is_large)

    def add_unread(self, name: str, data: Source, crc: int) -> None:
        """As `add`, but `data` goes to the sink as a source, and only what follows it depends on `crc`."""
        entry = _Entry(_encode(name), self._sink.position, HAS_DESCRIPTOR, False, _EARLIEST, data.size, data.size)
        self._write_header(entry)
        self._sink.copy(data)
        entry.crc = crc
        self._close(entry, entry.is_large)

    def _close(self, entry: _Entry, is_large: bool) -> None:
        self._sink.write(entry.descriptor(is_large))
        self._list(entry)

    def copy(
        self, member: Member, name: str | None = None, tensor: str | None = None, checked: Source | None = None
    ) -> None:
        """A member of another archive, unchecked and with its old CRC, so that damage stays visible.

        `tensor` is whose bytes they are, for the error if they cannot be found. `checked` is its contents, where the
        caller has a source of them that may have been checked already.
        """
        encoded = _encode(member.name if name is None else name)
        if member.stored_size < _SMALL and self._may_read and self._copy_small(member, encoded):
            return
        entry = _Entry(encoded, self._sink.position, 0, member.is_deflated, member.modified, member.size)
        entry.stored_size, entry.crc, entry.comment = member.stored_size, member.crc, member.comment
        self._write_header(entry, member.stored(tensor) if block_size(member.file) else None)
        self._sink.copy(self._stored(member, tensor, checked))
        self._list(entry)

    def _copy_small(self, member: Member, name: bytes) -> bool:
        """The same bytes as `copy` gives, in one write, if the member needs no zip64 field and is known to be there."""
        file, start, offset, size = member.file, member.start, self._sink.position, member.stored_size
        if start is None or max(offset, member.size) >= _LARGE or type(file) is not LocalFile:
            return False
        if not self._window or self._window[0] is not file:
            self._window = file, Window(file, _PAGE)
        time, date = _time_and_date(member.modified)
        method, comment = DEFLATED if member.is_deflated else STORED, member.comment
        fields = _VERSION, UTF8_NAME, method, time, date, member.crc, size, member.size, len(name)
        extra = _padding_field(self._padding(offset + LOCAL_HEADER.size + len(name), None))
        data = self._window[1].read(start, size)
        self._sink.write(LOCAL_HEADER.pack(LOCAL_MAGIC, *fields, len(extra)) + name + extra + data)
        progress.advance(size)
        self._add_entry(fields, name, b"", comment, offset)
        return True

    def _stored(self, member: Member, tensor: str | None, checked: Source | None) -> Source:
        return member.stored(tensor)

    def _write_directory(self) -> None:
        self._sink.write(self._directory)

    def finish(self, comment: bytes = b"") -> None:
        sink, count, size = self._sink, self._count, len(self._directory)
        start = sink.position
        self._write_directory()
        if count >= _MOST_IN_16_BITS or start + size >= _LARGE:
            rest = END_64.size - 12
            sink.write(END_64.pack(END_64_MAGIC, rest, _VERSION_64, _VERSION_64, 0, 0, count, count, size, start))
            sink.write(LOCATOR.pack(LOCATOR_MAGIC, 0, start + size, 1))
        count = min(count, _MOST_IN_16_BITS)
        size, start = min(size, ALL_ONES), min(start, ALL_ONES)
        sink.write(END.pack(END_MAGIC, 0, 0, count, count, size, start, len(comment)) + comment)

    def _write_header(self, entry: _Entry, old: Source | None = None) -> None:
        """`old` is the member's bytes in another archive, whose blocks the new one may be able to share."""
        sizes, extra = (0, 0) if entry.flags & HAS_DESCRIPTOR else (entry.stored_size, entry.size), b""
        if entry.is_large:
            sizes, extra = (ALL_ONES, ALL_ONES), _zip64_field(sizes[::-1])
        end = entry.offset + LOCAL_HEADER.size + len(entry.name) + len(extra)
        extra += _padding_field(self._padding(end, old))
        header = LOCAL_HEADER.pack(LOCAL_MAGIC, *entry.common_fields(), entry.crc, *sizes, len(entry.name), len(extra))
        self._sink.write(header + entry.name + extra)

    def _padding(self, end: int, old: Source | None) -> int:
        """The size of the padding field, of at least 4 bytes, for a header that would otherwise stop at `end`."""
        if old is not None and padding_for(old, end):
            size = 4 + padding_for(old, end + 4)
            if size <= _MOST_PADDING and not (end + size) % self._alignment:
                return size
        return 4 + -(end + 4) % self._alignment if end % self._alignment else 0

    def _list(self, entry: _Entry) -> None:
        numbers = (entry.size, entry.stored_size, entry.offset)
        extra = _zip64_field(number for number in numbers if number >= _LARGE) if max(numbers) >= _LARGE else b""
        size, stored_size, offset = (ALL_ONES if number >= _LARGE else number for number in numbers)
        fields = *entry.common_fields(), entry.crc, stored_size, size, len(entry.name)
        self._add_entry(fields, entry.name, extra, entry.comment, offset)

    def _add_entry(self, fields: tuple[int, ...], name: bytes, extra: bytes, comment: bytes, offset: int) -> None:
        """`fields` are those from the version to the length of the name."""
        mode = _DIRECTORY if name[-1:] == b"/" else _REGULAR_FILE
        # The zeros are the first disk, and no internal attributes.
        head = _DIRECTORY_ENTRY.pack(ENTRY_MAGIC, _MADE_BY, *fields, len(extra), len(comment), 0, 0, mode, offset)
        self._directory += head + name + extra + comment
        self._count += 1


class _Layout(ZipWriter):
    """Gives the archive as sources, and reads nothing. A new member's CRC is found when bytes that hold it are read."""

    def __init__(self, sink: Collector, alignment: int) -> None:
        super().__init__(sink, alignment)
        # The new members, by where the directory has their CRC.
        self._new: dict[int, Source] = {}

    def add(self, name: str, data: Source, deflate: bool = False) -> None:
        assert not deflate
        entry = _Entry(_encode(name), self._sink.position, HAS_DESCRIPTOR, False, _EARLIEST, data.size, data.size)

        def descriptor() -> Source:
            return Memory(replace(entry, crc=checksum_of(data, extend_crc)).descriptor(entry.is_large))

        self._write_header(entry)
        self._sink.copy(data)
        self._sink.copy(Deferred(len(entry.descriptor(entry.is_large)), descriptor))
        self._new[len(self._directory) + _CRC_IN_DIRECTORY_ENTRY] = data
        self._list(entry)

    def _stored(self, member: Member, tensor: str | None, checked: Source | None) -> Source:
        return Guarded(member.stored(tensor), member.data(tensor) if checked is None else checked)

    def _write_directory(self) -> None:
        directory, new = self._directory, self._new

        def with_checksums() -> Source:
            for offset, data in new.items():
                struct.pack_into("<I", directory, offset, checksum_of(data, extend_crc))
            return Memory(directory)

        self._sink.copy(Deferred(len(directory), with_checksums))


class _Outline(ZipWriter):
    """Leaves the new members out. Padding still brings the old ones to their places within a block."""

    def add(self, name: str, data: Source, deflate: bool = False) -> None:
        pass


def archive_output(
    name: str, size: int, fill: Callable[[ZipWriter], None], alignment: int = 1, deflates: bool = False
) -> Output:
    """An archive of about `size` bytes, whose writer `fill` gives the members and finishes.

    One that `deflates` new members has no source, because their size is known only once they are written.
    """

    def lay_out() -> Source:
        fill(_Layout(sink := Collector(), alignment))
        return Concatenation(sink.parts)

    def outline() -> list[Source]:
        fill(_Outline(sink := Collector(), alignment))
        return sink.parts

    source = None if deflates else Deferred(None, lay_out)
    return Output(name, size, lambda sink: fill(ZipWriter(sink, alignment)), source, outline)


def unfit_name(name: str) -> str | None:
    """Why a zip archive cannot have a member of this name, or None if it can."""
    try:
        encoded = name.encode()
    except UnicodeEncodeError:
        return "a name in a zip archive must be UTF-8. Rename it"
    if b"\0" in encoded or len(encoded) > _MOST_IN_16_BITS:
        return f"a name in a zip archive has no NUL and at most {_MOST_IN_16_BITS:,} bytes. Rename it"
    return None


def _encode(name: str) -> bytes:
    is_usual = name.isascii() and len(name) <= _MOST_IN_16_BITS and "\0" not in name
    if not is_usual and (reason := unfit_name(name)):
        raise Refused(name[:80], reason)
    return name.encode()


def _zip64_field(numbers: Iterable[int]) -> bytes:
    return _field(ZIP64_FIELD, b"".join(number.to_bytes(8, "little") for number in numbers))


@lru_cache(maxsize=128)
def _padding_field(size: int) -> bytes:
    return _field(_PADDING_FIELD, bytes(size - 4)) if size else b""


def _field(kind: bytes, body: bytes) -> bytes:
    return kind + len(body).to_bytes(2, "little") + body
