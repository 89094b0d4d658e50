"""A command's second checkpoint.

It is read as it is stored. Its stage is never opened, because whoever holds that may be this very process, or a
mount that is waiting for this one.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from ckptfs import formats, storage
from ckptfs.commit import wholeness
from ckptfs.errors import NotFound
from ckptfs.messages import phrase
from ckptfs.stage import home, inventory
from ckptfs.workspace import Workspace
from ckptfs.workspace.selection import all_but, exclusions, only_roles, select


@contextmanager
def open_second(path: str, raw: bool = False) -> Iterator[tuple[Workspace, list[str]]]:
    """The checkpoint or mount at an absolute path or URL, and notes on which values these are."""
    location = formats.locate(mounted_checkpoint(path) or path)
    notes = [] if location.picked_from is None else [f"{path}: took its latest step, {location.name_in_run}"]
    if location.remark:
        notes.append(location.remark)
    if inventory.summarise(home.stage_directory(location.name)).entries:
        notes.append(f"{location.name}: was read as it is stored, without the edits that are staged on it")
    with Workspace(location, "private", raw=raw) as workspace:
        yield workspace, [*notes, *wholeness.notices(workspace.checkpoint)]


@contextmanager
def open_reference(path: str, raw: bool = False) -> Iterator[tuple[Workspace, list[str]]]:
    """As `open_second`, but a `.meta` stands for the variables that its graph restores."""
    from ckptfs.formats.tensorflow.meta_variables import GraphFormat

    if location := GraphFormat().locate(path):
        with Workspace(location, "private") as workspace:
            yield workspace, []
    else:
        with open_second(path, raw) as opened:
            yield opened


def select_in(other: Workspace, pattern: str | None, roles: Collection[str]) -> list[str]:
    """As `select`, with an error that says which checkpoint it is about."""
    try:
        return select(other, pattern, roles)
    except NotFound as error:
        raise NotFound(phrase("in {}, {}", other.location.name, error) if pattern else error) from None


def select_in_either(first: Workspace, second: Workspace, pattern: str | None, roles: Collection[str]) -> set[str]:
    if unwanted := exclusions(roles):
        excluded = {path for each in unwanted for path in select_in_either(first, second, each, ())}
        return set(all_but(select_in_either(first, second, pattern, only_roles(roles)), excluded, unwanted))
    wanted: set[str] = set()
    for workspace in (first, second):
        with suppress(NotFound):
            wanted.update(select(workspace, pattern, roles))
    return wanted or set(select(first, pattern, roles))


def mounted_checkpoint(path: str) -> str | None:
    if storage.is_remote(path):
        return None
    stages = {point: directory for directory in home.stage_directories() if (point := home.mounted_at(directory))}
    directory = stages.get(os.path.normpath(path)) or stages.get(os.path.realpath(path))
    return directory and inventory.summarise(directory).checkpoint
