"""Nameless temporary files, for bytes that are too costly to make again and too large for the cache."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable

from ckptfs.storage.source import Bytes, Source


class Spill(Source):
    """A file in TMPDIR that parts are added to. It is gone when nothing refers to it."""

    def __init__(self) -> None:
        import tempfile

        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: dict[Hashable, int] = {}
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def offset_of(self, part: Hashable, chunks: Iterable[Bytes]) -> int:
        """Where `part` starts. The first time, it is written from `chunks`."""
        with self._lock:
            if part not in self._offsets:
                offset = end = self.size
                for chunk in chunks:
                    rest = memoryview(chunk)
                    while rest:
                        written = os.pwrite(self._file.fileno(), rest, end)
                        rest, end = rest[written:], end + written
                self._offsets[part] = offset
            return self._offsets[part]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = os.pread(self._file.fileno(), len(buffer), offset)


class Spills:
    """Keeps the spills that were used last."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._kept: OrderedDict[Hashable, Spill] = OrderedDict()
        self._lock = threading.RLock()  # the garbage collector may call `drop` at any moment

    def of(self, owner: Hashable) -> Spill:
        with self._lock:
            if owner not in self._kept:
                self._kept[owner] = Spill()
            self._kept.move_to_end(owner)
            if len(self._kept) > self._most:
                self._kept.popitem(last=False)
            return self._kept[owner]

    def drop(self, owner: Hashable) -> None:
        with self._lock:
            self._kept.pop(owner, None)
