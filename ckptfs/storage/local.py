"""Reading local files, pinned to the bytes that they had when opened.

A file usually keeps its descriptor, and so outlives a rename or an unlink. Where a checkpoint has too many files for
that they are *lazy*: only the latest few stay open, and another is opened again by its path when it is read.
"""

import _thread
import fcntl
import gc
import os
import resource
import stat
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ckptfs.errors import CkptfsError, Damaged, FormatError, NotFound, Stale, StorageError
from ckptfs.storage import rclone
from ckptfs.storage.overwritten import Overwritten, read_before
from ckptfs.storage.source import File

_WORTH_A_THREAD = 4 << 20
# How many files of one checkpoint keep their descriptors, and how many lazy files of all checkpoints are open at once.
_MOST_KEPT = 1024
_MOST_LAZY = 64
_FS_IOC_GETVERSION = 0x80087601
# The kernel tells a FUSE filesystem of a close only after that has returned.
_RELEASE_SECONDS = 0.05

_open_files: "weakref.WeakSet[LocalFile]" = weakref.WeakSet()
_lazy_files: "deque[weakref.ref[LocalFile]]" = deque()
_lock = threading.Lock()


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _descriptor_limit() -> int:
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return sys.maxsize if hard_limit == resource.RLIM_INFINITY else hard_limit


def _open(path: str) -> int:
    # O_NONBLOCK: a named pipe must not hang us.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit != hard_limit and descriptor > min(128, soft_limit // 2):  # shards can outnumber the soft limit
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return descriptor


def _identity(descriptor: int) -> tuple[int, int, bytes]:
    """A deleted file's inode number is soon used again. Its generation, where the filesystem tells it, is not."""
    status = os.fstat(descriptor)
    try:
        generation = fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, bytes(8))
    except OSError:
        generation = b""
    return status.st_dev, status.st_ino, generation


def _close(descriptor: int) -> None:
    """The last close of a large file that a commit replaced frees its blocks, and nobody need wait for that."""
    with suppress(OSError, RuntimeError):
        status = os.fstat(descriptor)
        if not status.st_nlink and status.st_size >= _WORTH_A_THREAD:
            _thread.start_new_thread(os.close, (descriptor,))  # `threading` takes locks, which a finalizer must not
            return
    with suppress(OSError):  # rclone fails the close of a file that was replaced while open
        os.close(descriptor)


class Descriptor:
    """An open file. It closes when dropped, so keep this object for as long as its `number` is in use."""

    def __init__(self, path: str) -> None:
        self.number = _open(path)
        self._closer = weakref.finalize(self, _close, self.number)
        self._closer.atexit = False

    def close(self) -> None:
        self.number = -1  # a late read must fail, not reach the number's next file
        self._closer()


def _read(descriptor: Descriptor, offset: int, buffer: memoryview) -> int:
    done = 0
    while done < len(buffer) and (count := os.preadv(descriptor.number, [buffer[done:]], offset + done)):
        done += count
    return done


def _read_in_halves(descriptor: Descriptor, offset: int, buffer: memoryview) -> int:
    """From the page cache, the time goes on copying and on faulting in the buffer, which two cores can share."""
    from concurrent.futures import ThreadPoolExecutor

    half = len(buffer) // 2
    with ThreadPoolExecutor(1) as helper:
        second = helper.submit(_read, descriptor, offset + half, buffer[half:])
        return _read(descriptor, offset, buffer[:half]) + second.result()


class _Past(NamedTuple):
    """The patches that this process has made in a file since it was opened. Each change of them is a new object."""

    patches: tuple[Overwritten, ...] = ()
    # While another is being made: set when it ends.
    ending: threading.Event | None = None


