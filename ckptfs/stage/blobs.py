"""Staged bytes, in files that never change once something refers to them."""

import errno
import os
import weakref
from collections import deque
from collections.abc import Callable

from ckptfs.errors import Damaged, StorageError
from ckptfs.storage import disk
from ckptfs.storage.mount_table import kind_of_filesystem

# Staged bytes never fill the disk: the journal could then not even record their removal.
_JOURNAL_RESERVE = 4 << 20


class Blob:
    """One sparse file. It is deleted once this object is gone, so whatever needs the bytes just holds on to it."""

    def __init__(self, name: str, path: str) -> None:
        self.name, self.path = name, path
        # Made by this process, and not synced yet.
        self.is_fresh = False
        # The machine went down before it was synced, so it may hold other bytes than were written.
        self.is_suspect = False
        # Whether the journal may refer to it.
        self.is_recorded = True

    def read_into(self, offset: int, buffer: memoryview) -> None:
        # Opened for each read, because there may be more blobs than a process can have descriptors.
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                while buffer and (count := os.preadv(descriptor, [buffer], offset)):
                    buffer, offset = buffer[count:], offset + count
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise StorageError.of(error, self.path) from None
        if buffer:
            raise Damaged(f"its staged bytes ({self.path}) are gone", hint="Write it again, or discard it")


class BlobStore:
    def __init__(self, directory: str, prepare: Callable[[], None] | None = None) -> None:
        """`prepare` is called before the first blob is made."""
        self.directory, self._prepare = os.path.join(directory, "blobs"), prepare
        self._alive: weakref.WeakValueDictionary[str, Blob] = weakref.WeakValueDictionary()
        self._garbage: deque[str] = deque()
        self._filesystem: str | None = None

    def named(self, name: str) -> Blob:
        blob = self._alive.get(name)
        if blob is None:
            blob = self._alive[name] = Blob(name, os.path.join(self.directory, name))
            weakref.finalize(blob, self._garbage.append, name).atexit = False
        return blob

    def create(self) -> tuple[Blob, int]:
        """A new blob, and a descriptor to write it with."""
        if self._prepare:
            self._prepare()
            self._prepare = None
        disk.make_directories(self.directory, 0o700)
        blob = self.named(os.urandom(8).hex())
        blob.is_fresh, blob.is_recorded = True, False
        return blob, disk.open_new(blob.path, 0o600)

    def require_room(self, size: int) -> None:
        if disk.free_space(self.directory) < size + _JOURNAL_RESERVE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def allocate(self, descriptor: int, offset: int, size: int) -> None:
        """Before a large write. ext4 would account for each block by itself, which takes a third of the time."""
        if self._filesystem is None:
            self._filesystem = kind_of_filesystem(descriptor)
        if self._filesystem == "ext4":
            disk.allocate(descriptor, offset, size)

    def remove_unrecorded(self) -> None:
        """For when the stage is closed: the bytes of edits that failed or were interrupted."""
        for blob in list(self._alive.values()):
            if not blob.is_recorded:
                disk.unlink(blob.path)

    def find_strays(self) -> None:
        """Count as garbage what a killed process left."""
        if os.path.isdir(self.directory):
            self._garbage.extend(os.listdir(self.directory))

    def collect(self, make_durable: Callable[[], None]) -> None:
        """Delete the garbage. A power loss must not bring back a journal that still refers to it."""
        names = [self._garbage.popleft() for _ in range(len(self._garbage))]
        if names := [name for name in names if name not in self._alive]:
            make_durable()
            for name in names:
                disk.unlink(os.path.join(self.directory, name))
