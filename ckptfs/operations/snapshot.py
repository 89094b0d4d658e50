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
        if name in stage.snapshot_times() and not overwrite:
            raise AlreadyExists(
                name, "there is a snapshot of that name", phrase("Choose another, or add `--overwrite`")
            )
        stage.save_snapshot(name)


def restore(stage: Stage, name: str) -> list[str]:
    """Bring back a snapshot's state, and return the paths that changed. The snapshot stays."""
    return revert.restore(stage, stage.load_snapshot(name))


def drop(stage: Stage, name: str) -> None:
    stage.drop_snapshot(name)


def savepoint(stage: Stage, name: str) -> dict[str, Any]:
    """Take a snapshot, which keeps the staged bytes alive. Returns the arguments for `rewind`."""
    facts = {"name": name, "step": stage.newest_step, "frozen": [*stage.frozen], "kept": [*stage.snapshot_times()]}
    take(stage, name)
    return facts


def release(stage: Stage, name: str) -> None:
    """Drop a savepoint, unless a commit already has."""
    if name in stage.snapshot_times():
        drop(stage, name)


def rewind(stage: Stage, name: str, step: int, frozen: list[str], kept: list[str], own_steps: int) -> bool:
    """Go back to a savepoint, since which the script made at most `own_steps` undo steps. Says if anything changed."""
    if name not in stage.snapshot_times():
        return False
    tensors = revert.way_back(stage, stage.load_snapshot(name))
    taken = [snapshot for snapshot in stage.snapshot_times() if snapshot not in kept]
    differs = any(stage.node(file) != node for file, node in tensors.items())
    was_changed = differs or len(taken) > 1 or stage.frozen != set(frozen)
    stage.set_frozen(stage.frozen, False)
    try:
        # Steps that may be someone else's are not erased: then this is one more, which `undo` takes back.
        stage.apply(tensors, {}, rewind_to=step if 0 <= stage.newest_step - step <= own_steps else None)
    finally:
        stage.set_frozen(frozen, True)
    for snapshot in taken:
        drop(stage, snapshot)
    return was_changed
