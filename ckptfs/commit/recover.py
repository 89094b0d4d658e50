"""Finishing or undoing a commit from its record. Every step can be interrupted and run again."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from ckptfs import storage
from ckptfs.commit import record as records
from ckptfs.commit.record import Record
from ckptfs.errors import StorageError
from ckptfs.formats.interface import Location
from ckptfs.storage import disk
from ckptfs.storage.local import own_append

# Each ends the sentence "An interrupted commit was ...".
Outcome = Literal["finished", "rolled back", "given up, because another program has saved since"]
_OVERTAKEN: Outcome = "given up, because another program has saved since"


def leftovers(location: Location) -> list[str]:
    """The files of a commit that is running or was interrupted."""
    if storage.is_remote(location.directory):
        return []
    prefix = records.temporary_prefix(location)
    return [name for name in storage.list_directory(location.directory) if name.startswith(prefix)]


def recover(location: Location, make_durable: bool = False) -> Outcome | None:
    """Clear up after an interrupted commit, if there was one.

    A commit of one file leaves nothing after its rename, which may still need `make_durable`.
    """
    if not (make_durable or leftovers(location)):
        return None
    try:
        with disk.locked(location.directory):
            sync_directories(location, [location.anchor])
            return recover_locked(location)
    except OSError as error:
        raise StorageError.of(error, advice="An interrupted commit could not be cleared up") from None


def recover_locked(location: Location) -> Outcome | None:
    if not leftovers(location):
        return None
    record = records.load(location)
    outcome = "rolled back" if record is None else _settle(location, record)
    clear(location)
    return outcome


def _settle(location: Location, record: Record) -> Outcome:
    """Equal bytes do not make an anchor ours: an index of shards is the same for every save of the same keys."""
    anchor = records.digest(location.path(location.anchor))
    waiting = [final for temporary, final in record.renames if os.path.lexists(location.path(temporary))]
    # Only we name aliases, as a detour's anchor does. The final anchor is ours once its temporary name is gone.
    if anchor in (record.new[:-1] if location.anchor in waiting else record.new):
        if any(_is_foreign(location, record, name) for name in waiting if name != location.anchor):
            return _OVERTAKEN
        obsolete = [name for name in record.obsolete if not _is_foreign(location, record, name)]
        go_forward(location, replace(record, obsolete=obsolete))
        return "finished"
    if anchor == record.old:
        _roll_back(location, record)
        return "rolled back"
    # Another program has written the checkpoint since, and the files that it may use must stay.
    if anchor in record.new:  # so it uses no alias
        sync_directories(location, [location.anchor])
        _remove(location, [name for name in record.created if name in record.obsolete])
    return _OVERTAKEN


def _is_foreign(location: Location, record: Record, name: str) -> bool:
    """Whether another program has written the file `name` since the record was saved."""
    return name in record.marks and records.file_mark(location.path(name)) not in (None, record.marks[name])


def go_forward(location: Location, record: Record) -> None:
    sync_directories(location, [location.anchor])
    for is_anchor in (False, True):
        renames = [pair for pair in record.renames if (pair[1] == location.anchor) == is_anchor]
        for temporary, final in renames:
            if os.path.lexists(location.path(temporary)):
                disk.rename(location.path(temporary), location.path(final))
        sync_directories(location, [final for _, final in renames])
    _remove(location, record.obsolete)


def _roll_back(location: Location, record: Record) -> None:
    sync_directories(location, [location.anchor])
    _remove(location, [name for name in record.created if not _is_foreign(location, record, name)])
    for name, inode, size in record.appended:
        path = location.path(name)
        status = os.lstat(path) if os.path.lexists(path) else None
        if status and status.st_ino == inode and status.st_nlink == 1 and status.st_size > size:
            with own_append(path):
                disk.truncate(path, size)
            disk.sync_path(path)


def clear(location: Location) -> None:
    """Remove the record, and then the temporary files."""
    names = leftovers(location)
    if names:
        _remove(location, [records.record_name(location)])
    for path in map(location.path, names):
        if os.path.isdir(path) and not os.path.islink(path):
            disk.remove_tree(path)
        elif os.path.lexists(path):
            disk.unlink(path)


def _remove(location: Location, names: list[str]) -> None:
    for name in names:
        disk.unlink(location.path(name))
    sync_directories(location, names)


def sync_directories(location: Location, names: Iterable[str]) -> None:
    for directory in sorted({os.path.dirname(location.path(name)) for name in names}):
        disk.sync_path(directory)
