"""The one way that any checkpoint is written.

1. Appended bytes go after the end of their files, and new files are written under temporary names.
2. The record is saved. New directories are made, and files with unused names, a detour's aliases among them, take
   those names. The publication's `before` replacements follow, and its side files are blocked.
3. One rename, usually onto the anchor, is the commit point.
4. The other files take their final names, then the final anchor, the side files and the `after` replacements.
   What is obsolete goes, then the record.

Each step is synced before the next. Up to 3 a loader finds the old checkpoint, from 3 on the new. One that reads a
blocked side file gets an error.
"""

import errno
import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from ckptfs.commit import record as records
from ckptfs.commit.record import Record, file_mark, has_switched
from ckptfs.commit.recover import clear, go_forward, recover_locked, sync_directories
from ckptfs.errors import CkptfsError, Refused, Stale, StorageError
from ckptfs.formats.interface import Location
from ckptfs.formats.publication import BLOCKER, Output, Publication
from ckptfs.messages import Message, phrase
from ckptfs.storage import Sink, disk, progress, rclone
from ckptfs.storage.local import closed_for_replacing, own_append
from ckptfs.storage.reflinks import Run, runs_in
from ckptfs.tensors.paths import ancestors
from ckptfs.text import format_size

BeforeSwitch = Callable[[list[str]], None]

NOT_CLEARED = Message("The edits are written, but clearing up failed", hint=phrase("Finish that with: `commit`"))


def publish(location: Location, publication: Publication, before_switch: BeforeSwitch | None = None) -> None:
    """Carry out `publication`. The caller holds `disk.locked(location.directory)` and has recovered.

    `before_switch` gets the marks that `has_switched` looks for, and can still stop it all by raising.
    An OSError means that the old checkpoint stands.
    """
    check_space_for(location.directory, publication)
    check_names(location, publication)
    publication = _without_needless_steps(location, publication)
    _refuse_mixed_states(location, publication)
    _refuse_unordered_uploads(location, publication)
    progress.start("Writing", publication.size)
    publisher = _Publisher(location, publication)
    try:
        publisher.run(before_switch)
    except BaseException as error:
        is_failure = isinstance(error, OSError | StorageError | Stale)
        if not (is_failure and publisher.has_switched()):
            with suppress(OSError, CkptfsError):  # then the next command that writes does it
                recover_locked(location)
        if not publisher.has_switched():
            if is_failure:
                publisher.require_old_file()
            raise
        progress.note_written(location.name)
        if not is_failure:
            raise
        _finish(location)


def check_names(location: Location, publication: Publication) -> None:
    """Refuse a name that leads out of the directory, or whose rename would fail halfway through the commit."""
    for name in (*publication.touched_names(), *publication.obsolete_directories):
        if not records.is_inside(location, name):
            raise Refused(location.path(name), "lies behind a link", phrase("Use: `commit --to PATH`"))
    for name in publication.touched_names():
        if os.path.isdir(path := location.path(name)) and not os.path.islink(path):
            raise Refused(path, "is a directory, where the checkpoint has a file", "Move it away")
    for path in map(location.path, _parents(publication)):
        if os.path.lexists(path) and not os.path.isdir(path):
            raise Refused(path, "is a file, where the checkpoint needs a directory", "Move it away")


def _parents(publication: Publication) -> list[str]:
    """The subdirectories that it writes in, each after its parent."""
    names = (output.name for output in publication.final_outputs())
    return sorted({parent for name in names for parent in ancestors(name) if parent})


def _without_needless_steps(location: Location, publication: Publication) -> Publication:
    """Where there is no checkpoint yet and no side file to keep, the files need only be there before the anchor."""
    names = [location.anchor, *(output.name for output in publication.side_files), *publication.obsolete_side_files]
    if any(os.path.lexists(location.path(name)) for name in names):
        return publication
    outputs = publication.final_outputs()
    return replace(
        publication, outputs=outputs, commit_point=None, before=(), after=(), side_files=(), obsolete_side_files=()
    )


