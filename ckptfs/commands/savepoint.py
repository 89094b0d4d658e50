"""How a script takes back what it staged. Only the shell sends these, to wherever the stage is held.

A savepoint is a snapshot, which keeps the staged bytes alive, and a few facts that the shell holds on to.
"""

from ckptfs.commands.verb import Data, unless_dry_run, verb
from ckptfs.operations import snapshot as operation
from ckptfs.workspace import Workspace


@verb("savepoint", render=lambda _: [], example="", edits=unless_dry_run)
def savepoint(workspace: Workspace, name: str) -> Data:
    stage = workspace.stage
    facts = {"name": name, "step": stage.history.newest, "frozen": [*stage.frozen], "kept": [*stage.snapshots.created]}
    operation.take(stage, name)
    return facts


@verb("release", render=lambda _: [], example="", edits=unless_dry_run)
def release(workspace: Workspace, name: str) -> Data:
    if name in workspace.stage.snapshots.created:
        operation.drop(workspace.stage, name)


@verb("rewind", render=lambda _: [], example="", edits=unless_dry_run)
def rewind(workspace: Workspace, name: str, step: int, frozen: list[str], kept: list[str], own_steps: int) -> Data:
    """Returns whether there was anything to take back. The script made at most `own_steps` undo steps."""
    stage = workspace.stage
    if name not in stage.snapshots.created:
        return False
    tensors = {file: stage.in_base(file) for file in stage.overlay} | dict(stage.snapshots.load(name))
    taken = [snapshot for snapshot in stage.snapshots.created if snapshot not in kept]
    differs = any(stage.node(file) != node for file, node in tensors.items())
    was_changed = differs or len(taken) > 1 or stage.frozen != set(frozen)
    stage.set_frozen(stage.frozen, False)
    try:
        # Steps that may be someone else's are not erased: then this is one more, which `undo` takes back.
        stage.apply(tensors, {}, rewind_to=step if 0 <= stage.history.newest - step <= own_steps else None)
    finally:
        stage.set_frozen(frozen, True)
    for snapshot in taken:
        operation.drop(stage, snapshot)
    return was_changed
