"""The two sets of tensors that `diff` compares."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ckptfs.analysis.other import open_other, select_in_either
from ckptfs.analysis.outcome import outcome
from ckptfs.tensors.tensor import Tensor
from ckptfs.workspace import Workspace


class Side(NamedTuple):
    name: str
    tensors: Mapping[str, Tensor]

    def only(self, paths: Collection[str]) -> "Side":
        return Side(self.name, {path: tensor for path, tensor in self.tensors.items() if path in paths})


class Sides(NamedTuple):
    old: Side
    new: Side
    # The old path of each new one that is known to have moved.
    moves: Mapping[str, str]
    notes: list[str]


def sides(workspace: Workspace, other: str | None, pattern: str | None, roles: Collection[str]) -> Sides:
    """The checkpoint and its staged state, or else its staged state and the checkpoint `other`."""
    after, name = outcome(workspace), workspace.location.name
    staged = Side(f"{name} (staged)" if other is None or workspace.has_edits() else name, after.tensors)
    found = Sides(Side(name, workspace.checkpoint.tensors), staged, after.origins, [])
    is_narrowed = pattern is not None or bool(roles)
    if other is None and not is_narrowed:
        return found
    with open_other(other or name, workspace.options.raw) as (stored, notes):
        if other is not None:
            found = Sides(staged, Side(stored.location.name, stored.checkpoint.tensors), {}, notes)
        if not is_narrowed:
            return found
        wanted = select_in_either(workspace, stored, pattern, roles)
    wanted |= {path for move in after.origins.items() if not wanted.isdisjoint(move) for path in move}
    return found._replace(old=found.old.only(wanted), new=found.new.only(wanted))
