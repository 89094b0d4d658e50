"""Moving, copying and removing tensors and scopes. Each function is one undo step."""

from collections.abc import Collection, Iterable, Mapping

from ckptfs.errors import AlreadyExists, Refused, UsageError
from ckptfs.messages import phrase
from ckptfs.tensors import patterns
from ckptfs.tensors.paths import SUFFIX, ancestors, is_within, join, leaf
from ckptfs.workspace import Workspace, selection
from ckptfs.workspace.roles import Roles
from ckptfs.workspace.selection import select
from ckptfs.workspace.slices import as_slice


def move(workspace: Workspace, source: str, dest: str) -> dict[str, str]:
    """Move the tensor and the scope called `source`, and their slots. Returns each old path's new one."""
    old, paths = _source(workspace, source)
    new = _destination(workspace, old, paths, dest)
    moves = {path: new + path[len(old) :] for path in paths}
    for slot, place in Roles(workspace).slot_moves(moves).items():
        # An optimizer that was made inside the scope names it twice: `critic/critic/w/Adam`.
        is_named_twice = slot in moves and is_within(place, old) and not is_within(place, new)
        moves[slot] = new + place[len(old) :] if is_named_twice else place
    stage_moves(workspace, moves)
    return moves


def stage_moves(workspace: Workspace, moves: Mapping[str, str], dry_run: bool = False) -> None:
    edit = workspace.edit()
    edit.move(moves)
    edit.apply(dry_run)


def copy(workspace: Workspace, source: str, dest: str, overwrite: bool = False) -> dict[str, str]:
    """Copy the tensor called `source`, or failing that the scope. Returns each path's copy."""
    if part := as_slice(workspace, source):
        return _copy_slice(workspace, *part, dest, overwrite)
    old, paths = _source(workspace, source)
    paths = [old] if paths[0] == old else paths
    new = _destination(workspace, old, paths, dest, overwrite, phrase(", or add `--overwrite`"))
    # Shortest first: copying a scope to its own parent must read each tensor before replacing it.
    copies = {path: new + path[len(old) :] for path in sorted(paths, key=len)}
    edit = workspace.edit()
    for path, target in copies.items():
        edit.copy(path, target)
    edit.apply()
    return copies


def _copy_slice(workspace: Workspace, path: str, index: str, dest: str, overwrite: bool) -> dict[str, str]:
    from ckptfs.operations.transpose_split_concat import sliced

    target = selection.path_for(workspace, dest + leaf(path) * dest.endswith("/"))
    if workspace.stage.is_file(target + SUFFIX) and not overwrite:
        raise AlreadyExists(target, "already exists", phrase("Choose another name, or add `--overwrite`"))
    edit = workspace.edit()
    edit.write(target, sliced(workspace, path, index))
    edit.apply()
    return {path + index: target}


def _source(workspace: Workspace, name: str) -> tuple[str, list[str]]:
    """The path that `name` spells, and the tensors at and under it."""
    tensor = workspace.find(name)
    old = tensor or selection.scope_named(workspace, name)
    if not old:
        raise UsageError("/: is the whole checkpoint", hint="To put it all in a scope, use: rename ^ SCOPE/")
    inside = [] if name.endswith(SUFFIX) and tensor else patterns.under(workspace.tensors, old)
    if not (tensor or inside):
        raise patterns.not_found(workspace.tensors, name, "no such tensor or scope")
    return old, [old, *inside] if tensor else inside


def _destination(
    workspace: Workspace, old: str, paths: list[str], dest: str, overwrite: bool = False, way_out: str = ""
) -> str:
    is_into = dest.endswith("/")
    new = join(selection.scope_named(workspace, dest), leaf(old)) if is_into else selection.path_for(workspace, dest)
    is_one_tensor = paths == [old]
    if not is_into:
        # A layer may be given by its name. But what is moved to its own name is to have that as its path.
        new = new if old in paths else selection.scope_named(workspace, new)
        new = (
            workspace.as_path(dest).strip("/").removesuffix(SUFFIX)
            if new == old and dest != workspace.key_of(old)
            else new
        )
    if new == old or (is_within(new, old) and not is_one_tensor):
        raise Refused(old, f"cannot go {'onto' if new == old else 'into'} itself", "Choose another name")
    if not overwrite:
        if new in workspace.tensors:
            raise AlreadyExists(new, "already exists", phrase("Remove it first, or choose another name{}", way_out))
        if not (is_one_tensor and dest.endswith(SUFFIX)) and patterns.under(workspace.tensors, new):
            raise AlreadyExists(
                new, "is already a scope", phrase("To put {} inside it, write {}/{}", leaf(old), new, way_out)
            )
    return new


def remove(
    workspace: Workspace, names: Iterable[str], recursive: bool = False, roles: Collection[str] = ()
) -> list[str]:
    """Remove what the names or globs match. A scope needs `recursive`, or roles to choose by."""
    by_role = selection.only_roles(roles)
    paths: dict[str, None] = {}
    for name in names:
        found = select(workspace, name, by_role) if recursive or by_role else _tensors_only(workspace, name)
        paths |= dict.fromkeys(found)
    paths = dict.fromkeys(selection.without_excluded(workspace, list(paths), roles))
    edit = workspace.edit()
    for path in paths:
        edit.remove(path)
    edit.apply()
    return list(paths)


def _tensors_only(workspace: Workspace, name: str) -> list[str]:
    if path := workspace.find(name):
        return [path]
    matched = workspace.select(name)
    tensors = selection.names_of(workspace).among(matched, workspace.as_path(name).removesuffix(SUFFIX) + SUFFIX)
    named = set(tensors)
    if any(path not in named and named.isdisjoint(ancestors(path)) for path in matched):
        raise Refused(name, "names a scope", "To remove all that is in it, add -r")
    return tensors
