"""A descriptor's view of a file in the staged tree."""

import os
import traceback
from collections.abc import Callable

from ckptfs.errors import InvalidArray, StorageError
from ckptfs.vfs.interface import Attributes, Handle, wants_to_write
from ckptfs.vfs.open_files import OpenFile, OpenFiles


class StagedHandle(Handle):
    def __init__(
        self, files: OpenFiles, file: OpenFile, flags: int, describe: Callable[[str, int], Attributes]
    ) -> None:
        """Call it with the stage's lock held. `describe` gives the attributes of a file of that name and size."""
        self._files, self._file, self._flags, self._describe = files, file, flags, describe
        # Direct writes are much faster, but cannot be mapped.
        self.direct_io = flags & os.O_ACCMODE == os.O_WRONLY
        self.keep_cache = file.name in files.cached
        self._version = file.name, files.mtime(file.name)
        self._has_written = False
        self._failure: Exception | None = None
        self._can_map = flags & os.O_ACCMODE == os.O_RDWR
        file.mappers += self._can_map
        self._count(1)

    def _count(self, step: int) -> None:
        self._file.handles += step
        self._file.writers += step * wants_to_write(self._flags)

    def attributes(self) -> Attributes:
        return self._describe(self._file.name, self._file.size())

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return self._file.read_into(offset, buffer)

    def write(self, offset: int, data: memoryview) -> None:
        self._has_written = True
        if isinstance(self._failure, StorageError):  # going on would leave zeros where the lost bytes belong
            raise self._failure
        try:
            self._files.before_write(self._file)
            self._file.write(offset, data)
        except InvalidArray:
            raise  # a later write may mend it, so `flush` judges afresh
        except Exception as error:
            self._fail(error)
            raise

    def truncate(self, size: int) -> None:
        try:
            self._files.before_write(self._file)
            self._file.truncate(size)
        except Exception as error:
            self._fail(error)
            raise
        if not size:
            self._failure = None

    def _fail(self, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # they would keep the file's staged bytes on a full disk
        self._failure = error
        self._files.note_failure(self._file, error)

    def flush(self) -> None:
        if wants_to_write(self._flags):
            self._files.flush(self._file, is_final=not self._file.mappers)
        # np.save overlooks a failed small write and a failed first close, so every close repeats the refusal.
        if self._has_written:
            self._file.check_start()
        if self._failure:
            raise self._failure

    def sync(self) -> None:
        self._files.flush(self._file)
        try:
            self._files.sync()
        except StorageError as error:
            if self._has_written:  # the disk may have dropped those bytes, and a second sync would not say so
                self._fail(error)
            raise
        self.flush()

    def release(self) -> None:
        if not self.direct_io:
            self._files.note_cached(*self._version)
        self._failure = None  # its traceback refers to this handle
        with self._files.stage.lock:
            self._file.mappers -= self._can_map
        try:
            if wants_to_write(self._flags):
                self._files.flush(self._file, is_final=not self._file.mappers)
        finally:
            with self._files.stage.lock:
                self._count(-1)
            self._files.closed(self._file)
