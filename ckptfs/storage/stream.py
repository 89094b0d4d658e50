"""A Source as the file object that other libraries read, and as a window for a parser's many small reads."""

import errno
import io
from typing import Any

from ckptfs.storage.source import Source


class Stream(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        data = self._source.read(self._position, None if size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        part = memoryview(buffer).cast("B")[: max(self._source.size - self._position, 0)]
        if part:
            self._source.read_into(self._position, part)
        self._position += len(part)
        return len(part)


class Window:
    """Reads at least `size` bytes at a time, and serves the reads that follow from them. It is for one thread."""

    def __init__(self, source: Source, size: int = 4096) -> None:
        self._source, self._size = source, size
        self._data, self._start = b"", 0

    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes; fewer at the end."""
        at = offset - self._start
        if at < 0 or at + size > len(self._data):
            self._data = self._source.read(offset, max(size, self._size)) if offset < self._source.size else b""
            self._start, at = offset, 0
        return self._data[at : at + size]
