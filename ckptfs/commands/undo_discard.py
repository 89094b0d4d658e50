"""Taking edits back."""

from collections.abc import Iterator, Sequence

import click

from ckptfs.commands.options import role_option
from ckptfs.commands.verb import TREE_PATH, Data, unless_dry_run, verb
from ckptfs.errors import NotFound, Refused
from ckptfs.stage import inventory, revert
from ckptfs.stage.tree import is_marker
from ckptfs.tensors import patterns
from ckptfs.tensors.paths import SUFFIX, is_tensor_file, is_within
from ckptfs.text import counted, format_size, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.second_checkpoint import open_second, select_in_either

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
    raise Refused("there is nothing to undo. Only edits that are staged can be undone, not commits")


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
    return _discard(workspace, path, roles) | {"held_by": inventory.usage(workspace.stage)}


def _discard(workspace: Workspace, path: str | None, roles: Sequence[str]) -> dict[str, Data]:
    stage = workspace.stage
    stage.check_writable()
    if roles:
        return {"paths": revert.discard(stage, _files_of_roles(workspace, path, roles)), "reopened": False}
    fingerprint = workspace.checkpoint.fingerprint
    if path is None and not workspace.is_current():
        workspace.reopen()  # if its files were only touched or copied back, the edits still apply and can be undone
    if path is None and (stage.stale or workspace.checkpoint.fingerprint != fingerprint):
        workspace.reopen(forget=True)
        revert.restore(stage, {})
        return {"paths": [], "reopened": True}
    paths = revert.restore(stage, {}) if path is None else revert.discard(stage, _files_named(workspace, path))
    return {"paths": paths, "reopened": False}


def _files_of_roles(workspace: Workspace, pattern: str | None, roles: Sequence[str]) -> list[str]:
    """A deleted tensor has a role only in the checkpoint as it is stored."""
    with open_second(workspace.location.name, workspace.options.raw) as (stored, _):
        return [path + SUFFIX for path in select_in_either(workspace, stored, pattern, roles)]


def _files_named(workspace: Workspace, pattern: str) -> list[str]:
    stage, bare = workspace.stage, pattern.strip("/")
    if stage.is_file(bare) and not is_tensor_file(bare):
        return [bare]
    staged = (name[: -len(SUFFIX)] for name in (*stage.overlay, *stage.loose) if is_tensor_file(name))
    known = dict.fromkeys([*stage.base, *staged])
    by_key = (path for path, tensor in stage.base.items() if tensor.key == pattern)
    paths = patterns.matching(known, workspace.as_path(pattern)) or list(by_key)
    markers = [name for name in stage.loose if is_marker(name) and is_within(name[:-1], bare)]
    if not (paths or markers):
        raise NotFound(f"{pattern}: matches nothing, staged or in the checkpoint. See: status")
    return [*(path + SUFFIX for path in paths), *markers]
