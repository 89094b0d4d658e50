"""Reading an archive's directory."""

import hashlib
import struct
import zipfile
from functools import cached_property

from ckptfs.errors import Corrupt, FormatError
from ckptfs.formats.zip import accounting
from ckptfs.formats.zip.directory import BEST_DEFLATE_RATIO, usual_directory
from ckptfs.formats.zip.member import DEFLATED, LOCAL_HEADER, STORED, Member
from ckptfs.storage import File
from ckptfs.storage.stream import Stream
from ckptfs.tensors import limits

_ENCRYPTED = 1


class Archive:
    """Opening reads only the directory. Of two members with one name the later counts, as in `zipfile`."""

    def __init__(self, file: File, verify: bool = True) -> None:
        self.file = file
        if usual := usual_directory(file, verify):
            self._listed, self._directory_start, self.comment = *usual, b""
        else:
            self._listed, self._directory_start, self.comment = _any_directory(file, verify)
        self.members = {member.name: member for member in self._listed}
        if sum(member.stored_size for member in self.members.values()) > file.size:
            raise Corrupt(file.path, "the members of this zip archive overlap", "Copy or download it again")

    @property
    def page_size(self) -> int:
        """How much to read at once, to read every member's header. Where members are small, that covers many."""
        return 64 << 10 if self.file.size < len(self._listed) << 12 else 4 << 10

    @cached_property
    def unaccounted(self) -> list[str]:
        """What the file holds besides `members`. This reads every member's header."""
        return accounting.unaccounted(self.file, self._listed, self._directory_start, self.page_size)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes with any member's name or contents."""
        members = self.members.values()
        listing = [(member.name, member.size, member.crc) for member in members]
        version = "" if all(member.has_crc for member in members) else self.file.version
        return hashlib.sha256(ascii((listing, version)).encode()).hexdigest()


def _any_directory(file: File, verify: bool) -> tuple[list[Member], int, bytes]:
    entries, start, comment = _read_directory(file)
    entries.reverse()
    members = []
    times: dict[tuple[int, ...], tuple[int, ...]] = {}
    while entries:  # each is let go at once: it takes three times the memory of a member
        entry = entries.pop()
        members.append(_member(file, entry, times.setdefault(entry.date_time, entry.date_time), verify))
    return members, start, comment


def _read_directory(file: File) -> tuple[list[zipfile.ZipInfo], int, bytes]:
    """Its entries, where it starts, and the archive's comment."""
    try:
        with zipfile.ZipFile(_Stream(file)) as archive:
            return archive.infolist(), archive.start_dir, archive.comment
    except (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, ValueError, struct.error):
        raise Corrupt(
            file.path,
            f"truncated or damaged: no whole zip directory ends its {file.size:,} bytes",
            "If it is not still being written, copy or download it again",
        ) from None


def _member(file: File, entry: zipfile.ZipInfo, modified: tuple[int, ...], verify: bool) -> Member:
    name, size, stored_size = entry.filename, entry.file_size, entry.compress_size
    if entry.flag_bits & _ENCRYPTED or entry.compress_type not in (STORED, DEFLATED):
        raise FormatError(
            file.path,
            f"{name} in it is encrypted, or compressed by another method than deflate",
            "Unpack the archive and pack it again with: zip -0",
        )
    is_deflated = entry.compress_type == DEFLATED
    size_is_possible = size <= stored_size * BEST_DEFLATE_RATIO if is_deflated else size == stored_size
    if not size_is_possible or not 0 <= entry.header_offset <= file.size - LOCAL_HEADER.size - stored_size:
        raise Corrupt(file.path, f"{name} in it has an impossible size or place", "Copy or download it again")
    return Member(
        file,
        name,
        size,
        stored_size if is_deflated else size,
        entry.CRC,
        is_deflated,
        entry.header_offset,
        modified,
        verify,
        entry.comment,
        entry.flag_bits,
        entry.orig_filename,
    )


class _Stream(Stream):
    """`zipfile` reads all of the directory at once, however large that claims to be."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._path = file.path

    def read(self, size: int = -1) -> bytes:
        limits.check(f"{self._path}: the size of its zip directory", size, limits.INDEX_BYTES)
        return super().read(size)
