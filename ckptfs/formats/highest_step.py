"""The step that a directory of numbered files or subdirectories stands for."""

import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ckptfs import formats, storage
from ckptfs.errors import Damaged, FormatError, NotFound
from ckptfs.formats.folders import checkpoint_in, may_be_step
from ckptfs.formats.interface import Location, Options
from ckptfs.formats.numbering import Number, Numbering
from ckptfs.formats.saves import locate_save, saves_in
from ckptfs.formats.tensorflow.filenames import is_directory
from ckptfs.text import some

# It repeats one of the steps. Any other name with no number, such as `last` or `final`, may be later than them all.
_BEST = re.compile(r"(?<![a-z])best(?![a-z])", re.IGNORECASE)

_Locate = Callable[[], Location | None]


class _Entry(NamedTuple):
    name: str
    number: Number | None
    locate: _Locate


def highest_step_in(directory: str) -> Location | None:
    """The highest that is whole. None unless the checkpoints there are one series: anything else would be a guess."""
    names = storage.list_directory(directory) if is_directory(directory) else []
    entries = _files(directory, names) or _subdirectories(directory, names)
    steps = [(entry.number, entry) for entry in entries if entry.number]
    others = (entry.locate for entry in entries if not (entry.number or _BEST.search(entry.name)))
    if len({number.series for number, _ in steps}) != 1 or any(map(_whole, others)):
        return None
    passed: list[str] = []
    for _, entry in sorted(steps, key=lambda step: (step[0], step[1].name), reverse=True):
        if location := _whole(entry.locate):
            remark = f"{directory}: passed over what is not a whole checkpoint: {some(passed)}" if passed else None
            return replace(location, picked_from=directory, remark=remark)
        passed.append(entry.name)
    return None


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


def _whole(locate: _Locate) -> Location | None:
    with suppress(Damaged, FormatError, NotFound):
        if (location := locate()) and not formats.open_checkpoint(location, Options(raw=True)).damage:
            return location
    return None
