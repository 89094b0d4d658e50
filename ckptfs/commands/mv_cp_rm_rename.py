"""`mv`, `cp`, `rm` and `rename`: change which tensors there are and what they are called."""

import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain

import click

from ckptfs.commands.options import pattern_argument, role_option
from ckptfs.commands.render import columns, differing_scopes, remarks, with_warnings
from ckptfs.commands.verb import DISK_PATH, TREE_PATH, Data, dry_run_option, unless_dry_run, verb
from ckptfs.errors import UsageError
from ckptfs.messages import phrase
from ckptfs.operations import mv_cp_rm
from ckptfs.operations import rename as operation
from ckptfs.text import counted, natural_order, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.batch import Batch, warnings_between
from ckptfs.workspace.selection import select

_ROWS_SHOWN = 10


def _pairs(moves: Mapping[str, str]) -> Data:
    return [{"from": old, "path": moves[old]} for old in sorted(moves, key=natural_order)]


def _rows(pairs: Sequence[Data]) -> Iterator[tuple[str, str]]:
    """One row for the tensors whose paths changed alike. It names the deepest scope that holds them all."""
    groups: dict[tuple[str, ...], list[Data]] = {}
    for pair, scopes in zip(pairs, differing_scopes((pair["from"], pair["path"]) for pair in pairs), strict=True):
        groups.setdefault(scopes, []).append(pair)
    for group in groups.values():
        source, dest = (_common_scope([pair[side] for pair in group]) for side in ("from", "path"))
        slash = "" if any(pair["from"] == source for pair in group) else "/"
        yield f"{source}{slash} -> {dest}{slash}", counted(len(group), "tensor") if len(group) > 1 else ""


def _common_scope(paths: Sequence[str]) -> str:
    """What all paths have in common, the first and the last in sorted order have."""
    if len(paths) == 1:
        return paths[0]
    ends = [path + "/" for path in paths]
    return posixpath.commonpath([min(ends), max(ends)])


def _render_pairs(field: str) -> Callable[[Data], Iterator[str]]:
    def render(data: Data) -> Iterator[str]:
        pairs, action = data[field], field.capitalize()
        if data.get("dry_run"):
            yield from (f"{pair['from']} -> {pair['path']}" for pair in pairs)
            yield f"Would rename {counted(len(pairs), 'tensor')}"
            return
        rows = list(_rows(pairs))
        if len(rows) == 1:
            [(names, count)] = rows
            yield f"{action} {names} ({count})" if count else f"{action} {names}"
            return
        yield f"{action} {counted(len(pairs), 'tensor')}"
        yield from ("  " + line for line in columns(rows[:_ROWS_SHOWN]))
        if len(rows) > _ROWS_SHOWN:
            yield "  and more. See: status"

    return lambda data: chain(render(data), remarks(data))


@verb("mv", render=_render_pairs("moved"), example="mv runs/bert bert/encoder bert/backbone", edits=unless_dry_run)
@click.argument("source", type=TREE_PATH)
@click.argument("dest", type=TREE_PATH)
def mv(workspace: Workspace, source: str, dest: str) -> Data:
    """Move a tensor or a scope, with its optimizer slots.

    A DEST that ends in a slash is the scope to move it into.
    """
    before = workspace.stage.fork()
    moves = mv_cp_rm.move(workspace, source, dest)
    return with_warnings({"moved": _pairs(moves)}, warnings_between(workspace, before))


@verb("cp", render=_render_pairs("copied"), example="cp runs/dqn online target --overwrite", edits=unless_dry_run)
@click.argument("source", type=TREE_PATH)
@click.argument("dest", type=TREE_PATH)
@click.option("--overwrite", is_flag=True, help="Replace the tensors that are there.")
@click.option("-r", "-R", is_flag=True, expose_value=False, help="Accepted from habit: a scope is always copied whole.")
def cp(workspace: Workspace, source: str, dest: str, overwrite: bool = False) -> Data:
    """Copy a tensor or a scope.

    A DEST that ends in a slash is the scope to copy it into.
    """
    before = workspace.stage.fork()
    copies = mv_cp_rm.copy(workspace, source, dest, overwrite)
    return with_warnings({"copied": _pairs(copies)}, warnings_between(workspace, before))


@verb(
    "rm",
    render=lambda data: [f"Removed {counted(len(data['paths']), 'tensor')}: {some(data['paths'])}", *remarks(data)],
    example="rm runs/bert -r cls\nrm runs/bert --role ema",
    edits=unless_dry_run,
)
@pattern_argument("names", metavar="PATTERN...", nargs=-1)
@click.option("-r", "-R", "recursive", is_flag=True, help="Remove scopes, and all that is under a tensor's name.")
@role_option
def rm(workspace: Workspace, names: Sequence[str], recursive: bool = False, roles: Sequence[str] = ()) -> Data:
    """Remove tensors, or with -r scopes."""
    before = workspace.stage.fork()
    paths = sorted(mv_cp_rm.remove(workspace, names, recursive, roles), key=natural_order)
    return with_warnings({"paths": paths}, warnings_between(workspace, before))


@verb(
    "rename",
    render=_render_pairs("renamed"),
    example="rename runs/bert 'layer_(\\d+)' 'block_\\1' --dry-run\nrename runs/bert --map names.txt",
    edits=unless_dry_run,
)
@click.argument("regex", required=False)
@click.argument("replacement", required=False)
@click.option("--map", "map_file", type=DISK_PATH, metavar="FILE", help="Old and new names: two columns, or JSON.")
@role_option
@dry_run_option
def rename(
    workspace: Workspace,
    regex: str | None = None,
    replacement: str | None = None,
    map_file: str | None = None,
    roles: Sequence[str] = (),
    dry_run: bool = False,
) -> Data:
    """Rename many tensors at once, all or none.

    Each match of REGEX in a whole path is replaced, as by Python's re.sub. Names may swap, and slots go along.
    """
    if map_file and regex is None and not roles:
        from ckptfs.operations.rename_map import read_map

        moves = read_map(workspace, map_file)
    elif regex is not None and replacement is not None and not map_file:
        moves = operation.by_regex(workspace, regex, replacement, select(workspace, None, roles))
    else:
        raise UsageError(phrase("rename takes either REGEX REPLACEMENT, with any `--role`, or `--map FILE`"))
    before = workspace.stage.fork()
    moves = operation.rename(workspace, moves, dry_run)
    after = Batch(workspace, moves=moves).edit().preview() if dry_run else None
    return with_warnings({"renamed": _pairs(moves), "dry_run": dry_run}, warnings_between(workspace, before, after))
