"""The writes that `commit --patch` and its recovery make in one file. `commit/patch.py` has their order.

Each is synced before it returns, and can be interrupted and made again. Once a file is blocked, only a file that
starts with its marker is written in, so one that another program has saved since is safe.
"""

import errno
import fcntl
import os
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce

from ckptfs import formats, storage
from ckptfs.commit.record import PatchRecord, temporary_prefix
from ckptfs.errors import Busy, CkptfsError, Damaged, Stale
from ckptfs.formats.interface import Location
from ckptfs.formats.patching import BLOCKER_SIZE, MARKER_SIZE
from ckptfs.messages import phrase
from ckptfs.storage import Source, disk, progress
from ckptfs.tensors.ranges import Range

_SAMPLES, _SAMPLE_SIZE = 32, 1024


def sample(contents: Source) -> int:
    """A checksum of the size, and of a few bytes from all over. The marker's place is left out."""
    crc, last = zlib.crc32(b"%d" % contents.size), max(contents.size - _SAMPLE_SIZE, MARKER_SIZE)
    for offset in sorted({MARKER_SIZE + (last - MARKER_SIZE) * n // _SAMPLES for n in range(_SAMPLES + 1)}):
        crc = zlib.crc32(contents.read(offset, _SAMPLE_SIZE), crc)
    return crc


def first_hole(descriptor: int, offset: int = 0) -> int:
    """The file's size, if it has none from `offset` on."""
    return os.lseek(descriptor, offset, os.SEEK_HOLE)


def overtaken(path: str) -> Stale:
    return Stale(path, "another program wrote it meanwhile, so it was left alone", phrase("See: `status`"))


class PatchedFile:
    def __init__(self, location: Location, record: PatchRecord) -> None:
        self.record, self.path = record, location.path(record.name)
        self._location, self._marker = location, bytes.fromhex(record.marker)

    def is_blocked(self) -> bool:
        """Also if a power loss tore the write that put the marker there, or the one that took it away."""
        head = self._head()
        old, new = bytes.fromhex(self.record.old_head), bytes.fromhex(self.record.new_head)
        if len(head) < MARKER_SIZE or head in (old, new):
            return False
        return all(byte in known for byte, *known in zip(head, self._marker, old, new, strict=True))

    def looks(self, patched: bool) -> bool:
        """Whether it seems to be wholly the patched file, or wholly the old one."""
        head = self._head().hex()
        return head == (self.record.new_head if patched else self.record.old_head) and self._has_body(patched)

    def _head(self) -> bytes:
        """Its first bytes. There are none if it is gone, or is no longer a plain file."""
        status = storage.stat(self.path)
        is_plain = status and not (status.is_directory or os.path.islink(self.path))
        return storage.open_file(self.path).read(0, MARKER_SIZE) if is_plain else b""

    def _has_body(self, patched: bool) -> bool:
        return sample(storage.open_file(self.path)) == (self.record.new_sample if patched else self.record.old_sample)

    def require_body(self, patched: bool) -> None:
        """The last look before a file is declared whole."""
        if not self._has_body(patched):
            raise self._unknown_state()

    def require_replaced(self, has_company: bool) -> None:
        """Before its saved bytes are given up: another program must have saved, not moved or damaged ours.

        With the company of files that are still blocked, the checkpoint cannot be opened to see that it is whole.
        """
        with suppress(CkptfsError):
            if has_company and self._starts_as_format():
                return
            if not (has_company or formats.open_checkpoint(self._location).damage):
                return
        hidden = self._location.path(temporary_prefix(self._location))
        raise Damaged(
            self.path,
            phrase("was moved or damaged while `commit --patch` was unfinished"),
            f"Put it back as it was. If the checkpoint is not wanted, delete it and {hidden}*",
        )

    def _starts_as_format(self) -> bool:
        """Whether it has the bytes that the format is known by, which are those that its blocker keeps."""
        start = storage.open_file(self.path).read(0, BLOCKER_SIZE)
        return len(start) == BLOCKER_SIZE and all(
            kept in (0xFF, byte) for kept, byte in zip(self._marker, start, strict=False)
        )

    def _unknown_state(self) -> Damaged:
        return Damaged(
            self.path,
            phrase("is not as `commit --patch` left it, so it stays unloadable"),
            "If this is a copy, run the same command on the original. Keep the hidden files beside it",
        )

    @contextmanager
    def _opened(self, mode: int = os.O_RDWR) -> Iterator[int]:
        descriptor = os.open(self.path, mode | os.O_NOFOLLOW)
        try:
            yield descriptor
            disk.sync(descriptor)
        finally:
            os.close(descriptor)

    def _require_marker(self, descriptor: int) -> None:
        if os.pread(descriptor, MARKER_SIZE, 0) != self._marker:
            raise overtaken(self.path)

    def block(self) -> None:
        record = self.record
        with self._opened() as descriptor:
            # A pipeline and its component are locked by different directories.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Busy(self.path, "another program has locked it", "Try again when that has ended") from None
            except OSError:  # a filesystem with no locks
                pass
            status = os.fstat(descriptor)
            found = status.st_ino, status.st_size, status.st_mtime_ns, status.st_nlink
            if found != (record.inode, record.size, record.old_time, 1):
                raise overtaken(self.path)
            disk.write_at(descriptor, self._marker, 0)

    def grow(self) -> None:
        record = self.record
        if record.growth:
            with self._opened() as descriptor:
                self._require_marker(descriptor)
                if record.split == record.size:
                    disk.truncate(self.path, record.size + record.growth)
                else:
                    disk.fallocate(descriptor, disk.INSERT_RANGE, record.split, record.growth)

    def write(self, runs: Source) -> None:
        """`runs` has the new bytes of the record's runs, end to end."""
        with self._opened() as descriptor:
            for size in self._writing(descriptor, runs):
                progress.advance(size)

    def put_back(self, saved: storage.File, start: int, size: int) -> None:
        """Make it as it was after `grow`, from its part of the saved bytes. That cannot be cancelled."""
        record, runs = self.record, Range(saved, start, size)
        if reduce(lambda crc, chunk: zlib.crc32(chunk, crc), runs.chunks(), 0) != record.crc:
            raise Damaged(saved.path, f"has the bytes that {self.path} needs, and is damaged", "Copy it again")
        with self._opened() as descriptor:
            if os.fstat(descriptor).st_size != record.size + record.growth:
                raise self._unknown_state()
            deque(self._writing(descriptor, runs), maxlen=0)
            if record.split < record.size:
                disk.fallocate(descriptor, disk.PUNCH_HOLE, record.split, record.growth)

    def _writing(self, descriptor: int, runs: Source) -> Iterator[int]:
        """Write all but the marker's place, and give the size of each piece."""
        place = 0
        for start, size in self.record.runs:
            offset = max(start, MARKER_SIZE)
            for chunk in Range(runs, place + offset - start, max(start + size - offset, 0)).chunks():
                self._require_marker(descriptor)
                disk.write_at(descriptor, chunk, offset)
                offset += len(chunk)
                yield len(chunk)
            place += size

    def shrink(self) -> None:
        """Undo `grow`, however far that or an earlier `shrink` came.

        ext4 and XFS move a file's extents in many transactions, and have the file at its larger size throughout. So
        a crash can leave the gap anywhere between its place and the end. It is the file's only hole.
        """
        record = self.record
        with self._opened() as descriptor:
            size = os.fstat(descriptor).st_size
            if size == record.size:
                return
            if size != record.size + record.growth:
                raise self._unknown_state()
            if record.split < record.size:
                hole = first_hole(descriptor)
                if not record.split <= hole < size:
                    raise self._unknown_state()
                if hole < record.size:
                    end = hole + record.growth
                    if _next_data(descriptor, hole) != end or first_hole(descriptor, end) != size:
                        raise self._unknown_state()
                    disk.fallocate(descriptor, disk.COLLAPSE_RANGE, hole, record.growth)
                    return
            disk.truncate(self.path, record.size)

    def unblock(self, patched: bool) -> None:
        with self._opened() as descriptor:
            disk.write_at(descriptor, bytes.fromhex(self.record.new_head if patched else self.record.old_head), 0)
            self._set_time(descriptor, patched)

    def finish_unblocking(self, patched: bool) -> None:
        """For a file that `looks` whole. A crash may have come between its first bytes and its time, or its sync."""
        if os.stat(self.path).st_ino == self.record.inode:
            with self._opened(os.O_RDONLY) as descriptor:  # perhaps it was never blocked because it cannot be written
                self._set_time(descriptor, patched)

    def _set_time(self, descriptor: int, patched: bool) -> None:
        """Stages know a file by its time: the old one keeps their edits valid, and the new one says they landed."""
        with suppress(PermissionError):  # someone other than its owner is recovering it
            disk.set_time(descriptor, self.record.new_time if patched else self.record.old_time)


def _next_data(descriptor: int, offset: int) -> int | None:
    try:
        return os.lseek(descriptor, offset, os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return None
