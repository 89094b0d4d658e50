"""`info` and `parameters`: sum up a checkpoint's files, sizes and weights."""

import posixpath
from collections.abc import Callable, Iterator, Sequence

import click

from ckptfs import storage
from ckptfs.commands.options import role_option
from ckptfs.commands.render import columns
from ckptfs.commands.verb import TREE_PATH, Data, verb
from ckptfs.commit.wholeness import unaccounted_in
from ckptfs.formats.discovery.pieces import piece_of
from ckptfs.operations import info as operation
from ckptfs.text import counted, format_size, natural_order, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.roles import Roles
from ckptfs.workspace.selection import only_roles, select

_FILES_SHOWN = 6


def _render_info(data: Data) -> Iterator[str]:
    files = [f"{posixpath.basename(file['path'])} ({format_size(file['bytes'])})" for file in data["files"]]
    side_files = [file["path"] for file in data["side_files"]]
    advice = " (to free them: commit --compact)"
    can_compact = data["dead_bytes"] and not data["unaccounted"]
    yield from columns(
        [
            ("checkpoint", data["checkpoint"]),
            ("format", data["format"]),
            *([("part of", data["part_of"])] if data["part_of"] else []),
            *(("unaccounted", what) for what in data["unaccounted"]),
            ("files", some(files, _FILES_SHOWN)),
            *([("side files", some(side_files, 2 * _FILES_SHOWN))] if side_files else []),
            *([("step", str(data["step"]))] if data["step"] is not None else []),
            ("tensors", f"{data['tensors']:,} ({format_size(data['bytes'])})"),
            ("parameters", f"{data['parameters']:,}"),
            ("dead bytes", format_size(data["dead_bytes"]) + (advice if can_compact else "")),
        ]
    )
    rows = [
        (f"by {kind}" if number == 0 else "", name, counted(total["tensors"], "tensor"), format_size(total["bytes"]))
        for kind in ("dtype", "role")
        for number, (name, total) in enumerate(data[kind + "s"].items())
    ]
    yield from columns(((label.ljust(10), *rest) for label, *rest in rows), right={2, 3})


@verb("info", render=_render_info, example="info runs/bert", reports_pieces=True, only_lists=True)
def info(workspace: Workspace) -> Data:
    """Show the format, the files, the step, and the size by dtype and by role."""
    checkpoint, tensors, role_of = workspace.checkpoint, workspace.tensors, Roles(workspace).of
    weights = operation.without_repeats(workspace, (path for path in tensors if role_of(path) == "weight"))
    sizes = {file.path: file.size for file in checkpoint.files}
    for path in map(workspace.location.path, checkpoint.companions()):
        if found := storage.stat(path):
            sizes[path] = found.size
    return {
        "checkpoint": workspace.location.name,
        "format": checkpoint.kind,
        "part_of": piece.whole if (piece := piece_of(checkpoint)) else None,
        "unaccounted": unaccounted_in(checkpoint),
        "files": [{"path": path, "bytes": size} for path, size in sizes.items()],
        "side_files": [{"path": name, "bytes": size} for name, size in workspace.sides().sizes().items()],
        "step": operation.step_of(workspace),
        "tensors": len(tensors),
        "bytes": sum(tensor.stored_bytes for tensor in tensors.values()),
        "parameters": sum(tensors[path].count for path in weights),
        "dead_bytes": checkpoint.dead_bytes(),
        "dtypes": _totals(workspace, lambda path: tensors[path].quantization or tensors[path].dtype.name),
        "roles": _totals(workspace, role_of),
    }


def _totals(workspace: Workspace, group_of: Callable[[str], str]) -> Data:
    totals: dict[str, dict[str, int]] = {}
    for path, tensor in workspace.tensors.items():
        total = totals.setdefault(group_of(path), {"tensors": 0, "bytes": 0})
        total["tensors"] += 1
        total["bytes"] += tensor.stored_bytes
    return dict(sorted(totals.items(), key=lambda item: -item[1]["bytes"]))


def _render_parameters(data: Data) -> Iterator[str]:
    total = data["parameters"]
    rows = [
        (row["path"], f"{row['parameters']:,}", f"{row['parameters'] / (total or 1):.1%}") for row in data["scopes"]
    ]
    return columns([*rows, ("total", f"{total:,}")], right={1, 2})


@verb("parameters", render=_render_parameters, example="parameters runs/bert bert/encoder", only_lists=True)
@click.argument("path", default=".", type=TREE_PATH)
@role_option
def parameters(workspace: Workspace, path: str = "/", roles: Sequence[str] = ()) -> Data:
    """Count the weights, scope by scope.

    Optimizer state, averages and counters are left out, unless --role asks for them. Tied weights and second
    copies count once.
    """
    paths, role_of = select(workspace, path, roles), Roles(workspace).of
    counted_paths = (path for path in paths if only_roles(roles) or role_of(path) == "weight")
    counts = operation.counts_by_scope(workspace, operation.without_repeats(workspace, counted_paths))
    scopes = [{"path": scope, "parameters": counts[scope]} for scope in sorted(counts, key=natural_order)]
    return {"parameters": sum(counts.values()), "scopes": scopes}
