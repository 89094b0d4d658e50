"""What one kind of server provides. Each coroutine is one try; `calls` repeats it."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import ClassVar, Literal

from ckptfs.errors import Refused

# The unit of fetching and caching. Less would save no time, and more would fetch a small tensor's neighbours.
PAGE = 32 << 10
# How long a server may say nothing.
SILENCE_SECONDS = 10.0

# The metadata by which an upload knows its own object. An ETag would not tell it from a copy.
MARK = "ckptfs-upload"

FaultKind = Literal["passing", "lasting", "denied", "missing", "changed"]


class Fault(Exception):
    """Why a request failed, in words that hold no secret."""

    def __init__(self, kind: FaultKind, cause: str, advice: str = "", pause: float = 0.0) -> None:
        """`pause` is how many seconds the server wants to be left alone."""
        super().__init__(cause)
        self.kind, self.advice, self.pause = kind, advice, pause


@dataclass(frozen=True, eq=False, slots=True)
class Entry:
    """A file as it was seen once. Its pages are cached under this very object."""

    size: int = 0
    mtime_ns: int = 0
    # The ETag, or whatever else the server changes along with the bytes.
    token: str = ""
    is_directory: bool = False
    # What an upload of ours has left under `MARK`. A listing may not tell.
    mark: str = ""

    @property
    def version(self) -> str:
        return f"{self.size}:{self.token}"


DIRECTORY = Entry(is_directory=True)
# As what a write replaces or a deletion removes: whatever has the name, if anything.
ANYTHING = Entry()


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
    # For the file's metadata, in a store that can copy. It is set before `begin`.
    mark = ""
    # What `Store.abandon` takes, where that is no secret. It is set by `begin`.
    identity = ""

    @abstractmethod
    async def begin(self) -> None: ...

    @abstractmethod
    async def send(self, number: int, part: bytearray) -> None:
        """Parts are numbered from 1."""

    @abstractmethod
    async def finish(self) -> None:
        """Give the file its name. If another than the expected file has that, the fault is "changed"."""

    @abstractmethod
    async def arrived(self) -> Entry | None:
        """The file that now has the name, if this very upload made it."""

    @abstractmethod
    async def abort(self) -> None: ...


class Copy(ABC):
    """A file that the server copies by itself, and that appears whole."""

    @abstractmethod
    async def step(self) -> int | None:
        """Copy some more. Returns how many bytes are done, or None once the file has its name."""

    async def abort(self) -> None:  # noqa: B027
        """Drop what the server holds of an unfinished one."""


class Store(ABC):
    """Its methods take names of URLs."""

    # Whether the first page of a listing is about as cheap as asking for one file.
    lists_in_pages: ClassVar[bool] = False
    # Whether it has `copy`, keeps marks, and is certain not to show an upload before its `finish`.
    can_copy: ClassVar[bool] = False

    @abstractmethod
    async def describe(self, name: str) -> Entry: ...

    async def list(self, name: str, more: str | None) -> Listing:
        raise Fault("denied", "the server cannot list")

    async def list_tree(self, name: str, more: str | None) -> Listing:
        """The files at any depth below `name`, by their relative paths and in the order of those."""
        raise Fault("denied", "the server cannot list a tree")

    def look_afresh(self) -> None:  # noqa: B027
        """Forget which version a name stands for, if the store remembers that."""

    @abstractmethod
    async def read(self, name: str, entry: Entry, start: int, stop: int) -> bytes:
        """Bytes of that version of the file, and of no other."""

    def upload(self, name: str, replaces: Entry | None) -> Upload:
        """No request is made yet. `replaces` is what must have the name at the end: for None, nothing."""
        raise Refused(name, "a web server cannot be written to", "Name a local path, or a bucket such as s3://")

    def copy(self, source: str, entry: Entry, name: str, replaces: Entry | None, mark: str) -> Copy:
        """Of that version of `source`. The rest is as for `upload`."""
        raise Refused(name, "this store cannot copy a file")

    async def abandon(self, name: str, identity: str) -> None:  # noqa: B027
        """Abort an upload, whichever process began it."""

    async def remove(self, name: str, entry: Entry) -> None:
        """Delete that version of the file. If another has the name, the fault is "changed"."""
        raise Fault("lasting", "the server cannot delete")

    @abstractmethod
    def fault_of(self, error: Exception) -> Fault:
        """What an exception of its library means."""


def is_same(first: Entry | None, second: Entry | None) -> bool:
    """Whether they are one version of a file, or both no file."""
    return (first and first.version) == (second and second.version)


def kind_of_status(status: int) -> FaultKind:
    if status in (408, 429) or (status >= 500 and status != 501):
        return "passing"
    if status in (404, 410):
        return "missing"
    return "changed" if status in (412, 416) else "denied" if status >= 400 else "lasting"


def fault_of_status(status: int, headers: Mapping[str, str], advice_if_denied: str = "") -> Fault:
    kind, said = kind_of_status(status), f"HTTP {status}"
    with suppress(ValueError):
        said += f" {HTTPStatus(status).phrase}"
    return Fault(kind, said, advice_if_denied if kind == "denied" else "", pause_asked(headers))


def pause_asked(headers: Mapping[str, str]) -> float:
    """In seconds: by Retry-After, or by a RateLimit with no requests left, which is what the Hub sends."""
    named = {name.lower(): value for name, value in headers.items()}
    asked = named.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", asked):
        return float(asked)
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(asked).timestamp() - time.time(), 0.0)
    limit = re.search(r";\s*r=0\s*;\s*t=([0-9]{1,9})", named.get("ratelimit", ""))
    return float(limit[1]) if limit else 0.0


def listing_of(files: Mapping[str, Entry], directories: list[str], more: str | None) -> Listing:
    """A page of a bucket, where a file and a directory can have one name."""
    entries = dict(files)
    for name in directories:
        if not entries.get(name, DIRECTORY).size:  # some tools mark a directory with an empty file
            entries[name] = DIRECTORY
    entries.pop("", None)
    return Listing(entries, more)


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
