"""The one way that any checkpoint is written.

1. Appended bytes go after the end of their files, and new files are written under temporary names.
2. The record is saved. Files with unused names, a detour's aliases among them, take those names.
3. One rename onto the anchor is the commit point.
4. The other files take their final names, then the final anchor; what is obsolete goes, then the record.

Each step is synced before the next. Up to 3 a loader finds the old checkpoint, from 3 on the new.
"""

import errno
import os
from collections.abc import Callable
from contextlib import suppress

from ckptfs.commit import record as records
from ckptfs.commit.record import Record, file_mark
from ckptfs.commit.recover import clear, go_forward, recover_locked, sync_directories
from ckptfs.errors import CkptfsError, Refused, Stale, StorageError
from ckptfs.formats.interface import Location
from ckptfs.formats.publication import Publication
from ckptfs.messages import Message, phrase
from ckptfs.storage import Sink, disk, progress
from ckptfs.storage.local import own_append
from ckptfs.text import format_size

BeforeSwitch = Callable[[list[str]], None]

NOT_CLEARED = Message("The edits are written, but clearing up failed", hint=phrase("Finish that with: `commit`"))


def publish(location: Location, publication: Publication, before_switch: BeforeSwitch | None = None) -> None:
    """Carry out `publication`. The caller holds `disk.locked(location.directory)` and has recovered.

    `before_switch` gets the marks of the files that will be the anchor, and can still stop it all by raising.
    An OSError means that the old checkpoint stands.
    """
    check_space(location.directory, publication.size)
    for name in touched_names(publication):
        if not records.is_inside(location, name):
            raise Refused(location.path(name), "lies behind a link", phrase("Use: `commit --to PATH`"))
    progress.start("Writing", publication.size)
    publisher = _Publisher(location, publication)
    try:
        publisher.run(before_switch)
    except BaseException as error:
        if isinstance(error, OSError) and file_mark(location.path(location.anchor)) in publisher.marks:
            _finish(location)
            return
        with suppress(OSError, CkptfsError):  # then the next command that writes does it
            recover_locked(location)
        raise


def touched_names(publication: Publication) -> list[str]:
    """The files that it writes, replaces or removes."""
    return [*(output.name for output in (*publication.outputs, *publication.appends)), *publication.obsolete]


def _finish(location: Location) -> None:
    try:
        sync_directories(location, [location.anchor])
        recover_locked(location)
    except OSError as error:
        raise StorageError.of(error, location.name, NOT_CLEARED) from None


def check_space(
    directory: str, needed: int, way_out: str = phrase("write to another disk with: `commit --to PATH`")
) -> None:
    free = disk.free_space(directory)
    if free < needed:
        raise StorageError(
            directory,
            f"{format_size(needed)} must be written and {format_size(free)} is free",
            phrase("Make room, or {}", way_out),
            errno=errno.ENOSPC,
        )


class _Publisher:
    def __init__(self, location: Location, publication: Publication) -> None:
        self.location, self.publication = location, publication
        self.temporaries: dict[str, str] = {}
        self.count = 0
        self.marks: list[str] = []
        self.old_mark = file_mark(location.path(location.anchor))
        # A lone file needs no record: either its rename happened, or there is only a temporary file to delete.
        self.is_recorded = bool(
            len(publication.outputs) > 1 or publication.appends or publication.detour or publication.obsolete
        )
        self.record = Record(records.digest(location.path(location.anchor)) if self.is_recorded else None)

    def run(self, before_switch: BeforeSwitch | None) -> None:
        location, detour = self.location, self.publication.detour
        self._append()
        for output in self.publication.outputs:
            self.temporaries[output.name] = self._write(output.write, like=output.name)
        anchors = [self.temporaries[location.anchor]]
        if detour:
            anchors.insert(0, self._write(detour.write_anchor, like=location.anchor))
        progress.advance(0)
        self.marks = [mark for name in anchors if (mark := file_mark(location.path(name)))]
        if before_switch:
            before_switch(self.marks)
        if self.is_recorded:
            self._require_same_anchor()
            self._record_and_place(anchors)
        self._require_same_anchor()
        disk.rename(location.path(anchors[0]), location.path(location.anchor))
        go_forward(location, self.record)
        clear(location)

    def _require_same_anchor(self) -> None:
        """The lock keeps out only ckptfs, and writing can take minutes."""
        if file_mark(self.location.path(self.location.anchor)) != self.old_mark:
            raise Stale(
                self.location.name, "another program wrote it meanwhile, so it was left alone", phrase("See: `status`")
            )

    def _append(self) -> None:
        for output in self.publication.appends:
            status = os.lstat(self.location.path(output.name))
            self.record.appended.append((output.name, status.st_ino, status.st_size))
        if self.record.appended:
            records.save(self.location, self.record)
        for output, (name, _, size) in zip(self.publication.appends, self.record.appended, strict=True):
            with own_append(self.location.path(name)), disk.append(self.location.path(name), size) as sink:
                output.write(sink)

    def _write(self, write: Callable[[Sink], None], like: str) -> str:
        self.count += 1
        name = f"{records.temporary_prefix(self.location)}{self.count}"
        models = (self.location.path(candidate) for candidate in (like, self.location.anchor))
        with disk.create(self.location.path(name), like=next(filter(os.path.exists, models), None)) as sink:
            write(sink)
        return name

    def _record_and_place(self, anchors: list[str]) -> None:
        location, record, detour = self.location, self.record, self.publication.detour
        aliases = detour.aliases if detour else {}
        early = [
            name
            for name in self.temporaries
            if name != location.anchor
            and not detour
            and (record.old is None or not os.path.lexists(location.path(name)))
        ]
        record.new = [found for name in anchors if (found := records.digest(location.path(name)))]
        record.created = [*early, *aliases]
        record.renames = [(temporary, name) for name, temporary in self.temporaries.items() if name not in early]
        record.obsolete = [*aliases, *self.publication.obsolete]
        record.marks = {name: file_mark(location.path(name)) for name in touched_names(self.publication)}
        record.marks |= {name: file_mark(location.path(self.temporaries[name])) for name in early}
        disk.sync_path(location.directory)  # recovery takes a missing temporary file for one that was renamed
        records.save(location, record)
        for name in early:
            disk.rename(location.path(self.temporaries[name]), location.path(name))
        for alias, original in aliases.items():
            if original is None:
                with disk.create(location.path(alias), like=location.path(location.anchor)):
                    pass
            else:
                disk.link_or_copy(location.path(self.temporaries.get(original, original)), location.path(alias))
        sync_directories(location, record.created)
