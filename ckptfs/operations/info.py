"""Sizes and counts of the staged state. Only the step is read from a tensor."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ckptfs.errors import CkptfsError
from ckptfs.regexes import lazy_regex
from ckptfs.stage.values import UNKNOWN
from ckptfs.tensors.paths import leaf, parent
from ckptfs.workspace import Workspace
from ckptfs.workspace.roles import Roles

_STEP_NAMES = ("global_step", "step", "train_step")
_STEP_IN_NAME = lazy_regex(r"-(\d{1,18})(?:\.[a-z]+)?$")


def step_of(workspace: Workspace) -> int | None:
    """The value of its step counter, or failing that the number that ends its name."""
    role_of = Roles(workspace).of
    counters = [path for path in workspace.tensors if leaf(path) in _STEP_NAMES and role_of(path) == "counter"]
    for path in sorted(counters, key=lambda path: (_STEP_NAMES.index(leaf(path)), len(path))):
        tensor = workspace.tensors[path]
        if tensor.dtype.kind == "int":
            with suppress(CkptfsError):
                return int.from_bytes(tensor.data.read(), "little", signed=tensor.dtype.name.startswith("int"))
    match = _STEP_IN_NAME.search(workspace.location.name)
    return int(match[1]) if match else None


def without_repeats(workspace: Workspace, paths: Iterable[str]) -> list[str]:
    """`paths`, with only the first name of each tied weight, and the first copy of one that is stored twice.

    A tensor of unknown shape is left out too.
    """
    checkpoint = workspace.checkpoint
    paths = (path for path in paths if workspace.tensors[path].dtype is not UNKNOWN)
    ties = {checkpoint.tensors[path]: tie[0] for tie in checkpoint.structure.ties() for path in tie}
    copies = {path: group[0] for group, is_certain in checkpoint.copies() if is_certain for path in group}
    firsts: dict[tuple[bool, str], str] = {}
    for path in sorted(paths, key=lambda path: copies.get(path, path) != path):
        origin = workspace.origin_of(path) or ""
        # A new value unties a name, but goes to every copy.
        tie = ties.get(stored) if (stored := checkpoint.tensors.get(origin)) is workspace.tensors[path] else None
        weight = copies.get(origin, tie)
        firsts.setdefault((True, weight) if weight else (False, path), path)
    return list(firsts.values())


def counts_by_scope(workspace: Workspace, paths: Sequence[str]) -> dict[str, int]:
    """The numbers of values in `paths`, at the first level where they part. A scope's name ends in a slash."""
    shared = posixpath.commonpath(list(map(parent, paths))) if paths else ""
    start = len(shared) + 1 if shared else 0
    counts: Counter[str] = Counter()
    for path in paths:
        counts[path[: path.find("/", start) + 1] or path] += workspace.tensors[path].count
    return counts
