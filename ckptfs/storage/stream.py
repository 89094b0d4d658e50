"""A Source as the file object that other libraries read, and as a window for a parser's many small reads."""

import errno
import io
from functools import lru_cache, partial
from typing import Any

from ckptfs.storage.source import Source

_PAGES = 32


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
    """Reads whole pages and keeps the last few, for a parser that reads a few bytes at a time. It is for one thread.

    With a `page` of 0, it reads only what is asked for.
    """

    def __init__(self, source: Source, page: int = 4096) -> None:
        self._source, self._page_size = source, page
        self._page = lru_cache(_PAGES)(partial(_part, source, size=page))

    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes; fewer at the end."""
        if size >= (page := self._page_size):
            return _part(self._source, offset, size)
        at = offset % page
        data = self._page(offset - at)[at : at + size]
        return data if at + size <= page else data + self._page(offset - at + page)[: at + size - page]


def _part(source: Source, offset: int, size: int) -> bytes:
    return source.read(offset, size) if offset < source.size else b""
