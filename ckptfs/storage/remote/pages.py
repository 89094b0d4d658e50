"""One version of a file as pages, each of which is in the cache, on its way, or missing."""

import os
import threading
import time
from concurrent.futures import Future
from functools import partial
from itertools import groupby

from ckptfs.errors import NotFound, Stale, Unreachable
from ckptfs.storage import cache
from ckptfs.storage.remote import calls, lookup
from ckptfs.storage.remote.schemes import store_for
from ckptfs.storage.remote.store import PAGE, Entry, Fault, Store

Fetch = Future[dict[int, bytes]]

# After a lasting fault, reads get one try for this long: the kernel repeats a failed read before it reports it.
_DOUBT_SECONDS = 5.0

_lock = threading.RLock()
_on_their_way: dict[tuple[Entry, int], Fetch] = {}
os.register_at_fork(after_in_child=_on_their_way.clear)


def covering(start: int, stop: int) -> range:
    return range(start // PAGE, -(-stop // PAGE))


class Pages:
    def __init__(self, name: str, entry: Entry) -> None:
        self._name, self._entry = name, entry
        self.is_stale = False
        self._doubted_until = 0.0

    def find(self, number: int) -> bytes | Fetch | None:
        key = self._entry, number
        # In this order, because a page enters the cache before it stops being on its way.
        return _on_their_way.get(key) or cache.get(key)

    def request(self, numbers: range, pages_per_request: int) -> list[bytes | Fetch]:
        """Start fetching those that are missing. What is returned stays good even if the cache drops it."""
        found: list[bytes | Fetch] = []
        with _lock:
            states = [(number, self.find(number)) for number in numbers]
            for is_missing, group in groupby(states, key=lambda state: state[1] is None):
                members = list(group)
                if not is_missing:
                    found += [state for _, state in members if state is not None]
                    continue
                gap = range(members[0][0], members[-1][0] + 1)
                for index in range(0, len(gap), pages_per_request):
                    part = gap[index : index + pages_per_request]
                    found += [self._start(part)] * len(part)
        return found

    def _start(self, numbers: range) -> Fetch:
        fetch = calls.start(self._fetch(store_for(self._name), numbers))
        _on_their_way.update(((self._entry, number), fetch) for number in numbers)
        return fetch

    async def _fetch(self, store: Store, numbers: range) -> dict[int, bytes]:
        start, stop = numbers.start * PAGE, min(numbers.stop * PAGE, self._entry.size)
        patience = calls.USUAL._replace(tries=1) if time.monotonic() < self._doubted_until else calls.USUAL
        try:
            data = await calls.persist(
                store, self._name, partial(self._read, store, start, stop), stop - start, patience
            )
            self._doubted_until = 0.0
            pages = {number: data[index * PAGE : (index + 1) * PAGE] for index, number in enumerate(numbers)}
            for number, page in pages.items():
                cache.put((self._entry, number), page)
            return pages
        except Unreachable:
            self._doubted_until = time.monotonic() + _DOUBT_SECONDS
            raise
        except (NotFound, Stale):
            self.is_stale = True
            lookup.forget()
            raise calls.changed(self._name) from None
        finally:
            with _lock:
                for number in numbers:
                    _on_their_way.pop((self._entry, number), None)

    async def _read(self, store: Store, start: int, stop: int) -> bytes:
        data = await store.read(self._name, self._entry, start, stop)
        if len(data) != stop - start:
            raise Fault("passing", f"the server sent {len(data):,} bytes in place of {stop - start:,}")
        return data
