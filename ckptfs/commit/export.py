"""Writing a new checkpoint."""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile

from ckptfs import storage
from ckptfs.commit.publish import publish
from ckptfs.commit.recover import recover, recover_locked
from ckptfs.errors import AlreadyExists, StorageError
from ckptfs.formats.interface import Location
from ckptfs.formats.publication import Publication
from ckptfs.messages import phrase
from ckptfs.storage import disk
from ckptfs.tensors.paths import ancestors


def check_target(target: Location, overwrite: bool) -> None:
    anchor = storage.stat(target.path(target.anchor))
    if anchor and anchor.is_directory:
        raise AlreadyExists(target.name, "is a directory", "Name a file in it")
    if not overwrite and (occupants := target.format.occupants(target)):
        name = target.name if anchor else target.path(occupants[0])
        raise AlreadyExists(name, "already exists", phrase("Choose another name, or add `--overwrite`"))


def preview(target: Location, describe: Callable[[], Publication], overwrite: bool = False) -> Publication:
    """What `export` would publish, or its refusal."""
    check_target(target, overwrite)
    publication = describe()
    if storage.is_remote(target.name):
        from ckptfs.commit.upload import check_upload

        check_upload(target, publication, overwrite)
    return publication


def export(target: Location, describe: Callable[[], Publication], overwrite: bool = False) -> Publication:
    """Publish what `describe` returns at `target`. It is called with the directory locked."""
    if storage.is_remote(target.name):
        from ckptfs.commit.upload import upload

        storage.look_afresh(target.name)
        check_target(target, overwrite)
        upload(target, publication := describe(), overwrite)
        return publication
    recover(target)  # an earlier attempt may have left files that look like a checkpoint
    check_target(target, overwrite)
    directory = os.path.dirname(target.path(target.anchor))
    missing = list(takewhile(lambda path: not os.path.lexists(path), [directory, *ancestors(directory)]))
    try:
        disk.make_directories(directory)
        with disk.locked(target.directory):
            recover_locked(target)
            check_target(target, overwrite)
            publication = describe()
            publish(target, publication)
    except OSError as error:
        raise StorageError.of(error, target.name, "Writing the new checkpoint failed") from None
    finally:
        for path in missing:
            with suppress(OSError):  # only a failure leaves them empty
                os.rmdir(path)
    return publication
