"""Open files. All handles of a name share one OpenFile, as they share the kernel's pages."""

import threading
from collections.abc import Callable

from ckptfs.errors import InvalidArray, StorageError
from ckptfs.stage import files
from ckptfs.stage.content import EMPTY, Content, WorkingCopy
from ckptfs.stage.stage import Stage
from ckptfs.storage import Source
from ckptfs.tensors import npy
from ckptfs.tensors.paths import is_tensor_file
from ckptfs.tensors.ranges import Range
from ckptfs.vfs.interface import read_from


class OpenFile:
    """Locks are taken in the order: gate, this file's, the stage's."""

    def __init__(self, stage: Stage, name: str, look_up: Callable[[str], Source]) -> None:
        self._stage, self._look_up = stage, look_up
        self.name = name
        # Unlinked or replaced: it can still be used, and nothing of it is staged.
        self.is_detached = False
        # It shows what it did before a commit, which stored the same values in other bytes.
        self.is_pinned = False
        self.handles = self.writers = self.mappers = 0
        self.lock = threading.RLock()
        self._source: Source | None = None
        # Present from a write until it is staged.
        self._copy: WorkingCopy | None = None
        # Set once the header is found good, until a write touches it.
        self._header_size: int | None = None
        # Of a write that had already returned. Its writer hears of it at close.
        self.failure: StorageError | None = None

    @property
    def is_dirty(self) -> bool:
        return self._copy is not None

    def source(self) -> Source:
        with self.lock:
            if self._source is None:
                self._source = self._look_up(self.name)
            return self._source

    def size(self) -> int:
        copy = self._copy
        return (self._source or self.source()).size if copy is None else copy.size

    def follow_name(self, source: Source) -> None:
        """Show what now stands at the name."""
        with self.lock:
            self._source, self.is_pinned, self._header_size = source, False, None

    def read_into(self, offset: int, buffer: memoryview) -> int:
        with self.lock:
            if self._copy is not None:
                return read_from(self._copy, offset, buffer)
            source = self.source()
        return read_from(source, offset, buffer)

    def write(self, offset: int, data: memoryview) -> None:
        with self.lock:
            if self.failure:
                raise self.failure
            copy = self._copy or self._working_copy(None)
            copy.write(offset, data)
            self._copy = copy
            if offset < (self._header_size or npy.LONGEST_HEADER):
                self._header_size = None
                self.check_start()

    def truncate(self, size: int) -> None:
        with self.lock:
            if not size:
                self._copy = self.failure = None
            self._copy = self._copy or self._working_copy(size)
            self._copy.truncate(size)
            self._header_size = None

    def check_start(self) -> None:
        """Raise if a tensor's file has bytes that can never become an array."""
        with self.lock:
            written = self._copy or self._source
            if self._header_size or self.is_detached or not is_tensor_file(self.name):
                return
            if isinstance(written, Content | WorkingCopy):
                try:
                    self._header_size = written.check_start()
                except InvalidArray as error:
                    raise InvalidArray(f"{self.name}: {error}") from None

    def stage(self) -> None:
        """Hand what was written to the stage. Call it inside the gate."""
        with self.lock:
            if self._copy is not None and not self.is_detached:
                content = self._copy.seal()
                files.write(self._stage, self.name, content)
                self.failure = self._copy.failure or self.failure
                self._copy, self._source, self.is_pinned = None, content, False

    def _working_copy(self, size: int | None) -> WorkingCopy:
        source = EMPTY if size == 0 else self.source()
        if isinstance(source, Content):
            return WorkingCopy(self._stage.blobs, source)
        # A whole copy, so that the staged value does not depend on a checkpoint that may be overwritten.
        copy = WorkingCopy(self._stage.blobs)
        copy.copy_from(Range(source, 0, source.size if size is None else min(size, source.size)))
        return copy
