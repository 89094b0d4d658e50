"""Steps that are numbered files or directories (SavedModel versions, checkpoint-500/), and which is the latest."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ckptfs import storage
from ckptfs.errors import Blocked, CkptfsError, Damaged, FormatError, NotFound, UsageError
from ckptfs.formats.discovery.directory import is_directory
from ckptfs.formats.discovery.interface import Save
from ckptfs.formats.discovery.locate import locate_directly, open_checkpoint
from ckptfs.formats.discovery.numbering import Number, Numbering
from ckptfs.formats.discovery.saves import locate_save, saves_in
from ckptfs.formats.discovery.series import PROJECT_MARKS, Dated, count_steps, recorded_latest, shapes_of, timeline
from ckptfs.formats.interface import Checkpoint, Location, Options
from ckptfs.regexes import lazy_regex
from ckptfs.text import natural_order, some

# What `commit --backup` makes.
BACKUP = lazy_regex(r"\.bak[0-9]*\Z")
# Trainers write a step under such a name and then rename it.
_TEMPORARY = lazy_regex(r"\A\.|(?<![a-z])te?mp(?![a-z])", re.IGNORECASE)
_MODEL = lazy_regex(r"model|weights|params", re.IGNORECASE)
_TRAINER_STATE = lazy_regex(r"optim|sched|rng|random|scaler|args", re.IGNORECASE)


def may_be_step(name: str) -> bool:
    return not (BACKUP.search(name) or _TEMPORARY.search(name))


def checkpoint_in(directory: str) -> Location | None:
    """The model in a step's directory. None if the directory is a run of its own."""
    saves = saves_in(directory, storage.list_directory(directory))
    numbers = filter(None, (Numbering().of_file(save.name) for save in saves if save.format))
    if max(Counter(number.series for number in numbers).values(), default=0) > 1:
        return None
    try:
        location = locate_directly(directory)
    except UsageError:  # it holds several, such as model.pt and optimizer.pt
        found = (locate_save(directory, save) for save in sorted(saves, key=_model_first) if save.format)
        return next(filter(None, found), None)
    holds_versions = location.picked_from is not None and location.directory != storage.resolved(directory)
    return None if holds_versions else location


def _model_first(save: Save) -> tuple[bool, bool, int, str]:
    return bool(_TRAINER_STATE.search(save.name)), not _MODEL.search(save.name), len(save.name), save.name


# It repeats one of the steps. Any other name with no number, such as `last` or `final`, may be later than them all.
_BEST = lazy_regex(r"(?<![a-z])best(?![a-z])", re.IGNORECASE)

_Locate = Callable[[], Location | None]


class _Entry(NamedTuple):
    name: str
    number: Number | None
    locate: _Locate


def highest_step_in(directory: str) -> Location | None:
    """The latest that is whole. None unless the checkpoints there are one series: anything else would be a guess."""
    names = storage.list_directory(directory) if is_directory(directory) else []
    entries = _files(directory, names) or _subdirectories(directory, names)
    steps = {entry.name: entry for entry in entries if entry.number}
    numbers = {name: entry.number for name, entry in steps.items() if entry.number}
    others = (entry.locate for entry in entries if not (entry.number or _BEST.search(entry.name)))
    if len({number.series for number in numbers.values()}) != 1 or any(map(_whole, others)):
        return None
    dated = [Dated(name, number, _written_at(directory, steps[name])) for name, number in numbers.items()]
    recorded = recorded_latest(directory, names, numbers)
    passed: list[str] = []
    while len(passed) < len(dated):
        line = timeline((step for step in dated if step.name not in passed), recorded)
        name = line.current[-1]
        try:
            checkpoint = _whole(steps[name].locate)
        except Blocked:  # it is whole once its patch is settled, which whoever opens it does
            location = steps[name].locate()
            return location and replace(location, picked_from=directory)
        if not checkpoint:
            passed.append(name)
            continue
        rest = [entry for entry in steps.values() if entry.name not in (name, *passed)]
        if not count_steps(numbers.values()) and _are_other_models(directory, rest, checkpoint):
            return None
        skipped = f"passed over what is not a whole checkpoint: {some(passed)}" if passed else None
        remark = "; ".join(filter(None, [line.remark, skipped]))
        return replace(checkpoint.location, picked_from=directory, remark=f"{directory}: {remark}" if remark else None)
    return None


def _are_other_models(directory: str, entries: list[_Entry], chosen: Checkpoint) -> bool:
    """The highest of them stands for all, so that a long run is not opened step by step."""
    for entry in sorted(entries, key=lambda entry: natural_order(entry.name))[-1:]:
        path = posixpath.join(directory, entry.name)
        if is_directory(path) and PROJECT_MARKS.intersection(storage.list_directory(path)):
            return True
        if other := _whole(entry.locate):
            return shapes_of(other) != shapes_of(chosen)
    return False


def _written_at(directory: str, entry: _Entry) -> int:
    with suppress(CkptfsError):
        if (status := storage.stat(posixpath.join(directory, entry.name))) and not status.is_directory:
            return status.mtime_ns
        if storage.is_remote(path := posixpath.join(directory, entry.name)):  # locating each would take requests
            members = (storage.stat(f"{path}/{name}") for name in storage.list_directory(path))
            if first := min((found.mtime_ns for found in members if found and not found.is_directory), default=0):
                return first
        if (location := entry.locate()) and (status := storage.stat(location.path(location.anchor))):
            return status.mtime_ns
    return 0


def _files(directory: str, names: list[str]) -> list[_Entry]:
    return [
        _Entry(save.name, Numbering().of_file(save.name), partial(locate_save, directory, save))
        for save in saves_in(directory, names)
        if not is_directory(posixpath.join(directory, save.name))
        and (save.format or _whole(partial(locate_save, directory, save)))
    ]


def _subdirectories(directory: str, names: list[str]) -> list[_Entry]:
    paths = {name: posixpath.join(directory, name) for name in filter(may_be_step, names)}
    return [
        _Entry(name, Numbering().of_directory(name), partial(checkpoint_in, path))
        for name, path in paths.items()
        if is_directory(path)
    ]


def _whole(locate: _Locate) -> Checkpoint | None:
    with suppress(Damaged, FormatError, NotFound):
        if (location := locate()) and not (found := open_checkpoint(location, Options(raw=True))).damage:
            return found
    return None
