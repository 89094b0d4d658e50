"""`ls`, `tensors` and `shape`: list tensors, without reading their values."""

from collections.abc import Callable, Iterator, Sequence

import click

from ckptfs.commands.options import role_option
from ckptfs.commands.render import columns, is_unknown, signature, type_data, with_names
from ckptfs.commands.verb import TREE_PATH, Data, Line, verb
from ckptfs.tensors.paths import join, parent
from ckptfs.text import counted, format_shape, format_size, natural_order
from ckptfs.workspace import Workspace, selection
from ckptfs.workspace.roles import Roles
from ckptfs.workspace.selection import names_of, select


def _table_row(workspace: Workspace, path: str) -> Data:
    tensor = workspace.tensors[path]
    return {"path": path, **type_data(tensor), "bytes": tensor.stored_bytes}


def _tensor_row(workspace: Workspace, roles: Roles, path: str) -> Data:
    tensor = workspace.tensors[path]
    return {
        "path": path,
        "key": workspace.key_of(path),
        **type_data(tensor),
        "bytes": tensor.stored_bytes,
        "role": roles.of(path),
    }


def _names_option(help: str, with_json: bool = False) -> Callable[[Callable[..., Data]], Callable[..., Data]]:
    """click settles an option that was left out after those that were given, so it can go by --json."""

    def settle(ctx: click.Context, _: click.Parameter, given: bool) -> bool:
        return given or (with_json and bool(ctx.params.get("as_json")))

    return click.option("--names", is_flag=True, callback=settle, help=help)


def _render_tensors(rows: Data) -> Iterator[Line]:
    for row in rows:
        cells = row["path"], row["dtype"], "?" if is_unknown(row) else format_shape(row["shape"]), str(row["bytes"])
        yield (*cells, row["name"]) if "name" in row else cells


@verb("tensors", render=_render_tensors, example="tensors runs/bert '**/kernel'", only_lists=True)
@click.argument("pattern", default=".", type=TREE_PATH)
@role_option
@_names_option("Add the name that the program gave each, where the file has one.", with_json=True)
def tensors(workspace: Workspace, pattern: str | None = None, roles: Sequence[str] = (), names: bool = False) -> Data:
    """List tensors: path, dtype, shape and bytes, separated by tabs."""
    known, paths = Roles(workspace), sorted(select(workspace, pattern, roles), key=natural_order)
    if not names:  # so not JSON either, and the table shows no roles, which take time to find
        return [_table_row(workspace, path) for path in paths]
    return with_names([_tensor_row(workspace, known, path) for path in paths], names_of(workspace).by_path)


def _render_shape(row: Data) -> Iterator[Line]:
    yield (format_shape(row["shape"]), row["name"]) if "name" in row else format_shape(row["shape"])


@verb("shape", render=_render_shape, example="shape runs/bert bert/pooler/kernel")
@click.argument("path", type=TREE_PATH)
@_names_option("Print the name that the program gave it too, where the file has one.", with_json=True)
def shape(workspace: Workspace, path: str, names: bool = False) -> Data:
    """Print a tensor's shape."""
    row = _tensor_row(workspace, Roles(workspace), workspace.resolve(path))
    return with_names([row], names_of(workspace).by_path)[0] if names else row


def _render_entries(entries: Data) -> Iterator[str]:
    if not any("entry" in entry for entry in entries):
        return columns(map(_entry_cells, entries), right={2})
    rows = ((entry["entry"], *_entry_cells(entry)) for entry in entries)
    return columns(
        (
            (row[0], "" if row[1] == entry["path"] else row[1], *row[2:])
            for row, entry in zip(rows, entries, strict=True)
        ),
        right={3},
    )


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


@verb("ls", render=_render_entries, example="ls runs/bert bert/encoder -l", only_lists=True)
@click.argument("path", default=".", type=TREE_PATH)
@click.option("-l", "is_long", is_flag=True, help="Add each one's dtype, shape, size and role.")
@click.option("-R", "recursive", is_flag=True, help="List the tensors at every depth.")
@role_option
@_names_option("As -R, and add the name that the program gave each tensor.")
def ls(
    workspace: Workspace,
    path: str = "/",
    is_long: bool = False,
    recursive: bool = False,
    roles: Sequence[str] = (),
    names: bool = False,
    completing: str | None = None,
) -> Data:
    """List what is in a scope, or what a glob matches. A scope's name ends in a slash."""
    if completing is not None:
        return _completions(workspace, path, completing)
    paths, recursive = select(workspace, path, roles), recursive or names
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
    entries = [
        {"name": name[start:], "path": name} | (_details(workspace, known, name, groups[name]) if is_long else {})
        for name in sorted(groups, key=natural_order)
    ]
    if not names:
        return entries
    own = names_of(workspace).by_path
    return [entry | {"entry": entry["name"], "name": own.get(entry["path"], entry["path"])} for entry in entries]


def _completions(workspace: Workspace, path: str, start: str) -> Data:
    """The entries of a scope that begin with `start`. If there are none, those of the program's names that do."""
    typed, dot, rest = start.rpartition(".")
    if dot and workspace.checkpoint.naming.separator == ".":  # a stored key goes on with dots
        inner = _completions(workspace, join(path.strip("/"), typed.replace(".", "/")) + "/", rest)
        return [{"name": f"{typed}.{entry['name'].replace('/', '.')}"} for entry in inner]
    known = names_of(workspace)
    entries = [] if known.may_be_name(path) else ls.run(workspace, path)
    return [entry for entry in entries if entry["name"].startswith(start)] or [
        {"name": entry} for entry in known.entries(path.strip("/")) if entry.startswith(start)
    ]


def _details(workspace: Workspace, roles: Roles, name: str, members: list[str]) -> Data:
    if name.endswith("/"):
        return {"tensors": len(members), "bytes": sum(workspace.tensors[path].stored_bytes for path in members)}
    return _tensor_row(workspace, roles, name) | {"frozen": name in workspace.stage.frozen}
