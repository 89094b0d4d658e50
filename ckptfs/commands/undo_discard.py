"""`undo` and `discard`: take staged edits back."""

from collections.abc import Iterator, Sequence

import click

from ckptfs.commands.options import role_option
from ckptfs.commands.verb import TREE_PATH, Data, unless_dry_run, verb
from ckptfs.errors import Refused
from ckptfs.operations import discard as operation
from ckptfs.stage import inventory, revert
from ckptfs.text import counted, format_size, some
from ckptfs.workspace import Workspace

_WORTH_FREEING = 1_000_000
_HOLDERS = {
    "undo": ("for undo", "undo --forget"),
    "snapshots": ("for snapshots", "snapshot NAME --drop"),
    "scratch": ("of scratch files, which status lists", "discard NAME"),
}


def _render_undo(data: Data) -> Iterator[str]:
    if "freed" in data:
        yield f"Forgot the undo history, freeing {format_size(data['freed'])}"
    else:
        yield f"Undid the last edit: {some(data['paths'])}"


@verb(
    "undo",
    render=_render_undo,
    example="undo runs/bert\nundo runs/bert --forget",
    edits=unless_dry_run,
    takes_back=True,
    undo_steps=-1,
)
@click.option(
    "--forget", is_flag=True, help="Undo nothing, but drop the undo history and free the space that it takes."
)
def undo(workspace: Workspace, forget: bool = False) -> Data:
    """Take back the last staged edit."""
    if forget:
        freed = inventory.usage(workspace.stage)["undo"]
        revert.forget_history(workspace.stage)
        return {"paths": [], "freed": freed}
    if paths := revert.undo(workspace.stage):
        return {"paths": paths}
    raise Refused("there is nothing to undo", hint="Only edits that are staged can be undone, not commits")


def _render_discard(data: Data) -> Iterator[str]:
    if data["reopened"]:
        yield "Discarded the edits and snapshots, and opened the checkpoint as it now is."
    elif data["paths"]:
        yield f"Discarded the edits to {counted(len(data['paths']), 'path')}: {some(data['paths'])}"
    else:
        yield "Nothing to discard."
    for holder, (what, cure) in _HOLDERS.items():
        if data["held_by"][holder] >= _WORTH_FREEING:
            yield f"The stage still holds {format_size(data['held_by'][holder])} {what}. To free that: {cure}"


@verb(
    "discard",
    render=_render_discard,
    example="discard runs/bert\ndiscard runs/bert bert/pooler",
    edits=unless_dry_run,
    takes_back=True,
    ends_savepoint=lambda data: data["reopened"],
)
@click.argument("path", required=False, type=TREE_PATH)
@role_option
def discard(workspace: Workspace, path: str | None = None, roles: Sequence[str] = ()) -> Data:
    """Take back all staged edits, or those of a tensor, a scope or what a glob matches.

    `undo` brings the tensors' edits back. A scratch file goes only when PATH is its own name.
    """
    paths, reopened = operation.discard(workspace, path, roles)
    return {"paths": paths, "reopened": reopened, "held_by": inventory.usage(workspace.stage)}
