"""The step that a directory of numbered files or subdirectories stands for."""

import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ckptfs import formats, storage
from ckptfs.errors import CkptfsError, Damaged, FormatError, NotFound
from ckptfs.formats.folders import checkpoint_in, may_be_step
from ckptfs.formats.interface import Checkpoint, Location, Options
from ckptfs.formats.numbering import Number, Numbering
from ckptfs.formats.saves import locate_save, saves_in
from ckptfs.formats.series import PROJECT_MARKS, Dated, count_steps, recorded_latest, shapes_of, timeline
from ckptfs.formats.tensorflow.filenames import is_directory
from ckptfs.text import natural_order, some

# It repeats one of the steps. Any other name with no number, such as `last` or `final`, may be later than them all.
_BEST = re.compile(r"(?<![a-z])best(?![a-z])", re.IGNORECASE)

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
        if not (checkpoint := _whole(steps[name].locate)):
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
        if (location := locate()) and not (found := formats.open_checkpoint(location, Options(raw=True))).damage:
            return found
    return None
