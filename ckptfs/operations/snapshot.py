"""Snapshots, which are named states of the stage, and the savepoints of scripts. Neither copies staged bytes."""

from typing import Any

from ckptfs.errors import AlreadyExists, UsageError
from ckptfs.messages import phrase
from ckptfs.stage import revert
from ckptfs.stage.stage import Stage


def take(stage: Stage, name: str, overwrite: bool = False) -> None:
    if not name:
        raise UsageError("a snapshot needs a name")
    with stage.lock:
        stage.check_writable()
        if name in stage.snapshots.created and not overwrite:
            raise AlreadyExists(
                name, "there is a snapshot of that name", phrase("Choose another, or add `--overwrite`")
            )
        stage.snapshots.save(name, stage.overlay)


def restore(stage: Stage, name: str) -> list[str]:
    """Bring back a snapshot's state, and return the paths that changed. The snapshot stays."""
    return revert.restore(stage, stage.snapshots.load(name))


def drop(stage: Stage, name: str) -> None:
    with stage.lock:
        stage.check_writable()
        stage.snapshots.drop(name)


def savepoint(stage: Stage, name: str) -> dict[str, Any]:
    """Take a snapshot, which keeps the staged bytes alive. Returns the arguments for `rewind`."""
    facts = {"name": name, "step": stage.history.newest, "frozen": [*stage.frozen], "kept": [*stage.snapshots.created]}
    take(stage, name)
    return facts


def release(stage: Stage, name: str) -> None:
    """Drop a savepoint, unless a commit already has."""
    if name in stage.snapshots.created:
        drop(stage, name)


def rewind(stage: Stage, name: str, step: int, frozen: list[str], kept: list[str], own_steps: int) -> bool:
    """Go back to a savepoint, since which the script made at most `own_steps` undo steps. Says if anything changed."""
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
        drop(stage, snapshot)
    return was_changed