def _refuse_mixed_states(location: Location, publication: Publication) -> None:
    """Refuse a publication that could show a loader old and new files together, or that recovery could not settle."""
    point, detour = publication.commit_point or location.anchor, publication.detour
    outputs = [output.name for output in publication.outputs]
    before = [output.name for output in publication.before]
    side_files = [*(output.name for output in publication.side_files), *publication.obsolete_side_files]
    # An output with an unused name may also be obsolete: it is then needed only on the way.
    passing = {name for name in {*outputs} & {*publication.obsolete} if not os.path.lexists(location.path(name))}
    once = Counter([*outputs, *before, *side_files, *(name for name in publication.obsolete if name not in passing)])
    if unclear := [name for name, count in once.items() if count > 1] or {point} - set(outputs):
        raise Refused(
            location.path(min(unclear)), "the commit has no single step that writes it, so nothing was written"
        )
    stepwise = (*(output.name for output in publication.replacements), *side_files, point)
    if foreign := next((name for name in stepwise if not records.may_replace(location, name)), None):
        raise Refused(location.path(foreign), "is not one of the checkpoint's files, so a commit may not replace it")
    if os.path.exists(location.path(location.anchor)):
        switched = {point, *(detour.aliases.values() if detour else ())}
        for name in outputs:
            if name not in switched and os.path.lexists(location.path(name)):
                raise Refused(
                    location.path(name),
                    f"cannot be replaced at one stroke with {point}, so a loader could get old and new files mixed",
                    phrase("Write a new checkpoint with: `commit --to PATH`"),
                )


def _refuse_unordered_uploads(location: Location, publication: Publication) -> None:
    """Behind rclone's write cache, the store could lose old files before the new ones arrive."""
    names = set(publication.touched_names())
    if len(names) == 1 or not any(rclone.holds(location.path(name)) for name in names):
        return
    if rclone.uploads_later(location.path(records.temporary_prefix(location) + "probe")):
        raise Refused(
            location.name,
            "several files must change in order, and rclone's write cache uploads them in any order, "
            "so nothing was written",
            phrase("Mount it with rclone's cache mode off, or write a new checkpoint with: `commit --to PATH`"),
        )


def _finish(location: Location) -> None:
    """Complete a commit that failed after its commit point."""
    try:
        sync_directories(location, [location.anchor])
        recover_locked(location)
    except OSError as error:
        raise StorageError.of(error, location.name, NOT_CLEARED) from None


def shared_size(directory: str, publication: Publication) -> int:
    """How many of its bytes will be shared with old files, not written, if it is published in `directory`."""
    can_share, shared = cache(partial(disk.can_share, directory=directory)), 0
    for output in (*publication.outputs, *publication.replacements):
        position = 0
        for part in runs_in(output.outline()):
            if isinstance(part, Run) and (blocks := part.shareable(position)) and can_share(part.file):
                shared += len(blocks)
            position += part.size
    return shared


