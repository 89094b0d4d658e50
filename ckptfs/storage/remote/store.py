"""What one kind of server provides. Each coroutine is one try; `calls` repeats it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from ckptfs.errors import Refused

# The unit of fetching and caching. Less would save no time, and more would fetch a small tensor's neighbours.
PAGE = 32 << 10
# How long a server may say nothing.
SILENCE_SECONDS = 10.0

FaultKind = Literal["passing", "lasting", "denied", "missing", "changed"]


class Fault(Exception):
    """Why a request failed, in words that hold no secret."""

    def __init__(self, kind: FaultKind, cause: str, advice: str = "") -> None:
        super().__init__(cause)
        self.kind, self.advice = kind, advice


@dataclass(frozen=True, eq=False, slots=True)
class Entry:
    """A file as it was seen once. Its pages are cached under this very object."""

    size: int = 0
    mtime_ns: int = 0
    # The ETag, or whatever else the server changes along with the bytes.
    token: str = ""
    is_directory: bool = False

    @property
    def version(self) -> str:
        return f"{self.size}:{self.token}"


DIRECTORY = Entry(is_directory=True)


@dataclass(frozen=True)
class Listing:
    entries: dict[str, Entry] = field(default_factory=dict)
    # What asks for the next page, if there is one.
    more: str | None = None


class Upload(ABC):
    """A file that is sent in parts."""

    # How many parts may be under way at once.
    lanes: ClassVar[int] = 1
    can_retry: ClassVar[bool] = False
    # Whether it is certain not to show before `finish`.
    is_hidden: ClassVar[bool] = False

    @abstractmethod
    async def begin(self) -> None: ...

    @abstractmethod
    async def send(self, number: int, part: bytearray) -> None:
        """Parts are numbered from 1."""

    @abstractmethod
    async def finish(self) -> None: ...

    @abstractmethod
    async def abort(self) -> None: ...


class Store(ABC):
    """Its methods take names of URLs."""

    # Whether the first page of a listing is about as cheap as asking for one file.
    lists_in_pages: ClassVar[bool] = False

    @abstractmethod
    async def describe(self, name: str) -> Entry: ...

    async def list(self, name: str, more: str | None) -> Listing:
        raise Fault("denied", "the server cannot list")

    @abstractmethod
    async def read(self, name: str, entry: Entry, start: int, stop: int) -> bytes:
        """Bytes of that version of the file, and of no other."""

    def upload(self, name: str) -> Upload:
        raise Refused(name, "a web server cannot be written to", "Name a local path, or a bucket such as s3://")

    async def remove(self, name: str) -> None:
        raise Fault("lasting", "the server cannot delete")

    @abstractmethod
    def fault_of(self, error: Exception) -> Fault:
        """What an exception of its library means."""


def kind_of_status(status: int) -> FaultKind:
    if status in (408, 429) or (status >= 500 and status != 501):
        return "passing"
    if status in (404, 410):
        return "missing"
    return "changed" if status in (412, 416) else "denied" if status >= 400 else "lasting"


def check_range(content_range: str | None, token: str, entry: Entry, start: int, stop: int) -> None:
    """Judge an answer by its headers, before its body is downloaded. With no Content-Range it is the whole file."""
    if token != entry.token or (content_range and not content_range.endswith(f"/{entry.size}")):
        raise Fault("changed", "changed")
    if content_range is None and stop - start != entry.size:
        raise ignores_range()
    if content_range and not content_range.startswith(f"bytes {start}-{stop - 1}/"):
        raise Fault("passing", "the server sent other bytes than were asked for")


def ignores_range() -> Fault:
    return Fault("lasting", "the server ignores Range requests", "Download the file, and name the copy")
