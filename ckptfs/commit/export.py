"""Writing a new checkpoint."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from ckptfs import storage
from ckptfs.commit.publish import check_names, check_space_for, publish
from ckptfs.commit.record import temporary_prefix
from ckptfs.commit.recover import clear, recover, recover_locked
from ckptfs.errors import AlreadyExists, StorageError
from ckptfs.formats.interface import Location
from ckptfs.formats.publication import Publication
from ckptfs.messages import phrase
from ckptfs.storage import disk, progress
from ckptfs.tensors.paths import ancestors


def check_target(target: Location, overwrite: bool) -> None:
    anchor = storage.stat(target.path(target.anchor))
    if anchor and anchor.is_directory:
        raise AlreadyExists(target.name, "is a directory", "Name a file in it")
    if not overwrite and (occupants := target.format.occupants(target)):
        raise _already_exists(target.name if anchor else target.path(occupants[0]))


def _already_exists(path: str) -> AlreadyExists:
    return AlreadyExists(path, "already exists", phrase("Choose another name, or add `--overwrite`"))


def _check_outputs(target: Location, publication: Publication, overwrite: bool) -> None:
    """Data with no index may be a save that is under way, or all that is left of one."""
    for output in () if overwrite else publication.outputs:
        if os.path.lexists(path := target.path(output.name)):
            raise _already_exists(path)


def preview(target: Location, describe: Callable[[], Publication], overwrite: bool = False) -> Publication:
    """What `export` would publish, or its refusal."""
    check_target(target, overwrite)
    publication = describe()
    if storage.is_remote(target.name):
        from ckptfs.commit.upload import check_upload

        check_upload(target, publication, overwrite)
    else:
        _check_outputs(target, publication, overwrite)
    return publication


def export(
    target: Location, describe: Callable[[], Publication], overwrite: bool = False, whole_directory: bool = False
) -> Publication:
    """Publish what `describe` returns at `target`. It is called with the directory locked.

    With `whole_directory`, a `target.directory` that does not exist yet appears with all its files, or not at all.
    """
    if storage.is_remote(target.name):
        from ckptfs.commit.upload import upload
        from ckptfs.storage.remote.overwrite import settle

        storage.look_afresh(target.name)
        settle(target.directory, target.anchor)
        check_target(target, overwrite)
        upload(target, publication := describe(), overwrite)
        return publication
    recover(target)  # an earlier attempt may have left files that look like a checkpoint
    check_target(target, overwrite)
    is_new = (
        whole_directory or (target.format.is_directory and target.name == target.directory)
    ) and not os.path.lexists(target.directory)
    directory = os.path.dirname(target.directory if is_new else target.path(target.anchor))
    missing = list(takewhile(lambda path: not os.path.lexists(path), [directory, *ancestors(directory)]))
    try:
        disk.make_directories(directory)
        if is_new:
            return _export_directory(target, describe)
        with disk.locked(target.directory):
            recover_locked(target)
            check_target(target, overwrite)
            publication = describe()
            _check_outputs(target, publication, overwrite)
            publish(target, publication)
    except OSError as error:
        raise StorageError.of(error, target.name, "Writing the new checkpoint failed") from None
    finally:
        for path in missing:
            with suppress(OSError):  # only a failure leaves them empty
                os.rmdir(path)
    return publication


def _export_directory(target: Location, describe: Callable[[], Publication]) -> Publication:
    """Build the directory under a hidden name beside its place, and commit by renaming it."""
    parent, name = os.path.split(target.directory)
    beside = replace(target, directory=parent, anchor=name)
    temporary = beside.path(temporary_prefix(beside) + "new")
    taken = AlreadyExists(target.directory, "another program made it meanwhile", "Choose another name")
    with disk.locked(parent):
        clear(beside)  # what an interrupted attempt left
        publication = describe()
        check_names(target, publication)
        check_space_for(parent, publication)
        progress.start("Writing", publication.size)
        try:
            for output in publication.final_outputs():
                disk.make_directories(os.path.dirname(path := os.path.join(temporary, output.name)))
                with disk.create(path) as sink:
                    output.write(sink)
            for directory, _, _ in os.walk(temporary):
                disk.sync_path(directory)
            progress.advance(0)
            disk.rename(temporary, target.directory)
        except BaseException as error:
            with suppress(OSError):
                clear(beside)
            if isinstance(error, OSError) and error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                raise taken from None
            raise
        progress.note_written(target.directory)
        try:
            disk.sync_path(parent)
        except OSError as error:
            raise StorageError.of(error, target.directory, "It is written, but may not survive a power loss") from None
    return publication
