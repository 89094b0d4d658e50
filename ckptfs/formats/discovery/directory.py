"""Looking for checkpoints that are files, and for the one that a directory holds."""

import posixpath
from collections.abc import Iterable

from ckptfs import storage
from ckptfs.errors import UsageError
from ckptfs.formats.interface import Location
from ckptfs.text import natural_order, some


def file_at(path: str) -> storage.File | None:
    status = storage.stat(path)
    return storage.open_file(path) if status and not status.is_directory else None


def files_in(directory: str, extensions: tuple[str, ...]) -> list[str]:
    """The paths of its files that have one of `extensions` and are not hidden."""
    names = (name for name in storage.list_directory(directory) if name.lower().endswith(extensions))
    paths = (posixpath.join(directory, name) for name in names if not name.startswith("."))
    return [path for path in paths if (status := storage.stat(path)) and not status.is_directory]


def only_one(directory: str, found: Iterable[Location | None]) -> Location | None:
    choices = {posixpath.relpath(location.name, directory): location for location in found if location}
    if len(choices) > 1:
        names = some(sorted(choices, key=natural_order), most=8)
        raise UsageError(f"{directory}: holds {len(choices):,} checkpoints. Name one of: {names}")
    return next(iter(choices.values()), None)
