"""Marking tensors as frozen, so that the stage refuses every edit of them. Each function returns their paths."""

from collections.abc import Sequence

from ckptfs.errors import NotFound
from ckptfs.messages import phrase
from ckptfs.tensors import patterns
from ckptfs.text import natural_order
from ckptfs.workspace import Workspace
from ckptfs.workspace.selection import select


def freeze(workspace: Workspace, pattern: str, roles: Sequence[str]) -> list[str]:
    paths = sorted(select(workspace, pattern, roles), key=natural_order)
    workspace.stage.set_frozen(paths, True)
    return paths


def thaw(workspace: Workspace, pattern: str, roles: Sequence[str]) -> list[str]:
    frozen = workspace.stage.frozen
    # A freeze outlasts its tensor if another program replaces the checkpoint.
    named = [] if roles else patterns.matching(frozen, pattern)
    paths = sorted(named or frozen.intersection(select(workspace, pattern, roles)), key=natural_order)
    if not paths:
        raise NotFound(pattern, "matches nothing that is frozen", phrase("See: `ls -l -R`", python=""))
    workspace.stage.set_frozen(paths, False)
    return paths
