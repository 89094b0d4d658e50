"""`ls`, `tensors` and `shape`: list tensors, without reading their values."""

from collections.abc import Iterator, Sequence

import click

from ckptfs.commands.options import role_option
from ckptfs.commands.render import columns, signature, type_data
from ckptfs.commands.verb import TREE_PATH, Data, Line, verb
from ckptfs.tensors.paths import parent
from ckptfs.text import counted, format_shape, format_size, natural_order
from ckptfs.workspace import Workspace, selection
from ckptfs.workspace.roles import Roles
from ckptfs.workspace.selection import select


def _tensor_row(workspace: Workspace, roles: Roles, path: str) -> Data:
    tensor = workspace.tensors[path]
    return {
        "path": path,
        "key": workspace.key_of(path),
        **type_data(tensor),
        "bytes": tensor.nbytes,
        "role": roles.of(path),
    }


def _render_tensors(rows: Data) -> Iterator[Line]:
    for row in rows:
        yield row["path"], row["dtype"], format_shape(row["shape"]), str(row["bytes"])


@verb("tensors", render=_render_tensors, example="tensors runs/bert '**/kernel'")
@click.argument("pattern", default=".", type=TREE_PATH)
@role_option
def tensors(workspace: Workspace, pattern: str | None = None, roles: Sequence[str] = ()) -> Data:
    """List tensors: path, dtype, shape and bytes, separated by tabs."""
    known = Roles(workspace)
    return [
        _tensor_row(workspace, known, path) for path in sorted(select(workspace, pattern, roles), key=natural_order)
    ]


@verb("shape", render=lambda data: [format_shape(data["shape"])], example="shape runs/bert bert/pooler/kernel")
@click.argument("path", type=TREE_PATH)
def shape(workspace: Workspace, path: str) -> Data:
    """Print a tensor's shape."""
    return _tensor_row(workspace, Roles(workspace), workspace.resolve(path))


def _render_entries(entries: Data) -> Iterator[str]:
    return columns(map(_entry_cells, entries), right={2})


def _entry_cells(entry: Data) -> tuple[str, ...]:
    if "bytes" not in entry:
        return (entry["name"],)
    if "tensors" in entry:
        return entry["name"], counted(entry["tensors"], "tensor"), format_size(entry["bytes"])
    return (
        entry["name"],
        signature(entry),
        format_size(entry["bytes"]),
        entry["role"] + (", frozen" if entry["frozen"] else ""),
    )


@verb("ls", render=_render_entries, example="ls runs/bert bert/encoder -l")
@click.argument("path", default=".", type=TREE_PATH)
@click.option("-l", "is_long", is_flag=True, help="Add each one's dtype, shape, size and role.")
@click.option("-R", "recursive", is_flag=True, help="List the tensors at every depth.")
@role_option
def ls(
    workspace: Workspace, path: str = "/", is_long: bool = False, recursive: bool = False, roles: Sequence[str] = ()
) -> Data:
    """List what is in a scope, or what a glob matches. A scope's name ends in a slash."""
    paths = select(workspace, path, roles)
    if tensor := workspace.find(path):
        scope = parent(tensor)
    elif selection.members(workspace, path):
        scope = selection.scope_named(workspace, path)
    else:
        scope, recursive = "", True
    start = len(scope) + 1 if scope else 0
    groups: dict[str, list[str]] = {}
    for member in paths:
        end = 0 if recursive else member.find("/", start) + 1
        groups.setdefault(member[:end] or member, []).append(member)
    known = Roles(workspace)
    return [
        {"name": name[start:], "path": name} | (_details(workspace, known, name, groups[name]) if is_long else {})
        for name in sorted(groups, key=natural_order)
    ]


def _details(workspace: Workspace, roles: Roles, name: str, members: list[str]) -> Data:
    if name.endswith("/"):
        return {"tensors": len(members), "bytes": sum(workspace.tensors[path].nbytes for path in members)}
    return _tensor_row(workspace, roles, name) | {"frozen": name in workspace.stage.frozen}
