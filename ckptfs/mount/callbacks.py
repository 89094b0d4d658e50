"""libfuse's callbacks, with C's arguments, turned into calls on a Filesystem."""

import ctypes
import errno
import itertools
import os
import stat
import traceback
from collections.abc import Callable
from typing import Any

from ckptfs.errors import CkptfsError, NotFound
from ckptfs.mount.errnos import errno_of
from ckptfs.mount.reading import Reading
from ckptfs.tensors.paths import NAME_MAX, decode, encode
from ckptfs.vfs.interface import Filesystem, Handle

_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
_MAY_EDIT = frozenset(["create", "truncate", "flush", "fsync", "release", "unlink", "mkdir", "rmdir"])
_WRITABLE_BUFFER = 0x200
# Python and C size their buffers by it, and np.load fills two of those only to read a header.
_BLOCK_SIZE = 4096

_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def _name(path: bytes) -> str:
    return decode(path[1:])


class Callbacks:
    def __init__(
        self, filesystem: Filesystem, mount_point: str, space: str, stat_type: Any, filler_flags: tuple[int, ...]
    ) -> None:
        self._filesystem, self._space, self._stat_type, self._filler_flags = filesystem, space, stat_type, filler_flags
        self._handles: dict[int, Handle] = {}
        self._directories: dict[int, str] = {}
        self._numbers = itertools.count(1)
        self.reading = Reading(mount_point)
        self._owner = os.getuid(), os.getgid()

    def guarded(self, call: Callable[..., int | None], *arguments: Any) -> int:
        try:
            return call(*arguments) or 0
        except Exception as error:
            if not isinstance(error, CkptfsError):
                traceback.print_exc()
            # Tools look for absent files all the time.
            if not (isinstance(error, NotFound) and call.__name__ != "write"):
                self._filesystem.note_refusal(call.__name__, error)
            return -errno_of(error)
        finally:
            if call.__name__ in _MAY_EDIT:
                self._filesystem.after_writing()

    def getattr(self, path: bytes | None, buffer: Any, info: Any = None) -> None:
        handle = self._handles.get(info.contents.fh) if info else None
        if handle:
            mode, size, mtime_ns = handle.attributes()
        else:
            name = self._directories[info.contents.fh] if path is None else _name(path)
            mode, size, mtime_ns = self._filesystem.attributes(name)
        buffer[0] = self._stat_type()
        status = buffer.contents
        status.st_mode, status.st_size, status.st_nlink = mode, size, 1
        status.st_uid, status.st_gid = self._owner
        status.st_blocks, status.st_blksize = -(-size // 512), _BLOCK_SIZE
        time = status.st_mtimespec
        time.tv_sec, time.tv_nsec = divmod(mtime_ns, 10**9)
        status.st_atimespec = status.st_ctimespec = time

    def access(self, path: bytes, mode: int) -> int:
        allowed = self._filesystem.attributes(_name(path)).mode >> 6
        return -errno.EACCES if mode & ~allowed & 0o7 else 0

    def opendir(self, path: bytes, info: Any) -> None:
        info.contents.fh = number = next(self._numbers)
        self._directories[number] = _name(path)

    def readdir(self, _path: bytes | None, buffer: Any, fill: Any, _offset: int, info: Any, *_: Any) -> None:
        status = self._stat_type()
        listing = self._filesystem.listing(self._directories[info.contents.fh])
        for name, status.st_mode in {".": stat.S_IFDIR, "..": stat.S_IFDIR, **listing}.items():
            if fill(buffer, encode(name), status, 0, *self._filler_flags):
                break

    def releasedir(self, _path: bytes | None, info: Any) -> None:
        del self._directories[info.contents.fh]

    def readlink(self, path: bytes, buffer: Any, size: int) -> None:
        target = encode(self._filesystem.read_link(_name(path)))[: size - 1] + b"\0"
        ctypes.memmove(buffer, target, len(target))

    def open(self, path: bytes, info: Any) -> int:
        try:
            self._keep(path, self._filesystem.open(_name(path), info.contents.flags), info.contents)
        except NotFound:
            return -errno.ESTALE  # the kernel had the name from before: it now looks again, and may create the file
        return 0

    def create(self, path: bytes, _mode: int, info: Any) -> None:
        self._keep(path, self._filesystem.create(_name(path), info.contents.flags), info.contents)

    def _keep(self, path: bytes, handle: Handle, info: Any) -> None:
        number = info.fh = next(self._numbers)
        info.direct_io = self.reading.opened(number, path, handle.reads) or handle.direct_io
        info.keep_cache = handle.keep_cache
        self._handles[number] = handle

    def read(self, _path: bytes | None, buffer: Any, size: int, offset: int, info: Any) -> int:
        info = info.contents
        if not info.lock_owner:  # which the kernel leaves out where it reads for its page cache
            self.reading.note_paged(info.fh)
        return self._handles[info.fh].read_into(offset, _memory_at(buffer, size, _WRITABLE_BUFFER))

    def write(self, _path: bytes | None, buffer: Any, size: int, offset: int, info: Any) -> int:
        self._handles[info.contents.fh].write(offset, _memory_at(buffer, size, _WRITABLE_BUFFER))
        return size

    def truncate(self, path: bytes, size: int, info: Any = None) -> None:
        if info:
            self._handles[info.contents.fh].truncate(size)
        else:
            self._filesystem.truncate(_name(path), size)

    def flush(self, _path: bytes | None, info: Any) -> None:
        self._handles[info.contents.fh].flush()

    def fsync(self, _path: bytes | None, _data_only: int, info: Any) -> None:
        self._handles[info.contents.fh].sync()

    def fsyncdir(self, *_: Any) -> None:
        self._filesystem.sync()

    def release(self, _path: bytes | None, info: Any) -> None:
        self.reading.released(info.contents.fh)
        self._handles.pop(info.contents.fh).release()

    def unlink(self, path: bytes) -> None:
        self._filesystem.unlink(_name(path))

    def mkdir(self, path: bytes, _mode: int) -> None:
        self._filesystem.make_directory(_name(path))

    def rmdir(self, path: bytes) -> None:
        self._filesystem.remove_directory(_name(path))

    def rename(self, old: bytes, new: bytes, flags: int = 0) -> int:
        # The kernel has already checked NOREPLACE.
        if flags & ~(_RENAME_NOREPLACE | _RENAME_EXCHANGE):
            return -errno.EINVAL
        source, target, exchange = _name(old), _name(new), bool(flags & _RENAME_EXCHANGE)
        self._filesystem.rename(source, target, exchange)
        moves = {source: target, target: source} if exchange else {source: target}
        for number, name in list(self._directories.items()):
            if moved := next((scope for scope in moves if (name + "/").startswith(scope + "/")), None):
                self._directories[number] = moves[moved] + name[len(moved) :]
        return 0

    def getxattr(self, path: bytes, key: bytes, buffer: Any, size: int) -> int:
        if not key.startswith(b"user.ckptfs."):
            return -errno.ENOTSUP  # with ENODATA, ls would ask again for every file
        value = self._filesystem.extended_attributes(_name(path)).get(decode(key))
        return -errno.ENODATA if value is None else _reply(encode(value), buffer, size)

    def listxattr(self, path: bytes, buffer: Any, size: int) -> int:
        keys = self._filesystem.extended_attributes(_name(path))
        return _reply(b"".join(encode(key) + b"\0" for key in keys), buffer, size)

    def statfs(self, _path: bytes, buffer: Any) -> None:
        disk, status = os.statvfs(self._space), buffer.contents
        for field in ("f_bsize", "f_frsize", "f_blocks", "f_bfree", "f_bavail", "f_files", "f_ffree", "f_favail"):
            setattr(status, field, getattr(disk, field))
        status.f_namemax = NAME_MAX

    def _accept_and_forget(self, *_: Any) -> None:
        """A call that succeeds and changes nothing, because cp -a, rsync and editors stop if it fails."""

    chmod = chown = utimens = setxattr = removexattr = _accept_and_forget

    def _refuse(self, *_: Any) -> int:
        return -errno.EPERM

    link = symlink = mknod = _refuse


def _reply(value: bytes, buffer: Any, size: int) -> int:
    if size and len(value) > size:
        return -errno.ERANGE
    if size:
        ctypes.memmove(buffer, value, len(value))
    return len(value)
