"""Writing a file behind a URL, a few parts at a time."""

import concurrent.futures
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ckptfs.errors import CkptfsError, NotFound, Stale
from ckptfs.storage import progress
from ckptfs.storage.remote import calls, lookup
from ckptfs.storage.remote.calls import Patience
from ckptfs.storage.remote.schemes import store_for
from ckptfs.storage.remote.store import Entry
from ckptfs.storage.source import Bytes, Sink

T = TypeVar("T")

# S3 takes no smaller part, and at most 10,000 of them. The rest are spare, as the size is an estimate.
_SMALLEST_PART = 5 << 20
_PLANNED_PARTS = 8000
_TIDYING = Patience(3, 10.0)
# For a step without which all that was sent is lost. Its pauses outlast an outage of a minute or so.
INSISTING = Patience(10, 120.0)
# Joining the parts can take a store many minutes. One that falls silent is still given up on.
_FINISHING = INSISTING._replace(seconds=3600.0)
_LAST_PARTS_SECONDS = 5.0


class RemoteSink(Sink):
    """Write, `flush`, `finish`. After a failure in any of them, call `abort`."""

    def __init__(self, name: str, size: int, replaces: Entry | None, mark: str = "") -> None:
        """It raises Stale unless `replaces` still has the name at the end, or for None nothing."""
        self.name, self._store = name, store_for(name)
        self._upload = self._store.upload(name, replaces)
        self._upload.mark = mark or secrets.token_hex(16)
        self._part_size = max(_SMALLEST_PART, size // _PLANNED_PARTS)
        self._part, self._count = bytearray(), 0
        self._under_way: deque[Future[None]] = deque()

    @property
    def identity(self) -> str:
        """What another process can `abandon` it by, if anything."""
        return self._upload.identity

    def write(self, data: Bytes) -> None:
        rest = memoryview(data)
        self.position += len(rest)
        while rest:
            room = self._part_size - len(self._part)
            self._part += rest[:room]
            rest = rest[room:]
            if len(self._part) == self._part_size:
                self._send()

    def flush(self) -> None:
        """Send the last part, and wait until the server has them all."""
        if self._part or not self._count:
            self._send()
        self._wait(0)

    def finish(self) -> None:
        """Give the file its name, after `flush`. It cannot be cancelled, since the server would go on."""
        patience = _FINISHING if self._upload.can_retry else _FINISHING._replace(tries=1)
        try:
            _complete(self.name, self._upload.finish, patience)
        except CkptfsError:
            with suppress(CkptfsError):
                if self.arrived():  # only the answer was lost
                    return
            raise

    def arrived(self) -> Entry | None:
        """The file that now has the name, if this very upload made it."""
        return _complete(self.name, self._upload.arrived, _TIDYING)

    def take_back(self) -> bool:
        """Delete the finished file, unless another has taken its place. Whether ours is gone."""
        try:
            if entry := self.arrived():
                remove(self.name, entry)
        except CkptfsError as error:
            return isinstance(error, Stale)
        return True

    def abort(self) -> bool:
        """Whether the server has dropped the parts."""
        # A part that arrives after the abort could be kept, and billed.
        for late in concurrent.futures.wait(self._under_way, _LAST_PARTS_SECONDS).not_done:
            late.cancel()
        try:
            _complete(self.name, self._upload.abort, _TIDYING)
        except CkptfsError:  # it must not hide the failure that it follows
            return False
        return True

    def _send(self) -> None:
        if not self._count:
            self._under_way.append(self._start(self._upload.begin))
        self._wait(self._upload.lanes - 1 if self._count else 0)
        part, self._part, self._count = self._part, bytearray(), self._count + 1
        self._under_way.append(self._start(partial(self._upload.send, self._count, part), len(part)))

    def _start(self, attempt: Callable[[], Awaitable[None]], size: int = 0) -> Future[None]:
        patience = calls.USUAL if self._upload.can_retry else calls.ONCE
        return calls.start(calls.persist(self._store, self.name, attempt, size, patience))

    def _wait(self, left: int) -> None:
        while len(self._under_way) > left:
            calls.wait(self._under_way[0])
            self._under_way.popleft()


def remove(name: str, entry: Entry, patience: Patience = _TIDYING) -> None:
    """Delete that version of a file. Raises Stale if another has the name."""
    try:
        with suppress(NotFound):
            _complete(name, partial(store_for(name).remove, name, entry), patience)
    except Stale:
        if lookup.find(name):  # if not, an earlier try has deleted it
            raise


def describe(name: str, patience: Patience = calls.USUAL) -> Entry | None:
    """The file as it is now, with its mark."""
    with suppress(NotFound):
        entry = _complete(name, partial(store_for(name).describe, name), patience)
        return None if entry.is_directory else entry
    return None


def abandon(name: str, identity: str) -> None:
    """Abort an upload, whichever process began it."""
    with suppress(NotFound, calls.Denied):
        if identity:
            _complete(name, partial(store_for(name).abandon, name, identity), calls.USUAL)


def copy(source: str, entry: Entry, name: str, replaces: Entry | None, mark: str) -> None:
    """Have the server copy that version of `source`. `replaces` is as for `RemoteSink`."""
    store, done = store_for(name), 0
    work, patience = store.copy(source, entry, name, replaces, mark), calls.USUAL._replace(seconds=_FINISHING.seconds)
    try:
        while (now := calls.run(calls.persist(store, source, work.step, patience=patience))) is not None:
            progress.advance(now - done)
            done = now
    except BaseException as error:
        with suppress(CkptfsError):
            _complete(name, work.abort, _TIDYING)
        # A retry fails its own condition if only the answer to the try before was lost.
        if not (isinstance(error, Stale) and (found := describe(name)) and found.mark == mark):
            raise
    finally:
        lookup.forget()
    progress.advance(entry.size - done)


def write_small(name: str, data: bytes, replaces: Entry | None, mark: str = "") -> None:
    """Raises Stale unless `replaces` still has the name, or for None nothing."""
    sink = RemoteSink(name, len(data), replaces, mark)
    try:
        sink.write(data)
        sink.flush()
        sink.finish()
    except BaseException:
        sink.abort()
        raise


def _complete(name: str, attempt: Callable[[], Awaitable[T]], patience: Patience) -> T:
    """It also runs for a command that was cancelled."""
    try:
        return calls.start(calls.persist(store_for(name), name, attempt, patience=patience)).result()
    finally:
        lookup.forget()
