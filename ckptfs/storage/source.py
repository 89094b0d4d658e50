"""The two ends of every copy: a Source of bytes and a Sink for them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckptfs.storage import progress

# Fits the processor's cache, and is a multiple of every item size.
CHUNK = 1 << 19

Bytes = bytes | bytearray | memoryview


class Source(ABC):
    """An immutable run of bytes that any number of threads may read at any offset."""

    __slots__ = ("__weakref__",)

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer`, or raise. Callers stay within `size`."""

    def read_part(self, offset: int, buffer: memoryview, end: int) -> None:
        """`read_into`, for a part of a tensor that goes on to `end`. Up to there, fetching ahead is no waste."""
        self.read_into(offset, buffer)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Up to `size` bytes; fewer at the end."""
        left = max(self.size - offset, 0)
        buffer = bytearray(left if size is None else min(size, left))
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def chunks(self) -> Iterator[memoryview]:
        """All the bytes, CHUNK at a time. Each chunk is overwritten by the next.

        Damage may show only in place of the last chunk, so act on nothing before the end.
        """
        size = self.size
        if not size:
            self.verify()
        buffer = memoryview(bytearray(min(CHUNK, size)))
        for offset in range(0, size, CHUNK):
            chunk = buffer[: size - offset]
            self.read_into(offset, chunk)
            yield chunk

    def sha256(self) -> bytes:
        import hashlib  # many commands start without it

        hasher = hashlib.sha256()
        for chunk in self.chunks():
            hasher.update(chunk)
        return hasher.digest()

    def verify(self) -> None:  # noqa: B027
        """Raise now if reading would find damage."""

    def extent(self) -> "tuple[File, int] | None":
        """The file and offset, if these bytes are a plain run of a file that needs no checking."""
        return None

    def stored_checksum(self) -> int | None:
        """The checksum that the format keeps of these bytes, or of a run that holds them."""
        return None


class Stat(NamedTuple):
    size: int
    mtime_ns: int
    is_directory: bool = False


class File(Source):
    """A file as it was when opened. Reads give those bytes or raise Stale."""

    path: str
    mtime_ns: int

    @abstractmethod
    def is_current(self) -> bool:
        """Whether `path` still names these bytes."""

    @property
    def version(self) -> str:
        """Text that differs, from one process to the next, if the file was written in between."""
        return f"{self.size}:{self.mtime_ns}"

    def prefetch(self, offset: int, size: int) -> None:
        """Say that these few bytes will soon be read, so that a slow server can be asked for several at once."""

    def close(self) -> None:
        """Let go of it now, not when it is dropped. Nobody may read it any more."""

    def can_append(self) -> bool:
        """Whether it is writable and no other name would see the added bytes."""
        return False

    def extent(self) -> "tuple[File, int] | None":
        return self, 0


class Sink(ABC):
    """A file being written from start to end."""

    position: int = 0

    @abstractmethod
    def write(self, data: Bytes) -> None:
        """Write all of `data` and advance `position`."""

    def copy(self, source: Source) -> None:
        for chunk in source.chunks():
            self.write(chunk)
            progress.advance(len(chunk))

    def copy_all(self, sources: Iterable[Source]) -> None:
        for source in sources:
            self.copy(source)
