"""`snapshot`, `restore` and `snapshots`: save the staged state under a name, and bring it back."""

from collections.abc import Iterator
from datetime import datetime

import click

from ckptfs.commands.render import columns
from ckptfs.commands.verb import Data, completing, unless_dry_run, verb
from ckptfs.operations import snapshot as operation
from ckptfs.text import counted, some
from ckptfs.workspace import Workspace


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
        for name, created in sorted(workspace.stage.snapshot_times().items(), key=lambda item: item[1])
    ]
