"""What exists. Finding a checkpoint asks about dozens of names, so answers are remembered for a moment."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from cachetools import TTLCache

from ckptfs.errors import CkptfsError, NotFound, Unreachable
from ckptfs.storage.remote import calls, urls
from ckptfs.storage.remote.calls import Denied, Patience
from ckptfs.storage.remote.schemes import store_for
from ckptfs.storage.remote.store import DIRECTORY, Entry
from ckptfs.storage.source import Stat

_REMEMBERED_SECONDS = 10.0
# Long enough that one look at a directory serves all the shards in it.
CURRENT_SECONDS = 1.0
# A library that gathers all pages itself gets the time for this many bytes.
_WHOLE_LISTING_BYTES = 1 << 20


class _Directory(NamedTuple):
    # None if it cannot be listed, or has more than the one page that was asked for.
    entries: Mapping[str, Entry] | None
    has_more: bool = False


_lock = threading.Lock()
# Each answer is kept with its time.
_directories: "TTLCache[str, tuple[float, _Directory]]" = TTLCache(1024, _REMEMBERED_SECONDS)
_files: "TTLCache[str, tuple[float, Entry | Denied | None]]" = TTLCache(4096, _REMEMBERED_SECONDS)
# Directories whose server has just failed to say whether a file is current.
_silent: "TTLCache[str, bool]" = TTLCache(64, 2.0)


def forget() -> None:
    with _lock:
        for remembered in (_directories, _files, _silent):
            remembered.clear()


def find(name: str, max_age: float = _REMEMBERED_SECONDS, patience: Patience | None = None) -> Entry | None:
    """Raises Denied if the server will not say."""
    if urls.is_root(name):
        return DIRECTORY if urls.is_known_root(name) else None
    parent, _, leaf = name.rpartition("/")
    since, patience = time.monotonic() - max_age, patience or calls.USUAL
    entries = _directory(parent, since, patience, whole=False).entries
    return _file(name, since, patience) if entries is None else entries.get(leaf)


def stat(name: str) -> Stat | None:
    with suppress(Denied):
        if entry := find(name):
            return Stat(entry.size, entry.mtime_ns, entry.is_directory)
    return None


def list_directory(name: str) -> list[str]:
    return list(_whole(name) or ())


def is_current(name: str, entry: Entry) -> bool:
    """True also if the server cannot be asked: reading will tell."""
    parent = name.rpartition("/")[0]
    with _lock:
        if parent in _silent:
            return True
    try:
        found = find(name, CURRENT_SECONDS, calls.BRIEF)
    except (Denied, Unreachable):
        with _lock:
            _silent[parent] = True
        return True
    return found is not None and found.version == entry.version


def why_unseen(name: str) -> CkptfsError | None:
    """The server's part in there being no checkpoint at `name`, if it has one."""
    try:
        entry = find(name)
    except Denied as error:
        return error
    if (entry is None or entry.is_directory) and _whole(name) is None:
        return NotFound(name, "no such file, and this server does not list directories", "Name a file or a prefix")
    return None


def _whole(name: str) -> Mapping[str, Entry] | None:
    if urls.is_root(name) and not urls.is_known_root(name):
        return {}
    return _directory(name, time.monotonic() - _REMEMBERED_SECONDS, calls.USUAL, whole=True).entries


def _directory(name: str, since: float, patience: Patience, whole: bool) -> _Directory:
    with _lock:
        seen, directory = _directories.get(name, (since, None))
    if directory is None or seen < since or (whole and directory.has_more):
        if not (whole or store_for(name).lists_in_pages):
            return _Directory(None)
        directory = _list(name, patience, whole)
        with _lock:
            _directories[name] = time.monotonic(), directory
    return directory


def _list(name: str, patience: Patience, whole: bool) -> _Directory:
    store, more = store_for(name), None
    size = 0 if store.lists_in_pages else _WHOLE_LISTING_BYTES
    entries: dict[str, Entry] = {}
    while True:
        try:
            page = calls.run(calls.persist(store, name, partial(store.list, name, more), size, patience))
        except NotFound:
            return _Directory({})
        except Denied:
            return _Directory(None)
        entries |= page.entries
        if (more := page.more) is None:
            return _Directory(entries)
        if not whole:
            return _Directory(None, has_more=True)


def _file(name: str, since: float, patience: Patience) -> Entry | None:
    with _lock:
        seen, found = _files.get(name, (None, None))
    if seen is None or seen < since:
        store = store_for(name)
        try:
            found = calls.run(calls.persist(store, name, partial(store.describe, name), patience=patience))
        except NotFound:
            found = None
        except Denied as error:
            found = error
        with _lock:
            _files[name] = time.monotonic(), found
    if isinstance(found, Denied):
        raise Denied(str(found))
    return found
