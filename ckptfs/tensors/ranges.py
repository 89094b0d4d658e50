"""Sources that are made of other sources."""

import threading
import weakref
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import accumulate

from ckptfs.errors import CkptfsError
from ckptfs.storage import File, Sink, Source, cache
from ckptfs.storage.source import Bytes


class Memory(Source):
    __slots__ = ("_data",)

    def __init__(self, data: Bytes) -> None:
        self._data = memoryview(data)

    @property
    def size(self) -> int:
        return len(self._data)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        return super().read(offset, size) if offset else bytes(self._data[:size])

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._data[offset : offset + len(buffer)]


class Sized(Source):
    """A source whose size is known from the start."""

    __slots__ = ("_size",)

    def __init__(self, size: int) -> None:
        self._size = size

    @property
    def size(self) -> int:
        return self._size


class Zeros(Sized):
    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = bytes(len(buffer))


class Unreadable(Sized):
    """Stands for bytes that are gone. Every read raises `error`."""

    def __init__(self, size: int, error: CkptfsError) -> None:
        super().__init__(size)
        self.error = error

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        self.verify()  # before making room for a size that is only a claim
        return b""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.verify()

    def verify(self) -> None:
        raise type(self.error)(str(self.error))


class Range(Sized):
    __slots__ = ("source", "start")

    def __init__(self, source: Source, start: int, size: int) -> None:
        self.source, self.start, self._size = source, start, size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.source.read_part(self.start + offset, buffer, self.start + self._size)

    def read_part(self, offset: int, buffer: memoryview, end: int) -> None:
        self.source.read_part(self.start + offset, buffer, self.start + end)

    def verify(self) -> None:
        self.source.verify()

    def extent(self) -> tuple[File, int] | None:
        whole = self.source.extent()
        return whole and (whole[0], whole[1] + self.start)

    def stored_checksum(self) -> int | None:
        return self.source.stored_checksum()


class Concatenation(Sized):
    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = parts
        self._starts = list(accumulate((part.size for part in parts), initial=0))
        self._size = self._starts[-1]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        index = bisect_right(self._starts, offset) - 1
        while buffer:
            count = self._starts[index + 1] - offset
            self.parts[index].read_into(offset - self._starts[index], buffer[:count])
            buffer, offset, index = buffer[count:], offset + count, index + 1

    def verify(self) -> None:
        for part in self.parts:
            part.verify()


class Deferred(Source):
    """Bytes whose source is found once, on first use. Asking for the size counts as a use unless it was given."""

    __slots__ = ("_find", "_found", "_lock", "_size")

    def __init__(self, size: int | None, find: Callable[[], Source]) -> None:
        self._size, self._find = size, find
        self._found: Source | None = None
        # Most tensors of a large model are never read, so it is made when it is needed.
        self._lock: threading.Lock | None = None

    def _source(self) -> Source:
        if self._found is not None:
            return self._found
        with _making_lock:
            lock = self._lock = self._lock or threading.Lock()
        with lock:
            if self._found is None:
                self._found = self._find()
            return self._found

    @property
    def size(self) -> int:
        return self._source().size if self._size is None else self._size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._source().read_into(offset, buffer)

    def chunks(self) -> Iterator[memoryview]:
        return self._source().chunks()

    def verify(self) -> None:
        self._source().verify()


class Guarded(Sized):
    """Bytes as they are stored, which are served only once `checked`, the contents that they encode, has passed."""

    __slots__ = ("_checked", "_stored")

    def __init__(self, stored: Source, checked: Source) -> None:
        self._stored, self._size = stored, stored.size
        self._checked: Source | None = checked

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.verify()
        self._stored.read_into(offset, buffer)

    def verify(self) -> None:
        if (checked := self._checked) is not None:
            checked.verify()
            self._checked = None


class Collector(Sink):
    """Keeps what is written. A source that is copied to it is kept unread."""

    def __init__(self) -> None:
        self.parts: list[Source] = []

    def write(self, data: Bytes) -> None:
        self.copy(Memory(bytes(data)))

    def copy(self, source: Source) -> None:
        self.parts.append(source)
        self.position += source.size


class Blocks(Sized):
    """Bytes that are costly to make, and so are made a block at a time and kept in the cache."""

    block_size = 4 << 20

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._cache_key = object()

    @abstractmethod
    def make(self, start: int, stop: int) -> bytes: ...

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            inside = offset % self.block_size
            part = memoryview(self._block(offset - inside))[inside : inside + len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)

    def _block(self, start: int) -> bytes:
        stop = min(start + self.block_size, self._size)
        return cache.cached((self._cache_key, start), lambda: self.make(start, stop))


_making_lock = threading.Lock()


class Checked(Source):
    """Bytes that must match their checksum before any of them is served.

    A pass over all of them checks as it goes; any other read checks first.
    """

    __slots__ = ("_expected", "_extend", "_failure", "_lock", "_passed", "unchecked")

    def __init__(
        self,
        source: Source,
        extend: Callable[[int, memoryview], int],
        expected: int,
        failure: Callable[[], CkptfsError],
    ) -> None:
        self.unchecked, self._extend, self._expected, self._failure = source, extend, expected, failure
        self._passed: bool | None = None
        # Most tensors of a large model are never read, so it is made when it is needed.
        self._lock: threading.Lock | None = None

    @property
    def size(self) -> int:
        return self.unchecked.size

    def stored_checksum(self) -> int:
        return self._expected

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self._passed is None and len(buffer) == self.size:
            self.unchecked.read_into(0, buffer)
            self._judge(self._extend(0, buffer))
            return
        if not self._passed:
            self.verify()
        self.unchecked.read_into(offset, buffer)

    def chunks(self) -> Iterator[memoryview]:
        if self._passed is not None or not self.size:
            self.verify()
            return self.unchecked.chunks()
        return self._checking_chunks()

    def verify(self) -> None:
        with _making_lock:
            lock = self._lock = self._lock or threading.Lock()
        with lock:
            if self._passed is None:
                checksum = 0
                for chunk in self.unchecked.chunks():
                    checksum = self._extend(checksum, chunk)
                self._judge(checksum)
        if not self._passed:
            raise self._failure()

    def extent(self) -> tuple[File, int] | None:
        return self.unchecked.extent() if self._passed else None

    def _checking_chunks(self) -> Iterator[memoryview]:
        checksum, left = 0, self.size
        for chunk in self.unchecked.chunks():
            checksum, left = self._extend(checksum, chunk), left - len(chunk)
            if not left:
                self._judge(checksum)
            yield chunk

    def _judge(self, checksum: int) -> None:
        self._passed = checksum == self._expected
        if not self._passed:
            raise self._failure()


_Extend = Callable[[int, memoryview], int]
_checksums: "weakref.WeakKeyDictionary[Source, dict[_Extend, int]]" = weakref.WeakKeyDictionary()


def checksum_of(source: Source, extend: _Extend) -> int:
    """The stored checksum, if it has one of this kind. Otherwise it is read, once for as long as it lives."""
    if isinstance(source, Checked) and source._extend is extend:
        return source.stored_checksum()
    known = _checksums.setdefault(source, {})
    if extend not in known:
        known[extend] = reduce(extend, source.chunks(), 0)
    return known[extend]


def same_bytes(first: Source, second: Source) -> bool:
    if first is second:
        return True
    if first.size != second.size:
        return False
    # bytearray compares with memcmp; two memoryviews would go item by item.
    return all(bytearray(a) == b for a, b in zip(first.chunks(), second.chunks(), strict=True))
