"""Finding the checkpoint that a path itself names, and opening it. Picking a step from a run is in `steps`."""

from contextlib import suppress

from ckptfs import storage
from ckptfs.errors import CkptfsError, Stale, UsageError
from ckptfs.formats.discovery.directory import files_in, only_one
from ckptfs.formats.discovery.foreign import refuse_zero
from ckptfs.formats.discovery.unrecognised import explain, refuse_placeholder
from ckptfs.formats.interface import Checkpoint, Location, Options
from ckptfs.formats.keras.weight_map import INDEX_SUFFIX, is_shard_of
from ckptfs.formats.registry import every_format
from ckptfs.tensors.paths import leaf

_OPEN_ATTEMPTS = 5
# Enough files to show that a directory on a server holds several checkpoints.
_MOST_FETCHED = 8


def locate_directly(path: str) -> Location:
    """A directory stands only for its one checkpoint, or for the one that its format would resume from."""
    absolute = storage.absolute(path)
    if location := _ask_each(absolute) or _only_file_in(absolute):
        return location
    raise storage.why_unseen(absolute) or explain(storage.name_of(path))


def _ask_each(path: str) -> Location | None:
    return next(filter(None, (candidate.locate(path) for candidate in every_format())), None)


def _only_file_in(directory: str) -> Location | None:
    paths = files_in(directory, tuple(extension for found in every_format() for extension in found.extensions))
    indexes = [path for path in paths if path.endswith(INDEX_SUFFIX)]
    paths = [path for path in paths if not any(is_shard_of(leaf(index), leaf(path)) for index in indexes)]
    refuse_zero(directory, paths)
    if storage.is_remote(directory) and len(paths) > _MOST_FETCHED:
        try:
            only_one(directory, map(_ask_each, sorted(paths)[:_MOST_FETCHED]))
        except UsageError as error:
            raise UsageError(directory, f"holds {len(paths):,} files that may be checkpoints", error.hint) from None
    located = list(filter(None, map(_ask_each, paths)))
    lesser = [found for found in every_format() if found.gives_way]
    location = only_one(directory, [found for found in located if found.format not in lesser] or located)
    for path in () if location else sorted(paths):
        refuse_placeholder(storage.open_file(path))
    return location


def open_checkpoint(location: Location, options: Options | None = None) -> Checkpoint:
    """One version of it, even while it is being committed to.

    A commit replaces the anchor before any file that the anchor names. So if one anchor stood from start to end, the
    files that were opened belong together, and damage that was found is real.
    """
    options = options or Options()
    if storage.is_remote(location.directory):
        return _open_remote(location, options)
    for _ in range(_OPEN_ATTEMPTS):
        anchor = storage.open_file(location.path(location.anchor))
        try:
            checkpoint = location.format.open(location, options)
        except Stale:  # a commit is appending to a shard
            continue
        except CkptfsError:
            if anchor.is_current():
                raise
        else:
            if anchor.is_current():
                return checkpoint
    raise _ever_changing(location)


def _open_remote(location: Location, options: Options) -> Checkpoint:
    """Other programs upload files in any order, so behind a URL the anchor does not vouch for the rest."""
    for _ in range(_OPEN_ATTEMPTS):
        with suppress(Stale):
            checkpoint = location.format.open(location, options)
            if len(checkpoint.files) < 2 or storage.stood_together(checkpoint.files):
                return checkpoint
        storage.look_afresh(location.directory)
    raise _ever_changing(location)


def _ever_changing(location: Location) -> Stale:
    return Stale(location.name, "another program changed it each time that it was being opened", "Try again")
