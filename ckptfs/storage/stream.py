"""A Source as the file object that other libraries read."""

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
