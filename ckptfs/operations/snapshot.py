"""Named states of the stage. They refer to staged bytes and copy none."""

from ckptfs.errors import AlreadyExists, UsageError
from ckptfs.stage import revert
from ckptfs.stage.stage import Stage


def take(stage: Stage, name: str, overwrite: bool = False) -> None:
    if not name:
        raise UsageError("a snapshot needs a name")
    with stage.lock:
        stage.check_writable()
        if name in stage.snapshots.created and not overwrite:
            raise AlreadyExists(f"{name}: there is a snapshot of that name. Choose another, or add --overwrite")
        stage.snapshots.save(name, stage.overlay)


def restore(stage: Stage, name: str) -> list[str]:
    """Returns the paths that changed. The snapshot stays."""
    return revert.restore(stage, stage.snapshots.load(name))


def drop(stage: Stage, name: str) -> None:
    with stage.lock:
        stage.check_writable()
        stage.snapshots.drop(name)
