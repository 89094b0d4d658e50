"""`savepoint`, `release` and `rewind`: how a script takes back what it staged.

Nobody types these. The shell sends them to wherever the stage is held.
"""

from ckptfs.commands.verb import Data, unless_dry_run, verb
from ckptfs.operations import snapshot as operation
from ckptfs.workspace import Workspace


@verb("savepoint", render=lambda _: [], example="", edits=unless_dry_run)
def savepoint(workspace: Workspace, name: str) -> Data:
    return operation.savepoint(workspace.stage, name)


@verb("release", render=lambda _: [], example="", edits=unless_dry_run)
def release(workspace: Workspace, name: str) -> Data:
    operation.release(workspace.stage, name)


@verb("rewind", render=lambda _: [], example="", edits=unless_dry_run, takes_back=True)
def rewind(workspace: Workspace, **savepoint: Data) -> Data:
    return operation.rewind(workspace.stage, **savepoint)
