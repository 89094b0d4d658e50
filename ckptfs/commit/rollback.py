"""Putting a backup back in the place of its checkpoint, byte for byte, by the same steps as a commit."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial

from ckptfs import formats, storage
from ckptfs.commit.backup import back_up_files, choose_backup, file_names, read_manifest, require_unchanged
from ckptfs.commit.in_place import require_writable, take_back
from ckptfs.commit.publish import publish
from ckptfs.commit.record import file_mark, may_replace
from ckptfs.commit.recover import recover_locked, sync_directories
from ckptfs.errors import Damaged, FormatError, NotFound, Refused, Stale, StorageError, UsageError
from ckptfs.formats.discovery.interface import DiscoverableFormat
from ckptfs.formats.discovery.side_files import PIPELINE_INDEX, may_be_side_file, side_files
from ckptfs.formats.interface import Checkpoint, Location, Options
from ckptfs.formats.publication import Output, Publication
from ckptfs.messages import phrase
from ckptfs.storage import File, disk, progress

_UNREADABLE = (Damaged, FormatError, NotFound)
_LITERALLY = Options(raw=True)


@dataclass(frozen=True)
class Rollback:
    checkpoint: str
    # The backup that is put back.
    source: str
    # None if the checkpoint's files are the backup's already.
    publication: Publication | None = None
    # The new backup of what was replaced.
    kept: str | None = None


def roll_back(
    location: Location, named: str | None, keep: bool, dry_run: bool, before_writing: Callable[[], None] | None = None
) -> Rollback:
    """Put back the backup `named`, or the latest. It stays as it is. With `keep`, what it replaces is backed up."""
    if storage.is_remote(location.directory):
        raise Refused(location.name, "a URL has no backup to put back, unless an overwrite of it was interrupted")
    source = choose_backup(location.name, named)
    saved = _open_sound(source, location)
    require_writable(location)
    try:
        with nullcontext() if dry_run else disk.locked(location.directory):
            if not dry_run:
                recover_locked(location)
            kept, absent = _side_files_in(source, location)
            names = (*_present_names(location), *file_names(saved), *kept, *absent, *side_files(location))
            marks = {name: file_mark(location.path(name)) for name in names}
            present = {name: mark for name, mark in marks.items() if mark}
            publication = _describe(saved, location, list(present), kept, absent)
            if dry_run:
                return Rollback(location.name, source, publication)
            if publication is None:
                sync_directories(location, [location.anchor])  # an earlier try may have been killed before this
                return Rollback(location.name, source)
            if before_writing:
                before_writing()
            return Rollback(location.name, source, publication, _carry_out(location, publication, present, keep))
    except OSError as error:
        raise StorageError.of(error, location.name, "The checkpoint and the backup are unchanged") from None


def locate_by_backup(path: str, named: str | None) -> Location | None:
    """Where the checkpoint `path` belongs, for one that is too damaged to be found. None if it has no backup."""
    name = storage.absolute(path)
    try:
        source = choose_backup(name, named)
    except NotFound:
        return None
    with suppress(*_UNREADABLE, UsageError):
        if (found := formats.locate_directly(source)).name == source:  # it is a directory, as a SavedModel is
            if not os.path.isdir(name):
                raise Refused(name, "is gone, so there is nothing to replace", f"Run: cp -r {source} {name}")
            return Location(found.format, name, name, found.anchor)
    if os.path.isdir(name):
        return None
    with _refusing_damage(source):
        found = formats.locate_directly(os.path.join(source, os.path.basename(name)))
    return Location(found.format, name, os.path.dirname(name), found.anchor)


@contextmanager
def _refusing_damage(source: str) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise Refused(source, phrase("is damaged, so it was not put back: {}", error)) from None


def _open_sound(source: str, location: Location) -> Checkpoint:
    """The checkpoint in the backup `source`, once all that can be checked has been."""
    anchor = os.path.join(source, location.anchor)
    if not os.path.isfile(anchor):
        raise Refused(source, f"has no {location.anchor}, so it is damaged or not a backup of {location.name}")
    with _refusing_damage(source):
        # An anchor in a subdirectory may also be that of a checkpoint of its own.
        found = formats.locate_directly(source if location.format.is_directory and "/" in location.anchor else anchor)
        if (found.format, found.anchor) != (location.format, location.anchor):
            raise Refused(source, f"is damaged, or holds another kind of checkpoint than {location.name}")
        saved = formats.open_checkpoint(found, _LITERALLY)
        if saved.damage:
            raise Damaged(saved.damage[0])
        require_unchanged(source, file_names(saved))
        progress.start("Checking the backup's tensors", sum(tensor.nbytes for tensor in saved.tensors.values()))
        for tensor in saved.tensors.values():
            with suppress(FormatError):  # a value that ckptfs cannot decode is still copied whole
                tensor.data.verify()
            progress.advance(tensor.nbytes)
    return saved


def _present_names(location: Location) -> list[str]:
    try:
        return file_names(formats.open_checkpoint(location, _LITERALLY))
    except _UNREADABLE:
        return []


def _side_files_in(backup: str, location: Location) -> tuple[list[str], list[str]]:
    """Those that the backup has, and those that were added when it was made."""
    if (manifest := read_manifest(backup)) is None:
        return [], []
    is_side_file = partial(may_be_side_file, location)
    return list(filter(is_side_file, manifest.files)), list(filter(is_side_file, manifest.absent))


def _describe(
    saved: Checkpoint, location: Location, present: list[str], kept: list[str], absent: list[str]
) -> Publication | None:
    """`present` are the files that are there now: the model's own, and any under the backup's names.

    The side files `kept` are put back, and those that were `absent` are removed.
    """
    opened = {file.path: file for file in saved.files}
    paths = {
        name: saved.location.path(name) for name in reversed([*file_names(saved), *kept])
    }  # the anchor is written last
    files = {name: opened.get(path) or storage.open_file(path) for name, path in paths.items()}
    owns = partial(location.format.owns, location)
    progress.start("Comparing", sum(file.size for file in files.values()))
    differing = [name for name, file in files.items() if not _is_copy(location.path(name), file, owns(name))]
    if foreign := next((name for name in differing if not may_replace(location, name)), None):
        raise Refused(
            location.path(foreign),
            "differs from the backup's, and cannot be replaced at one stroke with the tensors",
            f"Move {location.name} away, and copy the files of {saved.location.directory} to its place",
        )
    added = [name for name in absent if name in present]
    if not (differing or added):
        return None
    if isinstance(location.format, DiscoverableFormat) and (
        own := location.format.restoring(saved, location, differing)
    ):
        return own
    names = [*(name for name in differing if name != location.anchor), location.anchor]
    # No detour switches a pipeline's components, so they are replaced as side files are.
    shards = [name for name in names[:-1] if files[name].path in opened and location.anchor != PIPELINE_INDEX]
    detour = location.format.detour(saved.files[0], location, shards) if shards else None
    outputs = [Output.of(name, files[name]) for name in (*shards, location.anchor)]
    others = [Output.of(name, files[name]) for name in names[:-1] if name not in shards]
    obsolete = [name for name in present if name not in files and owns(name)]
    return Publication(
        "rewritten", outputs, detour=detour, obsolete=obsolete, side_files=others, obsolete_side_files=added
    )


def _is_copy(path: str, file: File, must_be_apart: bool) -> bool:
    """With `must_be_apart`, a hard link to `file` is no copy: the next save would write through it."""
    if not os.path.isfile(path) or (must_be_apart and os.path.samefile(path, file.path)):
        return False
    other = storage.open_file(path)
    if other.size != file.size:
        return False
    for ours, theirs in zip(file.chunks(), other.chunks(), strict=True):
        if bytes(ours) != bytes(theirs):
            return False
        progress.advance(len(ours))
    return True


def _carry_out(location: Location, publication: Publication, present: dict[str, str], keep: bool) -> str | None:
    """`present` has the mark of each file that is there. Returns their backup."""
    new_anchors: list[str] = []

    def before_switch(marks: list[str]) -> None:
        if any(file_mark(location.path(name)) != mark for name, mark in present.items()):
            raise Stale(location.name, "another program wrote it meanwhile, so it was left alone")
        new_anchors.extend(marks)

    kept = None
    try:
        if keep and present:
            kept = back_up_files(location, list(present), publication, "rollback")
        publish(location, publication, before_switch)
    except BaseException:
        if file_mark(location.path(location.anchor)) not in new_anchors:
            take_back(location, kept)
        raise
    return kept
