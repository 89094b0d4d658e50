"""Keeping the old checkpoint beside the new one."""

import os
from itertools import count

from ckptfs.commit.record import temporary_prefix
from ckptfs.formats.interface import Checkpoint, Location
from ckptfs.storage import disk


def back_up(checkpoint: Checkpoint) -> str:
    """Link the checkpoint's files, under their own names, into a new directory, and return that.

    Links cost no space, and a commit never writes through one.
    """
    location = checkpoint.location
    temporary = _temporary(location)
    names = [os.path.relpath(file.path, location.directory) for file in checkpoint.files]
    copies = {name: os.path.join(temporary, name) for name in (*names, *checkpoint.companions())}
    for name, copy in copies.items():
        disk.make_directories(os.path.dirname(copy))
        disk.link_or_copy(location.path(name), copy)
    for directory in {os.path.dirname(copy) for copy in copies.values()}:
        disk.sync_path(directory)
    candidates = (f"{location.name}.bak{number if number > 1 else ''}" for number in count(1))
    backup = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    disk.rename(temporary, backup)
    try:
        disk.sync_path(os.path.dirname(backup))
    except OSError:
        withdraw(location, backup)
        raise
    return backup


def withdraw(location: Location, backup: str) -> None:
    """Leave it for recovery to remove. Half a backup must never stand under a backup's name."""
    disk.rename(backup, _temporary(location))


def _temporary(location: Location) -> str:
    return location.path(temporary_prefix(location) + "backup")
