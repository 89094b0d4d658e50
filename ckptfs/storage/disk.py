"""Every durable call on a local disk. Call them as `disk.rename(...)`: the crash tests replace them here."""

import errno
import fcntl
import os
import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from ckptfs.storage import progress, rclone
from ckptfs.storage.local import LocalFile
from ckptfs.storage.reflinks import block_size, runs_in
from ckptfs.storage.source import CHUNK, Bytes, Sink, Source

PUNCH_HOLE, COLLAPSE_RANGE, INSERT_RANGE = 0x03, 0x08, 0x20

_KEEP_SIZE = 0x01
_COPY_STEP, _SHARE_STEP = 32 << 20, 1 << 30
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EMLINK)
_FICLONE, _FICLONERANGE = 0x40049409, 0x4020940D  # fcntl has them only from Python 3.12
_NO_KERNEL_COPY = (errno.EXDEV, errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS, errno.EPERM)


def open_new(path: str, mode: int) -> int:
    # O_EXCL: a name left by a crash may be a link to live data, and must never be truncated.
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)


def write_at(descriptor: int, data: Bytes, offset: int) -> None:
    view = memoryview(data)
    while view:
        count = os.pwrite(descriptor, view, offset)
        view, offset = view[count:], offset + count


def copy_at(descriptor: int, offset: int, source: int, source_offset: int, size: int) -> int:
    return os.copy_file_range(source, descriptor, size, source_offset, offset)


def clone(descriptor: int, source: int) -> bool:
    """Make an empty file a reflink of `source`: a copy that takes no space until one of them is written.

    Returns False where the filesystem cannot.
    """
    return _reflink(descriptor, _FICLONE, source)


def clone_at(descriptor: int, offset: int, source: int, source_offset: int, size: int) -> bool:
    """As `clone`, for some whole blocks."""
    return _reflink(descriptor, _FICLONERANGE, struct.pack("qQQQ", source, source_offset, size, offset))


def can_share(file: LocalFile, directory: str) -> bool:
    """Whether a new file in `directory` can share the blocks of `file`. It is tried, on a file with no name."""
    try:
        probe = os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o600)
        try:
            descriptor = file.descriptor()
            return clone_at(probe, 0, descriptor.number, 0, block_size(file))
        finally:
            os.close(probe)
    except OSError:
        return False


def _reflink(descriptor: int, request: int, argument: int | bytes) -> bool:
    try:
        fcntl.ioctl(descriptor, request, argument)
    except OSError as error:
        if error.errno not in (*_NO_KERNEL_COPY, errno.ENOTTY, errno.EBADF, errno.EAGAIN):
            raise
        return False
    return True


def sync(descriptor: int) -> None:
    os.fsync(descriptor)


def sync_path(path: str) -> None:
    """Make a file's bytes, or a directory's names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network filesystems cannot sync a directory
            raise
    finally:
        os.close(descriptor)


def rename(source: str, target: str) -> None:
    os.replace(source, target)


def link(source: str, target: str, follow: bool = True) -> None:
    """Without `follow`, a symbolic link itself gets the second name."""
    os.link(os.path.realpath(source) if follow else source, target, follow_symlinks=follow)


def unlink(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def truncate(path: str, size: int) -> None:
    os.truncate(path, size)


def set_time(descriptor: int, mtime_ns: int) -> None:
    os.utime(descriptor, ns=(os.fstat(descriptor).st_atime_ns, mtime_ns))


def fallocate(descriptor: int, mode: int, offset: int, size: int) -> None:
    """Linux's call, with one of INSERT_RANGE, COLLAPSE_RANGE and PUNCH_HOLE. Python has it only with no mode."""
    _fallocate(descriptor, mode, offset, size)


def allocate(descriptor: int, offset: int, size: int) -> None:
    """Get blocks for bytes that are about to be written. No reader can tell, and the write reports any failure."""
    with suppress(OSError):
        _fallocate(descriptor, _KEEP_SIZE, offset, size)


def _fallocate(descriptor: int, mode: int, offset: int, size: int) -> None:
    import ctypes

    if (call := _fallocate_in_libc()) is None:
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
    if call(descriptor, mode, ctypes.c_int64(offset), ctypes.c_int64(size)):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


@cache
def _fallocate_in_libc() -> Callable[..., int] | None:
    import ctypes

    library = ctypes.CDLL(None, use_errno=True)
    return getattr(library, "fallocate64", None) or getattr(library, "fallocate", None)


def can_insert(directory: str, block: int) -> bool:
    """Whether a file there can have a block inserted, found and removed. It is tried, on a file with no name."""
    try:
        with open(os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o600), "r+b", buffering=0) as probe:
            probe.write(bytes(2 * block))
            _fallocate(probe.fileno(), INSERT_RANGE, block, block)
            _fallocate(probe.fileno(), PUNCH_HOLE, block, block)
            is_found = probe.seek(0, os.SEEK_HOLE) == block
            _fallocate(probe.fileno(), COLLAPSE_RANGE, block, block)
            return is_found
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise
        return False


def make_directory(path: str, mode: int = 0o777) -> None:
    os.mkdir(path, mode)


def remove_directory(path: str) -> None:
    """Remove it if it is there and empty."""
    try:
        os.rmdir(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENOTEMPTY, errno.EEXIST):
            raise


def remove_tree(path: str) -> None:
    import shutil  # it brings three compression libraries

    shutil.rmtree(path)


