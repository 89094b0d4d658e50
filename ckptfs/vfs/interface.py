"""What the FUSE binding calls, and what it offers in return. Any thread may call anything at any time."""

import os
import stat
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Literal, NamedTuple

from ckptfs.errors import NotFound, ReadOnly
from ckptfs.storage import Source
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import format_shape

DIRECTORY = stat.S_IFDIR | 0o755
WRITABLE = stat.S_IFREG | 0o644
READ_ONLY = stat.S_IFREG | 0o444
# How long a call is given to end where its end cannot be seen.
_MOMENT = 0.25
# Up to here a file takes one request to get into the page cache, and several to be read past it.
_SMALL = 128 << 10

Reads = Literal["large tensor", "weights", None]


class Attributes(NamedTuple):
    mode: int
    size: int
    mtime_ns: int


class Kernel:
    """This one caches nothing, which is what a caller in the same process needs."""

    def invalidate(self, names: Collection[str], open_names: Collection[str]) -> None:
        """Make it hand over dirty pages of these files and forget what it knows of them. Hold no lock."""

    def invalidate_directory(self, name: str) -> bool:
        """As `invalidate`. Returns False if it does not know this directory, and so knows nothing under it."""
        self.invalidate([name], [])
        return True

    def forget(self, names: Collection[str]) -> None:
        """Make it stop believing that these names, and all under them, exist. Their parents do. Hold no lock."""

    def move(self, names: Mapping[str, str]) -> bool:
        """Make it rename these, as a program would. Returns False if it is still at work. Hold no lock."""
        return True

    def lineage(self) -> Iterator[Hashable]:
        """What tells the process that made the current call from any other, and then the same for its ancestors."""
        yield os.getpid()

    def caller(self) -> int:
        """The thread that made the current call."""
        return threading.get_ident()

    def system_call(self) -> Literal["unlink", "rename"] | None:
        """Which of the two the caller is in, if that can be told."""
        return None

    def watch_answer(self) -> Callable[[], bool]:
        """A test, for any thread, of whether the current call has been answered. Write nothing after asking for it."""
        deadline = time.monotonic() + _MOMENT
        return lambda: time.monotonic() > deadline

    def is_interrupted(self) -> bool:
        return False


def wants_to_write(flags: int) -> bool:
    return flags & os.O_ACCMODE != os.O_RDONLY or bool(flags & os.O_TRUNC)


def no_such_file(name: str) -> NotFound:
    return NotFound(name, "no such file or directory")


def describing(tensor: Tensor, key: str) -> dict[str, str]:
    """A tensor's extended attributes."""
    values = {"key": key, "dtype": tensor.dtype.name, "shape": format_shape(tensor.shape)}
    return {f"user.ckptfs.{name}": value for name, value in values.items()}


def tensor_reads(size: int, is_remote: bool) -> Reads:
    """A remote file is fetched ahead by rules of its own, and is worth keeping in the page cache."""
    return "large tensor" if size > _SMALL and not is_remote else None


def read_from(source: Source, offset: int, buffer: memoryview) -> int:
    count = max(min(len(buffer), source.size - offset), 0)
    if count:
        source.read_into(offset, buffer[:count])
    return count


class Handle(ABC):
    """An open file."""

    # Whether calls bypass the page cache, and whether pages cached before this open are still good.
    direct_io = False
    keep_cache = False
    # What a local file is opened to read, which decides how the kernel is told to fetch it.
    reads: Reads = None

    @abstractmethod
    def attributes(self) -> Attributes: ...

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> int: ...

    def write(self, offset: int, data: memoryview) -> None:
        raise ReadOnly("this file is read-only")

    def truncate(self, size: int) -> None:
        raise ReadOnly("this file is read-only")

    def flush(self) -> None:  # noqa: B027
        """At every close of a descriptor, so perhaps many times."""

    def sync(self) -> None:  # noqa: B027
        pass

    def release(self) -> None:  # noqa: B027
        """Some time after the last close. Nobody hears of its errors."""


class FixedHandle(Handle):
    def __init__(self, source: Source, attributes: Attributes, direct_io: bool = False) -> None:
        self._source, self._attributes, self.direct_io = source, attributes, direct_io

    def attributes(self) -> Attributes:
        return self._attributes

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return read_from(self._source, offset, buffer)


class Filesystem(ABC):
    """Read-only, unless a subclass says otherwise."""

    # Whether it calls `Kernel.forget` for every name that goes away, so that the kernel may trust names for long.
    reports_lost_names = False

    @abstractmethod
    def attributes(self, name: str) -> Attributes: ...

    @abstractmethod
    def listing(self, name: str) -> Mapping[str, int]:
        """The names in a directory, each with its type: one of stat's S_IF values."""

    @abstractmethod
    def open(self, name: str, flags: int) -> Handle: ...

    def extended_attributes(self, name: str) -> Mapping[str, str]:
        return {}

    def read_link(self, name: str) -> str:
        raise no_such_file(name)

    def create(self, name: str, flags: int) -> Handle:
        raise self.read_only(name)

    def truncate(self, name: str, size: int) -> None:
        raise self.read_only(name)

    def unlink(self, name: str) -> None:
        raise self.read_only(name)

    def make_directory(self, name: str) -> None:
        raise self.read_only(name)

    def remove_directory(self, name: str) -> None:
        raise self.read_only(name)

    def rename(self, old: str, new: str, exchange: bool = False) -> None:
        raise self.read_only(old)

    def sync(self) -> None:  # noqa: B027
        """Make all names durable."""

    def after_writing(self) -> None:  # noqa: B027
        """Called, with no lock held, at the end of each call other than `rename` that may have made an edit."""

    def note_refusal(self, call: str, error: Exception) -> None:  # noqa: B027
        """The caller gets only a number. This is the chance to keep the reason."""

    def read_only(self, name: str) -> ReadOnly:
        return ReadOnly(name, "is read-only")
