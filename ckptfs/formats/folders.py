"""Steps that are directories: SavedModel versions, checkpoint-500/."""

import re
from collections import Counter

from ckptfs import formats, storage
from ckptfs.errors import UsageError
from ckptfs.formats.interface import Location, Save
from ckptfs.formats.numbering import Numbering
from ckptfs.formats.saves import locate_save, saves_in

# What `commit --backup` makes.
BACKUP = re.compile(r"\.bak[0-9]*\Z")
# Trainers write a step under such a name and then rename it.
_TEMPORARY = re.compile(r"\A\.|(?<![a-z])te?mp(?![a-z])", re.IGNORECASE)
_MODEL = re.compile(r"model|weights|params", re.IGNORECASE)
_TRAINER_STATE = re.compile(r"optim|sched|rng|random|scaler|args", re.IGNORECASE)


def may_be_step(name: str) -> bool:
    return not (BACKUP.search(name) or _TEMPORARY.search(name))


def checkpoint_in(directory: str) -> Location | None:
    """The model in a step's directory. None if the directory is a run of its own."""
    saves = saves_in(directory, storage.list_directory(directory))
    numbers = filter(None, (Numbering().of_file(save.name) for save in saves if save.format))
    if max(Counter(number.series for number in numbers).values(), default=0) > 1:
        return None
    try:
        location = formats.locate_directly(directory)
    except UsageError:  # it holds several, such as model.pt and optimizer.pt
        found = (locate_save(directory, save) for save in sorted(saves, key=_model_first) if save.format)
        return next(filter(None, found), None)
    holds_versions = location.picked_from is not None and location.directory != storage.resolved(directory)
    return None if holds_versions else location


def _model_first(save: Save) -> tuple[bool, bool, int, str]:
    return bool(_TRAINER_STATE.search(save.name)), not _MODEL.search(save.name), len(save.name), save.name