class FileSink(Sink):
    def __init__(self, descriptor: int, position: int = 0) -> None:
        self.descriptor = descriptor
        self.position = self._written = self._handed_over = position
        self._pending = bytearray()
        self._kernel_copies = hasattr(os, "copy_file_range")

    def write(self, data: Bytes) -> None:
        self.position += len(data)
        if len(data) < CHUNK // 8:
            self._pending += data
            if len(self._pending) >= CHUNK:
                self.flush()
        else:
            self.flush()
            write_at(self.descriptor, data, self._written)
            self._wrote(len(data))

    def flush(self) -> None:
        if self._pending:
            pending, self._pending = self._pending, bytearray()
            write_at(self.descriptor, pending, self._written)
            self._wrote(len(pending))

    def copy(self, source: Source) -> None:
        self.copy_all([source])

    def copy_all(self, sources: Iterable[Source]) -> None:
        for part in runs_in(sources):
            if isinstance(part, Source):
                super().copy(part)
                continue
            file, start, size = part
            done = 0
            if shareable := part.shareable(self.position):
                self._copy(file, start, shareable.start)
                done = shareable.start + self._share(file, start + shareable.start, len(shareable))
            self._copy(file, start + done, size - done)

    def _share(self, file: LocalFile, start: int, size: int) -> int:
        """Returns how many of the bytes the filesystem would share."""
        self.flush()
        done, descriptor = 0, file.descriptor()
        while done < size:
            step = min(_SHARE_STEP, size - done)
            is_shared = clone_at(self.descriptor, self._written, descriptor.number, start + done, step)
            file.check_unwritten(descriptor)
            if not is_shared:
                break
            done += step
            self.position = self._written = self._handed_over = self._written + step
            progress.advance(step)
        return done

    def _copy(self, file: LocalFile, start: int, size: int) -> None:
        if size >= CHUNK and self._copy_in_kernel(file, start, size):
            return
        buffer = memoryview(bytearray(min(CHUNK, size)))
        for done in range(0, size, CHUNK):
            file.read_into(start + done, chunk := buffer[: size - done])
            self.write(chunk)
            progress.advance(len(chunk))

    def _copy_in_kernel(self, file: LocalFile, start: int, size: int) -> bool:
        """Returns False where that is not possible."""
        if not self._kernel_copies:
            return False
        self.flush()
        done, descriptor = 0, file.descriptor()
        while done < size:
            step = min(_COPY_STEP, size - done)
            try:
                count = copy_at(self.descriptor, self._written, descriptor.number, start + done, step)
            except OSError as error:
                if done or error.errno not in _NO_KERNEL_COPY:
                    raise
                count = 0
            file.check_unwritten(descriptor)
            if not count:
                if done:
                    raise OSError(errno.EIO, "the copy ended early", file.path)
                self._kernel_copies = False
                return False
            done += count
            self.position += count
            self._wrote(count)
            progress.advance(count)
        return True

    def _wrote(self, count: int) -> None:
        self._written += count
        waiting = self._written - self._handed_over
        if waiting >= _COPY_STEP and hasattr(os, "posix_fadvise"):
            # This starts the disk writing, so that the final fsync has little left to wait for.
            os.posix_fadvise(self.descriptor, self._handed_over, waiting, os.POSIX_FADV_DONTNEED)
            self._handed_over = self._written


@contextmanager
def _durable(descriptor: int, position: int) -> Iterator[FileSink]:
    try:
        sink = FileSink(descriptor, position)
        yield sink
        sink.flush()
        sync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def create(path: str, like: str | None = None) -> Iterator[FileSink]:
    """A new file, synced on leaving. It takes the mode and, if allowed, the owner of the file `like`."""
    model = os.stat(like) if like and os.path.exists(like) else None
    with _durable(open_new(path, 0o600 if model else 0o666), 0) as sink:
        if model:
            with suppress(OSError):
                os.fchown(sink.descriptor, -1, model.st_gid)
                os.fchown(sink.descriptor, model.st_uid, -1)
            with suppress(PermissionError):  # filesystems without modes
                os.fchmod(sink.descriptor, model.st_mode & 0o777)
        yield sink
    if rclone.holds(path):
        rclone.fix_time(path, model)


@contextmanager
def append(path: str, size: int) -> Iterator[Sink]:
    """Add to a file of `size` bytes, synced on leaving."""
    with _durable(os.open(path, os.O_WRONLY | os.O_NOFOLLOW), size) as sink:
        yield sink


@contextmanager
def replace(path: str) -> Iterator[Sink]:
    """A file that appears whole, or not at all."""
    directory, name = os.path.split(os.path.abspath(path))
    temporary = os.path.join(directory, f".{name[:50]}.ckptfs-{os.urandom(4).hex()}")
    try:
        with create(temporary, like=path) as sink:
            yield sink
        rename(temporary, path)
    except BaseException:
        unlink(temporary)
        raise
    sync_path(directory)


def link_or_copy(source: str, target: str, follow: bool = True) -> None:
    try:
        link(source, target, follow)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS and not rclone.holds(os.path.dirname(target)):
            raise
        with create(target, like=source) as sink:
            sink.copy(LocalFile(source))


def make_directories(path: str, mode: int = 0o777) -> None:
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        make_directories(parent)
        try:
            make_directory(path, mode)
        except FileExistsError:
            if not os.path.isdir(path):
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from None
        sync_path(parent)


def free_space(directory: str) -> int:
    """Some network filesystems report zero for everything, which is taken to mean no limit."""
    usage = os.statvfs(directory)
    return usage.f_bavail * usage.f_frsize if usage.f_blocks else sys.maxsize


@contextmanager
def locked(directory: str) -> Iterator[None]:
    """Be the only ckptfs that writes in `directory`. The lock leaves no file, and dies with its process."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                progress.start(f"Waiting for another commit in {directory}", 0)
                time.sleep(0.02)
            except OSError as error:
                if error.errno not in (errno.EBADF, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
                break  # a network filesystem that cannot lock a directory
        yield
    finally:
        os.close(descriptor)
