"""The checkpoints that are files in one directory, of whatever format."""

import posixpath
import re
from collections.abc import Collection

from ckptfs import storage
from ckptfs.errors import FormatError
from ckptfs.formats.discovery.interface import RunState, Save
from ckptfs.formats.discovery.unrecognised import refuse_placeholder
from ckptfs.formats.interface import Location
from ckptfs.formats.registry import every_format
from ckptfs.regexes import lazy_regex

# Checkpoints also go by names that say nothing of their format: snapshot_100, model.pt-100, checkpoint_3.tar.
_UNTELLING = lazy_regex(r"(\A[^.]*|[-_.][0-9]+|\.(ckpt|model|pkl|tar))\Z")
_NEVER_A_SAVE = lazy_regex(r"tfevents|\.(bak|log|tmp|temp|part)(?![a-z])|tempstate", re.IGNORECASE)
# A shard that no format claims is not a checkpoint by itself.
_SHARD = lazy_regex(r"-[0-9]+-of-[0-9]+")
# A writer's first bytes, which do not yet tell a format.
_TOO_SHORT_TO_TELL = 16


def saves_in(directory: str, names: Collection[str]) -> list[Save]:
    """Those among `names`. Any of them may be half-written, or turn out to be no checkpoint at all."""
    left = {name for name in names if not name.startswith(".")}
    saves: list[Save] = []
    for candidate in every_format():
        found = candidate.saves_in(directory, left)
        left -= {name for save in found for name in (save.name, *save.files, *save.unfinished)}
        saves += found
    saves += (Save(None, name, (name,)) for name in left if _UNTELLING.search(name) and not _NEVER_A_SAVE.search(name))
    return [save for save in saves if not _SHARD.search(save.name)]


def locate_save(directory: str, save: Save) -> Location | None:
    """None if it is some other kind of file. Raises FormatError if too little of it is there to open."""
    if save.location:
        return save.location
    path = posixpath.join(directory, save.name)
    if save.lacks:
        raise FormatError(posixpath.join(directory, save.lacks), "missing")
    likeliest_first = sorted(every_format(), key=lambda candidate: candidate is not save.format)
    for candidate in likeliest_first:
        if location := candidate.locate(path):
            # A file that only leads to a checkpoint is not that checkpoint.
            return location if location.path(location.anchor) == path else None
    if save.format:
        refuse_placeholder(file := storage.open_file(path))
        if file.size < _TOO_SHORT_TO_TELL:
            raise FormatError(path, "only its first bytes are there")
    return None


def state_in(directory: str, names: Collection[str], saves: Collection[Save]) -> RunState | None:
    return next(filter(None, (candidate.state_in(directory, names, saves) for candidate in every_format())), None)
