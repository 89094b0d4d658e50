"""Writing a new checkpoint."""

import os
from collections.abc import Callable

from ckptfs import storage
from ckptfs.commit.publish import publish
from ckptfs.commit.recover import recover_locked
from ckptfs.errors import AlreadyExists, StorageError
from ckptfs.formats.interface import Location, Publication
from ckptfs.storage import disk


def check_target(target: Location, overwrite: bool) -> None:
    anchor = storage.stat(target.path(target.anchor))
    if anchor and anchor.is_directory:
        raise AlreadyExists(f"{target.name}: is a directory. Name a file in it")
    if not overwrite and (occupants := target.format.occupants(target)):
        name = target.name if anchor else target.path(occupants[0])
        raise AlreadyExists(f"{name}: already exists. Choose another name, or add --overwrite")


def export(target: Location, describe: Callable[[], Publication], overwrite: bool = False) -> Publication:
    """Publish what `describe` returns at `target`. It may be called twice: what is there can change it."""
    check_target(target, overwrite)
    try:
        if not os.path.isdir(target.directory):
            describe()  # a refusal must not leave a directory behind
        disk.make_directories(os.path.dirname(target.path(target.anchor)))
        with disk.locked(target.directory):
            recover_locked(target)
            check_target(target, overwrite)
            publication = describe()
            publish(target, publication)
    except OSError as error:
        raise StorageError.of(error, target.name, "Writing the new checkpoint failed") from None
    return publication
