"""Verbs that protect work: snapshots, and freezing."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import click

from ckptfs.commands.options import pattern_argument, role_option
from ckptfs.commands.render import columns
from ckptfs.commands.verb import Data, completing, unless_dry_run, verb
from ckptfs.errors import NotFound
from ckptfs.operations import snapshot as operation
from ckptfs.tensors import patterns
from ckptfs.text import counted, natural_order, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.selection import select


def _render_snapshot(data: Data) -> Iterator[str]:
    if data["dropped"]:
        yield f"Dropped the snapshot {data['name']}"
    else:
        yield f"Saved the snapshot {data['name']}. It lasts until the next commit in place."


@verb(
    "snapshot", render=_render_snapshot, example="snapshot runs/bert before-pruning", edits=unless_dry_run, undo_steps=0
)
@click.argument("name")
@click.option("--overwrite", is_flag=True, help="Replace a snapshot of that name.")
@click.option("--drop", is_flag=True, help="Delete the snapshot instead.")
def snapshot(workspace: Workspace, name: str, overwrite: bool = False, drop: bool = False) -> Data:
    """Save the staged state under a name. No data is copied.

    A commit in place drops every snapshot, since each is a difference from the old checkpoint.
    """
    if drop:
        operation.drop(workspace.stage, name)
    else:
        operation.take(workspace.stage, name, overwrite)
    return {"name": name, "dropped": drop}


def _render_restore(data: Data) -> Iterator[str]:
    paths = data["paths"]
    changed = f"{counted(len(paths), 'path')} changed: {some(paths)}" if paths else "Nothing changed."
    yield f"Restored the snapshot {data['name']}. {changed}"


@verb("restore", render=_render_restore, example="restore runs/bert before-pruning", edits=unless_dry_run)
@click.argument("name", shell_complete=completing("snapshot"))
def restore(workspace: Workspace, name: str) -> Data:
    """Bring back the staged state of a snapshot. `undo` takes this back."""
    return {"name": name, "paths": operation.restore(workspace.stage, name)}


def _render_snapshots(rows: Data) -> Iterator[str]:
    yield from columns((row["name"], row["created"][:19].replace("T", " ")) for row in rows)
    if not rows:
        yield "There are no snapshots."


@verb(
    "snapshots",
    render=_render_snapshots,
    example="snapshots runs/bert",
    hide_snapshot=lambda rows, name: [row for row in rows if row["name"] != name],
)
def snapshots(workspace: Workspace) -> Data:
    """List the snapshots, oldest first."""
    return [
        {"name": name, "created": datetime.fromtimestamp(created).astimezone().isoformat(timespec="seconds")}
        for name, created in sorted(workspace.stage.snapshots.created.items(), key=lambda item: item[1])
    ]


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
    paths = sorted(select(workspace, pattern, roles), key=natural_order)
    workspace.stage.set_frozen(paths, True)
    return {"paths": paths}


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
    frozen = workspace.stage.frozen
    # A freeze outlasts its tensor if another program replaces the checkpoint.
    named = [] if roles else patterns.matching(frozen, pattern)
    paths = sorted(named or frozen.intersection(select(workspace, pattern, roles)), key=natural_order)
    if not paths:
        raise NotFound(f"{pattern}: matches nothing that is frozen. See: ls -l -R")
    workspace.stage.set_frozen(paths, False)
    return {"paths": paths}