class LocalFile(File):
    """A file on a local disk, one `among` so many of a checkpoint. If another program writes in it, reads are Stale.

    If it is lazy, they are also Stale once it has been replaced or deleted, unless it still happens to be open.
    """

    def __init__(self, path: str, among: int = 1) -> None:
        self.path = path
        rclone.restore_time(path)
        try:
            descriptor = Descriptor(path)
        except (FileNotFoundError, NotADirectoryError):
            raise NotFound(path, "no such file") from None
        except OSError as error:
            raise StorageError.of(error, path) from None
        self._descriptor: Descriptor | None = descriptor
        self._is_closed = self._is_replaced = False
        self._past = _Past()
        status = os.fstat(descriptor.number)
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(path, "not a regular file")
        rclone.keep_time(path, descriptor.number, status)
        self._size, self.mtime_ns = status.st_size, status.st_mtime_ns
        self._stamp: tuple[int, int, int] | None = _stamp(status)
        with _lock:
            _open_files.add(self)
        if among > 1 and among > min(_MOST_KEPT, _descriptor_limit() // 4):
            self._identity = _identity(descriptor.number)
            self._keep_for_now(descriptor)

    def descriptor(self) -> Descriptor:
        """A lazy file is opened again if need be. Call `check_unwritten` after reading from the descriptor."""
        if descriptor := self._descriptor:
            return descriptor
        if self._is_closed:
            raise StorageError(self.path, "is closed")
        try:
            descriptor = None if self._is_replaced else Descriptor(self.path)
        except (FileNotFoundError, NotADirectoryError):
            descriptor = None
        except OSError as error:
            raise StorageError.of(error, self.path) from None
        if descriptor is None or _identity(descriptor.number) != self._identity:
            raise Stale(self.path, "was replaced or deleted since it was opened", "Open the checkpoint again")
        self._keep_for_now(descriptor)
        return descriptor

    def _keep_for_now(self, descriptor: Descriptor) -> None:
        """The lazy file that was opened longest ago gives its descriptor up, which closes after any read under way."""
        most = min(_MOST_LAZY, _descriptor_limit() // 8)
        with _lock:
            self._descriptor = descriptor
            _lazy_files.append(weakref.ref(self))
            while len(_lazy_files) > most:
                if (oldest := _lazy_files.popleft()()) is not None:
                    oldest._descriptor = None

    @property
    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while True:  # a read that one of our own patches overlaps is made again
            past = self._past
            if past.ending:
                past.ending.wait()
                continue
            try:
                read_before(past.patches, offset, buffer, self._read_as_it_is)
            except CkptfsError:
                if past is self._past:
                    raise
            if past is self._past:
                return

    def _read_as_it_is(self, offset: int, buffer: memoryview) -> None:
        descriptor = self.descriptor()
        try:
            done = (_read_in_halves if len(buffer) >= _WORTH_A_THREAD else _read)(descriptor, offset, buffer)
        except OSError as error:
            raise StorageError.of(error, self.path) from None
        self._check_stamp(descriptor)
        if done < len(buffer):
            raise Damaged(self.path, f"ends early, at byte {self._size:,}", "Copy or download it again")

    def extent(self) -> tuple[File, int] | None:
        return None if any(self._past) else (self, 0)

    def check_unwritten(self, descriptor: Descriptor) -> None:
        if any(self._past):
            raise Stale(self.path, "was patched while it was being copied", "Try again")
        self._check_stamp(descriptor)

    def _check_stamp(self, descriptor: Descriptor) -> None:
        stamp = self._stamp
        # The stamp is read twice because our own append may begin in between.
        if stamp and not self._has(stamp, descriptor.number) and stamp is self._stamp:
            raise Stale(self.path, "another program overwrote it", "Open the checkpoint again")

    def is_current(self) -> bool:
        if any(self._past):
            return False
        try:
            return (stamp := self._stamp) is None or self._has(stamp, self.path)
        except OSError:
            return False

    def _has(self, stamp: tuple[int, int, int], file: int | str) -> bool:
        return stamp == _stamp(os.stat(file)) or (rclone.restore_time(self.path) and stamp == _stamp(os.stat(file)))

    def close(self) -> None:
        # It takes no lock, since finalizers call it.
        descriptor, self._is_closed, self._stamp = self._descriptor, True, None
        self._descriptor = None
        if descriptor:
            descriptor.close()

    def can_append(self) -> bool:
        try:
            status = os.lstat(self.path)
        except OSError:
            return False
        alone = stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and not rclone.holds(self.path)
        return alone and bool(status.st_mode & stat.S_IWUSR) and os.access(self.path, os.W_OK)


@contextmanager
def closing_dropped_files(in_use: Callable[[], Iterable[File]] = tuple) -> Iterator[None]:
    """At its end, close the files that were opened in it, or were `in_use`, if nothing needs them any more.

    A file usually closes when it is dropped. But a pickle may have cycles, and the collector can wait for long, while
    a file that a commit replaced keeps its space on disk. A collection takes a second once a framework is loaded.
    """
    with _lock:
        others = weakref.WeakSet(set(_open_files).difference(in_use()))
    try:
        yield
    finally:
        with _lock:
            has_leftovers = any(file._descriptor for file in set(_open_files).difference(others, in_use()))
        if has_leftovers:
            gc.collect()


@contextmanager
def closed_for_replacing(path: str) -> Iterator[None]:
    """Our readers let go of a file before it is replaced. If that fails, they open it again when they need it."""
    with _lock:
        readers = [file for file in _open_files if file.path == path and not file._is_replaced]
    for file in readers:
        if file._descriptor:
            file._identity = _identity(file._descriptor.number)
        file._is_replaced, file._descriptor = True, None
    if readers:
        time.sleep(_RELEASE_SECONDS)
    try:
        yield
    except BaseException:
        for file in readers:
            file._is_replaced = not file.is_current()
        raise


@contextmanager
def own_append(path: str) -> Iterator[None]:
    """While we grow a file or cut that growth off again, our own readers must not take it for an overwrite."""
    before = _stamp(os.stat(path))
    readers = _readers_of(before)
    for file in readers:
        file._stamp = None
    try:
        yield
    finally:
        for file in readers:
            file._stamp = _stamp_now(file) or before


@contextmanager
def own_patch(path: str, outcome: Callable[[], Overwritten | None]) -> Iterator[None]:
    """Our own readers of a file wait while we patch it, and then go on getting the bytes that it had.

    `outcome` says at the end what was done. With None, they judge the file by its size and time, as ever.
    """
    readers = {file: file._past.patches for file in _readers_of(_stamp(os.stat(path)))}
    ending = threading.Event()
    try:
        for file, patches in readers.items():
            file._past = _Past(patches, ending)
        yield
    finally:
        patch = None
        try:
            patch = outcome()
        finally:
            for file, patches in readers.items():
                if patch:
                    file._stamp = _stamp_now(file) or file._stamp
                file._past = _Past((*patches, patch) if patch else patches)
            ending.set()


def _readers_of(stamp: tuple[int, int, int]) -> list[LocalFile]:
    with _lock:
        return [file for file in _open_files if file._stamp == stamp]


def _stamp_now(file: LocalFile) -> tuple[int, int, int] | None:
    try:
        descriptor = file.descriptor()
        return _stamp(os.fstat(descriptor.number))
    except (OSError, CkptfsError):  # closed or replaced meanwhile
        return None
