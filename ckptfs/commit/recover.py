"""Finishing or undoing a commit from its record. Every step can be interrupted and run again."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Literal

from ckptfs import storage
from ckptfs.commit import record as records
from ckptfs.commit.patched_file import PatchedFile
from ckptfs.commit.record import DONE, MIXED, PHASES, SAVED, Record
from ckptfs.errors import Damaged, StorageError
from ckptfs.formats.interface import Location
from ckptfs.formats.publication import BLOCKER
from ckptfs.storage import disk, rclone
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
    if not (names := leftovers(location)):
        return None
    record = records.load(location)
    # By the listing, since a file that a failing disk cannot tell of must not count as gone.
    phase = next((phase for phase in PHASES if records.temporary_prefix(location) + phase in names), None)
    if record:
        outcome = _settle_patch(location, record, phase) if record.patches else _settle(location, record)
    elif phase == MIXED or records.record_name(location) in names:
        path = location.path(records.record_name(location))
        raise Damaged(path, "cannot be found, and an interrupted commit needs it", "Put it back, or try again")
    else:
        outcome = "finished" if phase == DONE else "rolled back"
    clear(location)
    return outcome


def _settle(location: Location, record: Record) -> Outcome:
    """Go forward or roll back, by what lies at the commit point.

    Equal bytes do not make that file ours: an index of shards is the same for every save of the same keys.
    """
    point = record.commit_point or location.anchor
    found = records.digest(location.path(point))
    waiting = [final for source, final in (*record.renames, *record.after) if os.path.lexists(location.path(source))]
    if found is None and record.old and point in waiting and rclone.holds(location.directory):
        go_forward(location, record)  # a rename has deleted its target and then failed: ours is the only copy
        return "finished"
    # Only we name aliases, as a detour's anchor does. Any other version is ours once its temporary name is gone.
    if found in record.new[: len(record.new) - waiting.count(point)]:
        foreign = {name for name in (*waiting, *record.obsolete) if _is_foreign(location, record, name)}
        # Whoever wrote over a blocked side file has mended it by hand. That stays, and the rest goes on.
        if foreign.intersection(waiting) - {point, *record.side_files}:
            _unblock(location, record, record.after)
            return _OVERTAKEN
        after = [(source, final) for source, final in record.after if final == point or final not in foreign]
        obsolete = [name for name in record.obsolete if name not in foreign]
        go_forward(location, replace(record, after=after, obsolete=obsolete))
        return "finished"
    if found == record.old:
        _roll_back(location, record)
        return "rolled back"
    # Another program has written the checkpoint since, and the files that it may use must stay.
    if found in record.new:  # so it uses no alias
        sync_directories(location, [point])
        _remove(location, [name for name in record.created if name in record.obsolete])
    _unblock(location, record, record.kept)
    return _OVERTAKEN


def _settle_patch(location: Location, record: Record, phase: str | None) -> Outcome:
    """Go forward or roll back, by the name of the saved bytes. The steps are in `commit/patch.py`."""
    disk.sync_path(location.directory)
    files = [PatchedFile(location, patch) for patch in record.patches]
    blocked = [file for file in files if file.is_blocked()]
    if phase is None and blocked:
        lost = records.saved_bytes_path(location, "*")
        raise Damaged(lost, f"is gone, and had the bytes that {blocked[0].path} needs", "Put it back")
    is_done = phase == DONE
    # While they are mixed all are blocked, so one that is not is another program's.
    whole = [file for file in files if phase in (SAVED, DONE) and file not in blocked and file.looks(is_done)]
    others = [file for file in files if file not in blocked and file not in whole]
    for file in others:
        file.require_replaced(has_company=bool(blocked))
    is_overtaken = bool(others)
    with ExitStack() as readers:
        for file in (*blocked, *whole):
            readers.enter_context(own_append(file.path))
        if phase == MIXED:
            _put_back(location, record, blocked)
        elif is_done and is_overtaken:
            _unblock(location, record, record.after[len(record.side_files) :])
        elif is_done:
            foreign = {name for name in record.marks if _is_foreign(location, record, name)}
            for pair in (pair for pair in record.after if pair[1] not in foreign):
                _rename(location, [pair])
            _remove(location, [name for name in record.obsolete if name not in foreign])
        for file in blocked:
            if not is_done:
                file.shrink()
            file.require_body(is_done)
            file.unblock(is_done)
        for file in whole:
            file.finish_unblocking(is_done)
    return _OVERTAKEN if is_overtaken else "finished" if is_done else "rolled back"


def _put_back(location: Location, record: Record, files: list[PatchedFile]) -> None:
    saved = storage.open_file(records.saved_bytes_path(location, MIXED))
    places = {patch.name: place for patch, place in record.placed_patches()}
    for file in files:
        file.put_back(saved, *places[file.record.name])
    change_phase(location, MIXED, SAVED)


def change_phase(location: Location, old: str, new: str) -> None:
    disk.rename(records.saved_bytes_path(location, old), records.saved_bytes_path(location, new))
    disk.sync_path(location.directory)


def _is_foreign(location: Location, record: Record, name: str) -> bool:
    """Whether another program has written the file `name` since the record was saved."""
    mark = records.file_mark(location.path(name))
    return name in record.marks and mark not in (None, record.marks[name]) and mark not in record.written


def _unblock(location: Location, record: Record, versions: list[tuple[str, str]]) -> None:
    """When a commit is given up, replace each side file that is still blocked by its one of `versions`, or by none."""
    for name in record.side_files:
        path = location.path(name)
        if os.path.isfile(path) and storage.open_file(path).read(0, len(BLOCKER) + 1) == BLOCKER:
            if pairs := [pair for pair in versions if pair[1] == name]:
                _rename(location, pairs)
            else:
                _remove(location, [name])


def go_forward(location: Location, record: Record) -> None:
    point = record.commit_point or location.anchor
    sync_directories(location, [point])
    _rename(location, [pair for pair in record.renames if pair[1] != point])
    for pair in (*(pair for pair in record.renames if pair[1] == point), *record.after):
        _rename(location, [pair])
    _remove(location, record.obsolete)
    _remove_directories(location, record.obsolete_directories)


def _roll_back(location: Location, record: Record) -> None:
    sync_directories(location, [record.commit_point or location.anchor])
    for kept, name in reversed(record.kept):
        if not _is_foreign(location, record, name):
            _rename(location, [(kept, name)])
    _remove(location, [name for name in record.created if not _is_foreign(location, record, name)])
    _remove_directories(location, record.created_directories)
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


def _rename(location: Location, pairs: list[tuple[str, str]]) -> None:
    """A temporary file that is gone has been renamed already."""
    for temporary, final in pairs:
        if os.path.lexists(location.path(temporary)):
            disk.rename(location.path(temporary), location.path(final))
    sync_directories(location, [final for _, final in pairs])


def _remove_directories(location: Location, names: list[str]) -> None:
    for name in sorted(names, reverse=True):  # each before its parent
        disk.remove_directory(location.path(name))
    sync_directories(location, names)


def _remove(location: Location, names: list[str]) -> None:
    for name in names:
        disk.unlink(location.path(name))
    sync_directories(location, names)


def sync_directories(location: Location, names: Iterable[str]) -> None:
    for directory in sorted({os.path.dirname(location.path(name)) for name in names}):
        if os.path.isdir(directory):
            disk.sync_path(directory)
