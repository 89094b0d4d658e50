"""Knowing an rclone mount, which looks like a disk and is not one.

It has no hard links and cannot append. A file's inode number follows its name, and its time drifts unless it is set.
A rename deletes its target first. With a write cache, files reach the store later and in any order, while deletions
happen at once. That cache knows files by name, so closing a file that was replaced gives its time to the new one.
"""

import os
import time
from contextlib import suppress
from functools import lru_cache

from ckptfs.storage.mount_table import mount_table

_BLOCK = 1 << 20
# The status and SHA-256 of the files that this process has committed, by path.
_committed: dict[str, tuple[os.stat_result, str]] = {}


def holds(path: str) -> bool:
    """Whether `path` is a file or directory on an rclone mount."""
    return fuse_type(path) == "fuse.rclone"


def fuse_type(path: str) -> str | None:
    """Such as `fuse.s3fs`, if a program serves the filesystem of `path` from something other than a disk."""
    try:
        device = os.stat(path).st_dev
    except OSError:
        return None
    return None if os.major(device) else _fuse_type(device, path if os.path.isdir(path) else os.path.dirname(path))


@lru_cache(maxsize=64)
def _fuse_type(device: int, _directory: str) -> str | None:
    """The directory is in the cache's key because a later mount may get the same device number."""
    kinds = (entry.kind for entry in mount_table() if entry.device == f"0:{os.minor(device)}")
    return next((kind for kind in kinds if kind.partition(".")[0] == "fuse"), None)


def inode(path: str) -> int:
    """The file's inode number, or 0 where that would not survive a rename."""
    return 0 if holds(path) else os.stat(path).st_ino


def fix_time(path: str, replaced: os.stat_result | None) -> None:
    """Give a new file a time that stays, that any store can keep, and that tells it from the file that it replaces."""
    seconds = max(int(time.time()), int(replaced.st_mtime) + 1 if replaced else 0)
    os.utime(path, (seconds, seconds))


def keep_time(path: str, descriptor: int, status: os.stat_result) -> None:
    """The first read of a file that waits in the write cache changes its time. Put back one that `fix_time` gave."""
    if status.st_mtime_ns % 10**9 == 0 and holds(path):
        with suppress(OSError):
            os.pread(descriptor, 1, 0)
            now = os.fstat(descriptor)
            if now.st_mtime_ns != status.st_mtime_ns and now.st_size == status.st_size:
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def note_committed(path: str, status: os.stat_result, digest: str) -> None:
    """Let `restore_time` know the file that a commit has put at `path`."""
    _committed[path] = status, digest


def restore_time(path: str) -> bool:
    """If rclone has changed the time of a file that we committed, put that back. Whether it has its time again.

    Only its bytes can tell that from a write by another program, so they are all read.
    """
    if (known := _committed.get(path)) is None:
        return False
    import hashlib

    (status, digest), hasher = known, hashlib.sha256()
    with suppress(OSError):
        now = os.stat(path)
        if now.st_size != status.st_size or now.st_mtime_ns == status.st_mtime_ns:
            return now.st_size == status.st_size
        with open(path, "rb") as file:
            while block := file.read(_BLOCK):
                hasher.update(block)
        if hasher.hexdigest() != digest:
            _committed.pop(path, None)
            return False
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        return True
    return False


def uploads_later(probe: str) -> bool:
    """Whether the mount has a write cache, without which it cannot resize a file. `probe` is an unused name on it."""
    descriptor = os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.ftruncate(descriptor, 1)
    except PermissionError:
        return False
    finally:
        os.close(descriptor)
        os.unlink(probe)
    return True
