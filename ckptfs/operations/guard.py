"""Watching a stretch of edits, to put some back and to tell of the rest."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from ckptfs.stage import revert
from ckptfs.stage.net import same_tensor
from ckptfs.stage.nodes import is_side
from ckptfs.tensors.paths import SUFFIX
from ckptfs.text import natural_order
from ckptfs.workspace import Workspace
from ckptfs.workspace.selection import names_of


@dataclass
class Report:
    """Paths, filled in when the guard is left. A move is a removal and an addition."""

    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    # Frozen ones that were edited, and have been put back.
    restored: list[str] = field(default_factory=list)


class Guard:
    def __init__(self, workspace: Workspace, freeze: Iterable[str], ignore: Iterable[str]) -> None:
        self._workspace, self._freeze, self._ignore = workspace, list(freeze), list(ignore)
        self._frozen = {path for pattern in self._freeze for path in workspace.select(pattern)}
        self._before = workspace.stage.copy_edits()

    def roll_back(self) -> None:
        revert.restore(self._workspace.stage, self._before)

    def settle(self, report: Report) -> None:
        stage = self._workspace.stage
        before = revert.way_back(stage, self._before)
        edited = {
            name[: -len(SUFFIX)]: node
            for name, node in before.items()
            if not is_side(name) and not same_tensor(stage, name, stage.node(name), node)
        }
        frozen, ignored = self._frozen | self._matching(edited, self._freeze), self._matching(edited, self._ignore)
        for path in sorted(edited, key=natural_order):
            if path in frozen:
                report.restored.append(path)
            elif path not in ignored:
                is_there = path in self._workspace.tensors
                (report.added if edited[path] is None else report.changed if is_there else report.removed).append(path)
        stage.apply({path + SUFFIX: edited[path] for path in report.restored}, {})

    def _matching(self, paths: Collection[str], names: list[str]) -> set[str]:
        known = names_of(self._workspace, with_deleted=True)
        return {path for name in names for path in known.among(paths, self._workspace.as_path(name))}