def check_space_for(directory: str, publication: Publication) -> None:
    if disk.free_space(directory) < publication.size:
        check_space(directory, publication.size - shared_size(directory, publication))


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
        self.point = publication.commit_point or location.anchor
        self.side_files = [*(output.name for output in publication.side_files), *publication.obsolete_side_files]
        # The temporary name of each output, and (temporary, final) of the replacements ahead of the commit point.
        self.temporaries: dict[str, str] = {}
        self.before: list[tuple[str, str]] = []
        self.count = 0
        self.marks: list[str] = []
        watched = (location.anchor, self.point, *self.side_files, *(output.name for output in publication.before))
        self.old_marks = {name: file_mark(location.path(name)) for name in watched}
        self.new_directories = [name for name in _parents(publication) if not os.path.isdir(location.path(name))]
        # A lone anchor needs no record: either its rename happened, or there is only a temporary file to delete.
        self.is_recorded = publication.touched_names() != [location.anchor] or bool(
            publication.detour or publication.obsolete_directories or self.new_directories
        )
        # On rclone that file may be the only copy, if the rename fails halfway.
        self.is_recorded |= rclone.holds(location.path(self.point))
        self._has_renamed = False
        old = records.digest(location.path(self.point)) if self.is_recorded else None
        self.record = Record(old, commit_point=publication.commit_point)

    def run(self, before_switch: BeforeSwitch | None) -> None:
        location = self.location
        self._append()
        versions = self._write_all()
        progress.advance(0)
        suffix = "" if self.point == location.anchor else f"/{self.point}"
        self.marks = [mark + suffix for name in versions if (mark := file_mark(location.path(name)))]
        if before_switch:
            before_switch(self.marks)
        if self.is_recorded:
            self._require_unchanged(self.old_marks)
            self._prepare(self._save_record(versions))
        self._require_unchanged([self.point])
        self._switch(location.path(versions[0]), location.path(self.point))
        self._has_renamed = True
        progress.note_written(location.name)
        go_forward(location, self.record)
        clear(location)

    def _switch(self, new: str, path: str) -> None:
        if not rclone.holds(path):
            disk.rename(new, path)
            return
        status = os.stat(new)
        with closed_for_replacing(path):
            disk.rename(new, path)
        rclone.note_committed(path, status, self.record.new[0])

    def has_switched(self) -> bool:
        return self._has_renamed or has_switched(self.location, self.marks)

    def require_old_file(self) -> None:
        """After a failure, raise if a rename that is not atomic has deleted the old file and left the new one aside."""
        path, new = self.location.path(self.point), self.location.path(self.temporaries.get(self.point, self.point))
        if self.old_marks[self.point] and not os.path.lexists(path) and os.path.lexists(new):
            renames = [pair for pair in self.record.renames if pair[1] != self.point] + self.record.after
            rest = "".join(f", and {temporary} to {final}" for temporary, final in renames)
            raise StorageError(path, "was deleted by a rename that then failed", f"Rename {new} to it{rest}")

    def _require_unchanged(self, names: Iterable[str]) -> None:
        """Raise Stale if another program has written one of `names`. The lock keeps out only ckptfs."""
        if any(file_mark(self.location.path(name)) != self.old_marks[name] for name in names):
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

    def _write_all(self) -> list[str]:
        """Write every new file under a temporary name. Returns those that the commit point's file becomes in turn."""
        publication = self.publication

        def written(outputs: Iterable[Output]) -> list[tuple[str, str]]:
            return [(self._write(output.write, like=output.name), output.name) for output in outputs]

        self.temporaries = {name: temporary for temporary, name in written(publication.outputs)}
        interim = [self._write(publication.detour.write_anchor, like=self.point)] if publication.detour else []
        self.before = written([*publication.before, *(Output.of(name, BLOCKER) for name in self.side_files)])
        self.record.after = written([*publication.side_files, *publication.after])
        later = [temporary for temporary, name in self.record.after if name == self.point]
        return [*interim, self.temporaries[self.point], *later]

    def _temporary_name(self) -> str:
        self.count += 1
        return f"{records.temporary_prefix(self.location)}{self.count}"

    def _write(self, write: Callable[[Sink], None], like: str) -> str:
        name = self._temporary_name()
        models = (self.location.path(candidate) for candidate in (like, self.location.anchor))
        with disk.create(self.location.path(name), like=next(filter(os.path.exists, models), None)) as sink:
            write(sink)
        return name

    def _save_record(self, versions: list[str]) -> dict[str, str]:
        """Returns the temporary names of the outputs that take their final names ahead of the commit point."""
        location, record, publication = self.location, self.record, self.publication
        aliases = publication.detour.aliases if publication.detour else {}
        late = {self.point, *aliases.values()}
        early = {name: temporary for name, temporary in self.temporaries.items() if name not in late}
        record.new = [found for name in versions if (found := records.digest(location.path(name)))]
        record.created, record.created_directories = [*early, *aliases], self.new_directories
        for _, name in self.before:
            if os.path.lexists(location.path(name)):
                record.kept.append((kept := self._temporary_name(), name))
                disk.link_or_copy(location.path(name), location.path(kept), follow=False)
            else:
                record.created.append(name)
        record.renames = [(temporary, name) for name, temporary in self.temporaries.items() if name in late]
        record.side_files = self.side_files
        files, record.obsolete_directories = self._obsolete_trees()
        record.obsolete = [*aliases, *publication.obsolete_side_files, *publication.obsolete, *files]
        record.marks = {name: file_mark(location.path(name)) for name in (*publication.touched_names(), *files)}
        record.marks |= {name: file_mark(location.path(temporary)) for name, temporary in early.items()}
        ours = (temporary for temporary, _ in (*record.renames, *self.before, *record.after))
        record.written = [mark for name in ours if (mark := file_mark(location.path(name)))]
        disk.sync_path(location.directory)  # recovery takes a missing temporary file for one that was renamed
        records.save(location, record)
        return early

    def _obsolete_trees(self) -> tuple[list[str], list[str]]:
        """The files to delete in the obsolete directories, and those directories with all that are under them."""
        location, touched = self.location, set(self.publication.touched_names())
        files, directories = [], []
        for top in map(location.path, self.publication.obsolete_directories):
            for path, _, names in () if os.path.islink(top) else os.walk(top):
                if (directory := os.path.relpath(path, location.directory)) != ".":
                    directories.append(directory)
                    files += [f"{directory}/{name}" for name in names]
        return [name for name in files if name not in touched and location.format.owns(location, name)], directories

    def _prepare(self, early: dict[str, str]) -> None:
        """All that lies between saving the record and the commit point."""
        location, detour = self.location, self.publication.detour
        for name in self.new_directories:
            disk.make_directory(location.path(name))
        sync_directories(location, self.new_directories)
        for name, temporary in early.items():
            disk.rename(location.path(temporary), location.path(name))
        for alias, original in detour.aliases.items() if detour else ():
            if original is None:
                with disk.create(location.path(alias), like=location.path(location.anchor)):
                    pass
            else:
                disk.link_or_copy(location.path(self.temporaries.get(original, original)), location.path(alias))
        sync_directories(location, self.record.created)
        for temporary, name in self.before:
            disk.rename(location.path(temporary), location.path(name))
            sync_directories(location, [name])
