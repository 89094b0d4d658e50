"""The tensors that a commit would leave. The format may add to the staged edits, as when slots follow a variable."""

from typing import NamedTuple

from ckptfs.errors import Stale
from ckptfs.tensors.changes import apply
from ckptfs.tensors.tensor import Tensor
from ckptfs.workspace import Workspace


class Outcome(NamedTuple):
    tensors: dict[str, Tensor]
    # The path in the checkpoint of each tensor that moves.
    origins: dict[str, str]
    # Where the stage has each tensor that only the format moves.
    followers: dict[str, str]


def outcome(workspace: Workspace) -> Outcome:
    if workspace.stage.stale:
        raise Stale(workspace.stage.stale)
    plan = workspace.plan()
    origins = {change.path: change.origin or "" for change in plan.changes if change.op == "renamed"}
    staged = {change.origin: change.path for change in plan.net.changes}
    followers = {path: staged.get(old, old) for path, old in origins.items() if path not in workspace.tensors}
    return Outcome(apply(workspace.checkpoint.tensors, plan.changes), origins, followers)
