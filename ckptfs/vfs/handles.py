"""A descriptor's view of a file in the staged tree."""

import os
from typing import TYPE_CHECKING

from ckptfs.errors import CkptfsError, InvalidArray
from ckptfs.vfs.interface import Attributes, Handle, wants_to_write
from ckptfs.vfs.open_files import OpenFile

if TYPE_CHECKING:
    from ckptfs.vfs.staged import StagedTree


class StagedHandle(Handle):
    def __init__(self, tree: "StagedTree", file: OpenFile, flags: int, keep_cache: bool) -> None:
        """Call it with the stage's lock held."""
        self._tree, self._file, self._flags = tree, file, flags
        # Direct writes are much faster, but cannot be mapped.
        self.direct_io = flags & os.O_ACCMODE == os.O_WRONLY
        self.keep_cache = keep_cache
        self._version = tree.version_of(file.name)
        self._has_written = False
        self._failure: CkptfsError | None = None
        self._count(1)

    def _count(self, step: int) -> None:
        self._file.handles += step
        self._file.writers += step * wants_to_write(self._flags)
        self._file.mappers += step * (self._flags & os.O_ACCMODE == os.O_RDWR)

    def attributes(self) -> Attributes:
        return self._tree.file_attributes(self._file)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return self._file.read_into(offset, buffer)

    def write(self, offset: int, data: memoryview) -> None:
        self._has_written = True
        try:
            self._tree.before_write(self._file)
            self._file.write(offset, data)
        except InvalidArray:
            raise  # a later write may mend it, so `flush` judges afresh
        except CkptfsError as error:
            self._failure = error
            raise

    def truncate(self, size: int) -> None:
        self._tree.before_write(self._file)
        self._file.truncate(size)
        if not size:
            self._failure = None

    def flush(self) -> None:
        if wants_to_write(self._flags):
            self._tree.flush(self._file)
        # np.save overlooks a failed small write and a failed first close, so every close repeats the refusal.
        if self._has_written:
            self._file.check_start()
        if failure := self._failure or (self._has_written and self._file.failure):
            raise failure

    def sync(self) -> None:
        self._tree.flush(self._file)
        self._tree.sync()
        self.flush()

    def release(self) -> None:
        if not self.direct_io:
            self._tree.note_cached(self._version)
        self._failure = None  # its traceback would keep the file's staged bytes on a full disk
        try:
            if wants_to_write(self._flags):
                self._tree.flush(self._file)
        finally:
            with self._tree.stage.lock:
                self._count(-1)
            self._tree.closed(self._file)
