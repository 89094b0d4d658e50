"""What exists. Finding a checkpoint asks about dozens of names, so answers are remembered for a moment."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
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
# A tree may hold millions of other files. Listing it is given up where it would save few requests.
_DIRECTORIES_PER_TREE_PAGE = 4
_REQUESTS_AT_ONCE = 16


class _Directory(NamedTuple):
    # None if it cannot be listed, or has more than the one page that was asked for.
    entries: Mapping[str, Entry] | None
    has_more: bool = False
    # Whether it all came in one answer, and so shows one moment.
    is_one_page: bool = False


_lock = threading.Lock()
# Each answer is kept with its time.
_directories: "TTLCache[str, tuple[float, _Directory]]" = TTLCache(1024, _REMEMBERED_SECONDS)
_files: "TTLCache[str, tuple[float, Entry | Denied | None]]" = TTLCache(4096, _REMEMBERED_SECONDS)
# Directories whose server has just failed to say whether a file is current.
_silent: "TTLCache[str, bool]" = TTLCache(64, 2.0)
# The listings that `holding` keeps.
_held: ContextVar[dict[str, _Directory] | None] = ContextVar("held", default=None)


def forget() -> None:
    with _lock:
        for remembered in (_directories, _files, _silent):
            remembered.clear()


def look_afresh(name: str) -> None:
    forget()
    if held := _held.get():
        held.clear()
    store_for(name).look_afresh()


@contextmanager
def holding(name: str, is_walked: Callable[[str], bool]) -> Iterator[None]:
    """Meanwhile this thread is answered from one listing of the directory, and of its subdirectories if many."""
    if not ((status := stat(name)) and status.is_directory):
        yield
        return
    top = _directory(name, time.monotonic() - _REMEMBERED_SECONDS, calls.USUAL, whole=True)
    inner = [leaf for leaf, entry in (top.entries or {}).items() if entry.is_directory]
    walked = set(filter(is_walked, inner))
    token = _held.set({**_tree(name, len(inner) // _DIRECTORIES_PER_TREE_PAGE or bool(walked), walked), name: top})
    try:
        yield
    finally:
        _held.reset(token)


def _tree(name: str, most_pages: int, walked: set[str]) -> dict[str, _Directory]:
    """The directories below `name` that so many pages show whole. Pages that end in one of `walked` do not count."""
    store, more, last = store_for(name), None, ""
    found: dict[str, dict[str, Entry]] = {}
    while most_pages:
        try:
            page = calls.run(calls.persist(store, name, partial(store.list_tree, name, more)))
        except (Denied, NotFound):
            return {}
        for path, entry in page.entries.items():
            last, parent = f"{name}/{path}", name
            *directories, leaf = path.split("/")
            for directory in directories:
                if not found.setdefault(parent, {}).get(directory, DIRECTORY).size:
                    found[parent][directory] = DIRECTORY
                parent += f"/{directory}"
            found.setdefault(parent, {})[leaf] = entry
        if (more := page.more) is None:
            break
        if last.removeprefix(name + "/").partition("/")[0] not in walked:
            most_pages -= 1
    return {
        path: _Directory({leaf: entry for leaf, entry in entries.items() if leaf})
        for path, entries in found.items()
        if more is None or not last.startswith(path + "/")
    }


def stood_together(versions: Mapping[str, str]) -> bool:
    """Whether these files, by name, all had these versions at one moment: that of a listing, or else now."""
    parent = next(iter(versions)).rpartition("/")[0]
    with _lock:
        _, directory = _directories.get(parent, (0.0, _Directory(None)))
    listed = directory.entries if directory.is_one_page and directory.entries else {}
    entries = ((listed.get(name.removeprefix(parent + "/")), version) for name, version in versions.items())
    return all(entry and entry.version == version for entry, version in entries) or calls.run(_still_stand(versions))


async def _still_stand(versions: Mapping[str, str]) -> bool:
    lanes = asyncio.Semaphore(_REQUESTS_AT_ONCE)

    async def stands(name: str, version: str) -> bool:
        store = store_for(name)
        async with lanes:
            try:
                return (await calls.persist(store, name, partial(store.describe, name))).version == version
            except NotFound:
                return False

    return all(await asyncio.gather(*(stands(name, version) for name, version in versions.items())))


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
    if held := _held.get():
        parent, _, leaf = name.rpartition("/")
        if name in held:
            return held[name]
        if parent in held and (beside := held[parent].entries) is not None and leaf not in beside:
            return _Directory({})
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
        if page.more is None:
            return _Directory(entries, is_one_page=more is None)
        more = page.more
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
