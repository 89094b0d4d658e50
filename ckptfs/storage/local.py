"""Reading local files, pinned to the bytes that they had when opened."""

import _thread
import gc
import os
import resource
import stat
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from ckptfs.errors import Damaged, FormatError, NotFound, Stale, StorageError
from ckptfs.storage.source import File

_WORTH_A_THREAD = 4 << 20

_open_files: "weakref.WeakSet[LocalFile]" = weakref.WeakSet()
_lock = threading.Lock()


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _open(path: str) -> int:
    # O_NONBLOCK: a named pipe must not hang us.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if descriptor > 128:  # a checkpoint can have more shards than the usual soft limit allows
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return descriptor


def _close(descriptor: int) -> None:
    """The last close of a large file that a commit replaced frees its blocks, and nobody need wait for that."""
    with suppress(OSError, RuntimeError):
        status = os.fstat(descriptor)
        if not status.st_nlink and status.st_size >= _WORTH_A_THREAD:
            _thread.start_new_thread(os.close, (descriptor,))  # `threading` takes locks, which a finalizer must not
            return
    os.close(descriptor)


class LocalFile(File):
    """Holds a descriptor, so it outlives a rename or unlink, and notices a write in place."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self.descriptor = _open(path)
        except (FileNotFoundError, NotADirectoryError):
            raise NotFound(path, "no such file") from None
        except OSError as error:
            raise StorageError.of(error, path) from None
        self._closer = weakref.finalize(self, _close, self.descriptor)
        self._closer.atexit = False
        status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(path, "not a regular file")
        self._size, self.mtime_ns = status.st_size, status.st_mtime_ns
        self._stamp: tuple[int, int, int] | None = _stamp(status)
        with _lock:
            _open_files.add(self)

    @property
    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        try:
            done = (self._read_in_halves if len(buffer) >= _WORTH_A_THREAD else self._read)(offset, buffer)
        except OSError as error:
            raise StorageError.of(error, self.path) from None
        self.check_unwritten()
        if done < len(buffer):
            raise Damaged(self.path, f"ends early, at byte {self._size:,}", "Copy or download it again")

    def _read(self, offset: int, buffer: memoryview) -> int:
        done = 0
        while done < len(buffer) and (count := os.preadv(self.descriptor, [buffer[done:]], offset + done)):
            done += count
        return done

    def _read_in_halves(self, offset: int, buffer: memoryview) -> int:
        """From the page cache, the time goes on copying and on faulting in the buffer, which two cores can share."""
        from concurrent.futures import ThreadPoolExecutor

        half = len(buffer) // 2
        with ThreadPoolExecutor(1) as helper:
            second = helper.submit(self._read, offset + half, buffer[half:])
            return self._read(offset, buffer[:half]) + second.result()

    def check_unwritten(self) -> None:
        stamp = self._stamp
        # The stamp is read twice because our own append may begin in between.
        if stamp and stamp != _stamp(os.fstat(self.descriptor)) and stamp is self._stamp:
            raise Stale(self.path, "another program overwrote it", "Open the checkpoint again")

    def is_current(self) -> bool:
        try:
            return self._stamp in (None, _stamp(os.stat(self.path)))
        except OSError:
            return False

    def close(self) -> None:
        # It takes no lock, since finalizers call it. A late read must fail, not reach the number's next file.
        self.descriptor, self._stamp = -1, None
        self._closer()

    def can_append(self) -> bool:
        try:
            status = os.lstat(self.path)
        except OSError:
            return False
        alone = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
        return alone and bool(status.st_mode & stat.S_IWUSR) and os.access(self.path, os.W_OK)


@contextmanager
def closing_dropped_files(in_use: Callable[[], Iterable[File]] = tuple) -> Iterator[None]:
    """At its end, close the files that were opened in it, or were `in_use`, if nothing needs them any more.

    A file closes when it is dropped, but a parsed index may have cycles, and the collector can wait for long.
    Until then a file that a commit replaced keeps its space on disk.
    """
    with _lock:
        others = weakref.WeakSet(set(_open_files).difference(in_use()))
    try:
        yield
    finally:
        with _lock:
            has_leftovers = any(file.descriptor >= 0 for file in set(_open_files).difference(others, in_use()))
        if has_leftovers:
            gc.collect()


@contextmanager
def own_append(path: str) -> Iterator[None]:
    """While we grow a file or cut that growth off again, our own readers must not take it for an overwrite."""
    before = _stamp(os.stat(path))
    with _lock:
        readers = [file for file in _open_files if file._stamp == before]
    for file in readers:
        file._stamp = None
    try:
        yield
    finally:
        for file in readers:
            with suppress(OSError):  # closed meanwhile
                file._stamp = _stamp(os.fstat(file.descriptor))
