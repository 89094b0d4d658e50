"""Looking at a directory's entries, and picking the one checkpoint among them."""

import posixpath
from collections.abc import Iterable

from ckptfs import storage
from ckptfs.errors import UsageError
from ckptfs.formats.interface import Location
from ckptfs.messages import phrase
from ckptfs.regexes import lazy_regex
from ckptfs.text import natural_order, some

# So that explaining a mistyped path stays quick in a huge directory.
_MOST_LOOKED_AT = 50
_SHARD = lazy_regex(r"-\d{5,}-of-\d{5,}\.(safetensors|bin)\Z")


def is_file(path: str) -> bool:
    status = storage.stat(path)
    return status is not None and not status.is_directory


def is_directory(path: str) -> bool:
    status = storage.stat(path)
    return status is not None and status.is_directory


def file_at(path: str) -> storage.File | None:
    return storage.open_file(path) if is_file(path) else None


def first_members(directory: str) -> list[str]:
    """The paths of its first entries by name, hidden ones left out."""
    names = sorted(name for name in storage.list_directory(directory) if not name.startswith("."))
    return [posixpath.join(directory, name) for name in names[:_MOST_LOOKED_AT]]


def files_in(directory: str, extensions: tuple[str, ...]) -> list[str]:
    """The paths of its files that have one of `extensions` and are not hidden."""
    names = (name for name in storage.list_directory(directory) if name.lower().endswith(extensions))
    paths = (posixpath.join(directory, name) for name in names if not name.startswith("."))
    return list(filter(is_file, paths))


def only_one(directory: str, found: Iterable[Location | None]) -> Location | None:
    choices = {posixpath.relpath(location.name, directory): location for location in found if location}
    if len(choices) > 1:
        names = some(sorted(choices, key=natural_order), most=8)
        hint = f"Name one of: {names}"
        if all(map(_SHARD.search, choices)):
            hint = phrase("{}. If they are shards that lack an index, make one with: `ckptfs repair DIR`", hint)
        raise UsageError(directory, f"holds {len(choices):,} checkpoints", hint)
    return next(iter(choices.values()), None)
