"""Any other filesystem that fsspec knows, such as sftp:// and abfs://, through the calls that they all have."""

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime
from typing import Any, TypeVar

import fsspec
from fsspec.spec import AbstractBufferedFile

from ckptfs.storage.remote import calls, store, urls
from ckptfs.storage.remote.store import ANYTHING, DIRECTORY, Entry, Fault, Listing, Store, Upload

T = TypeVar("T")

_TIME_FIELDS = ("mtime", "last_modified", "LastModified", "modify", "created")
# Where libraries keep the HTTP status, on an exception or on its response.
_STATUS_FIELDS = ("status_code", "status", "code")
# The best first.
_TOKEN_FIELDS = ("generation", "etag", "ETag", "blob_id", "sha", *_TIME_FIELDS)


class FsspecStore(Store):
    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._filesystems: dict[str, Any] = {}
        # Only the asynchronous ones are made to be shared by threads.
        self._turn: AbstractContextManager[Any] = nullcontext() if kind.async_impl else threading.Lock()

    async def call(self, name: str, work: Callable[[Any, str], T]) -> T:
        """Run `work(filesystem, path)`, unless the caller has given up by the time that its turn comes."""
        given_up = threading.Event()

        def run() -> T:
            with self._turn:
                if given_up.is_set():
                    raise TimeoutError
                return work(*self._resolve(name))

        try:
            return await calls.in_thread(run)
        finally:
            given_up.set()

    def _resolve(self, name: str) -> tuple[Any, str]:
        url = urls.with_secrets(name)
        root = "/".join(url.split("/")[:3])
        if root not in self._filesystems:
            self._filesystems[root] = fsspec.url_to_fs(url)[0]
        return self._filesystems[root], self._kind._strip_protocol(url)

    async def describe(self, name: str) -> Entry:
        return await self.call(name, _describe)

    async def list(self, name: str, more: str | None) -> Listing:
        return await self.call(name, _list)

    async def read(self, name: str, entry: Entry, start: int, stop: int) -> bytes:
        def read_then_compare(filesystem: Any, path: str) -> bytes:
            # The inherited cat_file opens a file, which would read megabytes ahead.
            is_inherited = self._kind.cat_file is fsspec.AbstractFileSystem.cat_file and not self._kind.async_impl
            try:
                return bytes(filesystem.cat_file(path, start, stop, **({"cache_type": "none"} if is_inherited else {})))
            finally:
                if _describe(filesystem, path).version != entry.version:
                    raise Fault("changed", "changed")

        return await self.call(name, read_then_compare)

    def upload(self, name: str, replaces: Entry | None) -> Upload:
        return _Uncommitted(self, name, replaces)

    async def remove(self, name: str, entry: Entry) -> None:
        def compare_then_remove(filesystem: Any, path: str) -> None:
            _require(filesystem, path, entry)
            filesystem.rm(path)

        await self.call(name, compare_then_remove)

    def fault_of(self, error: Exception) -> Fault:
        said, response = str(error) or type(error).__name__, getattr(error, "response", None)
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return Fault("missing", said)
        if isinstance(error, PermissionError | NotImplementedError):
            return Fault("denied", said)
        statuses = (getattr(part, field, None) for part in (error, response) for field in _STATUS_FIELDS)
        if status := next((status for status in statuses if isinstance(status, int) and 400 <= status < 600), None):
            headers = getattr(response, "headers", None) or getattr(error, "headers", None) or {}
            return Fault(store.kind_of_status(status), said, pause=store.pause_asked(headers))
        return Fault("passing" if isinstance(error, OSError) else "lasting", said)


def _find(filesystem: Any, path: str) -> Entry | None:
    with suppress(FileNotFoundError):
        return _describe(filesystem, path)
    return None


def _require(filesystem: Any, path: str, expected: Entry | None) -> None:
    """These libraries share no conditional write, so looking just beforehand has to do."""
    if expected is not ANYTHING and not store.is_same(_find(filesystem, path), expected):
        raise Fault("changed", "changed")


def _describe(filesystem: Any, path: str) -> Entry:
    filesystem.invalidate_cache()
    return _entry(filesystem.info(path))


def _list(filesystem: Any, path: str) -> Listing:
    filesystem.invalidate_cache()
    found = {info["name"].strip("/"): info for info in filesystem.ls(path, detail=True)}
    found.pop(path.strip("/"), None)  # a file lists itself
    return Listing({name.rpartition("/")[2]: _entry(info) for name, info in found.items()})


def _entry(info: Mapping[str, Any]) -> Entry:
    if info["type"] == "directory":
        return DIRECTORY
    time = next(filter(None, map(info.get, _TIME_FIELDS)), 0)
    seconds = time.timestamp() if isinstance(time, datetime) else time if isinstance(time, int | float) else 0
    token = next(filter(None, map(info.get, _TOKEN_FIELDS)), "")
    # One library gives the same time as a number in a listing, and as a datetime for one file.
    return Entry(info["size"] or 0, int(seconds * 10**9), str(seconds if token is time and seconds else token))


class _Uncommitted(Upload):
    def __init__(self, owner: FsspecStore, name: str, replaces: Entry | None) -> None:
        self._owner, self._name, self._replaces = owner, name, replaces
        self._file: Any = None
        # Not every library waits for the commit.
        self._shows_early = self._was_free = False
        self._made: Entry | None = None

    async def begin(self) -> None:
        await self._owner.call(self._name, self._open)

    def _open(self, filesystem: Any, path: str) -> None:
        _require(filesystem, path, self._replaces)
        before = _find(filesystem, path)
        if not filesystem.async_impl:  # the others are object stores, where this would make a bucket
            filesystem.makedirs(filesystem._parent(path), exist_ok=True)
        self._file = filesystem.open(path, "wb", autocommit=False)
        self._shows_early, self._was_free = not store.is_same(_find(filesystem, path), before), before is None

    async def send(self, number: int, part: bytearray) -> None:
        await self._owner.call(self._name, lambda *_: self._file.write(part))

    async def finish(self) -> None:
        def commit(filesystem: Any, path: str) -> None:
            _require(filesystem, path, ANYTHING if self._shows_early else self._replaces)
            self._file.close()
            self._file.commit()
            self._made = _find(filesystem, path)

        await self._owner.call(self._name, commit)

    async def arrived(self) -> Entry | None:
        return self._made if store.is_same(await self._owner.call(self._name, _find), self._made) else None

    async def abort(self) -> None:
        if self._file is not None:
            await self._owner.call(self._name, self._discard)

    def _discard(self, filesystem: Any, path: str) -> None:
        try:
            self._file.discard()
        finally:
            if isinstance(self._file, AbstractBufferedFile):
                self._file.closed = True  # or collecting it would send the rest
        if self._shows_early and self._was_free:
            with suppress(FileNotFoundError):
                filesystem.rm(path)
