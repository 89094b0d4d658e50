"""`freeze` and `thaw`: make tensors refuse edits, and accept them again."""

from collections.abc import Sequence

from ckptfs.commands.options import pattern_argument, role_option
from ckptfs.commands.verb import Data, unless_dry_run, verb
from ckptfs.operations import freeze_thaw
from ckptfs.text import counted, some
from ckptfs.workspace import Workspace


@verb(
    "freeze",
    render=lambda data: [f"Froze {counted(len(data['paths']), 'tensor')}: {some(data['paths'])}"],
    example="freeze runs/bert bert/embeddings",
    undo_steps=0,
    edits=unless_dry_run,
)
@pattern_argument("pattern", metavar="PATTERN")
@role_option
def freeze(workspace: Workspace, pattern: str, roles: Sequence[str] = ()) -> Data:
    """Make tensors refuse every edit, also through a mount, until `thaw`.

    `ls -l` shows which are frozen.
    """
    return {"paths": freeze_thaw.freeze(workspace, pattern, roles)}


@verb(
    "thaw",
    render=lambda data: [f"Thawed {counted(len(data['paths']), 'tensor')}: {some(data['paths'])}"],
    example="thaw runs/bert bert/embeddings\nthaw runs/bert /",
    undo_steps=0,
    edits=unless_dry_run,
)
@pattern_argument("pattern", metavar="PATTERN")
@role_option
def thaw(workspace: Workspace, pattern: str, roles: Sequence[str] = ()) -> Data:
    """Let frozen tensors be edited again."""
    return {"paths": freeze_thaw.thaw(workspace, pattern, roles)}
