"""Which tensors a name, scope, pattern or role selects. `w.npy` is only the tensor `w`, and `w/` only the scope."""

from collections.abc import Collection

from ckptfs.errors import InvalidName, NoSuchTensor, UsageError
from ckptfs.formats.roles import Role
from ckptfs.tensors import patterns
from ckptfs.tensors.paths import SUFFIX
from ckptfs.text import counted, natural_order, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.names import Names
from ckptfs.workspace.roles import ROLES, Roles


def names_of(workspace: Workspace, with_deleted: bool = False) -> Names:
    return Names(workspace.checkpoint, workspace.stage, with_deleted)


# Among the roles that a selection is given, this is no role: it narrows the selection to trained weights.
TRAINABLE = "--trainable"
# Nor is this, with a pattern after it: it leaves out what that matches.
EXCLUDE = "--exclude "


def only_roles(roles: Collection[str]) -> list[str]:
    """Without the exclusions. Roles can stand in for a pattern or widen its meaning; an exclusion only takes away."""
    return [role for role in roles if not role.startswith(EXCLUDE)]


def exclusions(roles: Collection[str]) -> list[str]:
    return [role.removeprefix(EXCLUDE) for role in roles if role.startswith(EXCLUDE)]


def without_excluded(workspace: Workspace, paths: list[str], roles: Collection[str]) -> list[str]:
    """An exclusion that matches no tensor is an error: a mistyped one would spare nothing."""
    if not (unwanted := exclusions(roles)):
        return paths
    return all_but(paths, {path for pattern in unwanted for path in select(workspace, pattern)}, unwanted)


def all_but(paths: Collection[str], excluded: Collection[str], unwanted: Collection[str]) -> list[str]:
    """`excluded` is what the patterns in `unwanted` match. Something must be left."""
    if left := [path for path in paths if path not in excluded]:
        return left
    raise NoSuchTensor(some(unwanted), "excludes every tensor that is selected")


def scope_named(workspace: Workspace, name: str) -> str:
    """The path that a scope of this name has, whether or not there is one. A layer's name gives its scope."""
    return names_of(workspace).scope(name) or workspace.as_path(name).strip("/")


def members(workspace: Workspace, name: str) -> list[str]:
    """The tensors in the scope of this name, if there is one."""
    return patterns.under(workspace.tensors, scope_named(workspace, name))


def existing_scope(workspace: Workspace, name: str) -> str:
    scope = scope_named(workspace, name)
    if scope and not members(workspace, name):
        if scope in workspace.tensors:
            raise NoSuchTensor(scope, "is a tensor, not a scope")
        raise patterns.not_found(workspace.tensors, name, "no such scope")
    return scope


def tensor_or_matches(workspace: Workspace, pattern: str | None, roles: Collection[str] = ()) -> list[str]:
    """Like `select`, except that a variable's name does not bring in the slots under it."""
    path = None if pattern is None or only_roles(roles) else workspace.find(pattern)
    return without_excluded(workspace, [path], roles) if path else select(workspace, pattern, roles)


def split_slice(workspace: Workspace, name: str) -> tuple[str, str]:
    """Split `name[slice]` in two. A path may have brackets of its own, so the longest one that exists is meant."""
    starts = [at for at, letter in enumerate(name) if letter == "["] if name.endswith("]") else []
    for start in (len(name), *reversed(starts)):
        if path := workspace.find(name[:start]):
            return path, name[start:]
    return workspace.resolve(name[: starts[0]] if starts else name), ""


def path_for(workspace: Workspace, name: str) -> str:
    """The path of the tensor of this name, which may be new."""
    path = workspace.find(name) or workspace.as_path(name).lstrip("/").removesuffix(SUFFIX)
    if not path or path.endswith("/"):
        raise InvalidName(f"{name!r} is not a name for a tensor", hint="Give one such as dense/kernel")
    return path


def select(workspace: Workspace, pattern: str | None = None, roles: Collection[str] = ()) -> list[str]:
    """The paths that match the pattern, if given, and have one of the roles, if given. Matching none is an error."""
    if exclusions(roles):
        return without_excluded(workspace, select(workspace, pattern, only_roles(roles)), roles)
    if unknown := [role for role in roles if role not in (*ROLES, TRAINABLE)]:
        raise UsageError(f"{unknown[0]} is not a role", hint=f"Use one of: {', '.join(ROLES)}")
    paths = workspace.select(None if pattern == "/" else pattern)
    if TRAINABLE in roles:
        paths = select(workspace, pattern, [role for role in roles if role != TRAINABLE])
        if trained := list(filter(Roles(workspace).is_trainable, paths)):
            return trained
        raise NoSuchTensor(pattern or workspace.location.name, "no tensor that it selects is a trained weight")
    if not roles:
        return paths
    role_of = Roles(workspace).of
    if chosen := [path for path in paths if role_of(path) in roles]:
        return chosen
    present = [role for role in ROLES if role in map(role_of, paths)]
    way_out = f"The roles there are: {', '.join(present)}" if present else None
    raise NoSuchTensor(pattern or workspace.location.name, f"no tensor has the role {' or '.join(roles)}", way_out)


def left_out_by_role(workspace: Workspace, pattern: str | None, roles: Collection[str]) -> list[str]:
    """A note for each role that `select` passes over. Roles are partly guessed, so a copy must say what it lacks."""
    if exclusions(roles):
        kept, roles = set(select(workspace, pattern, roles)), only_roles(roles)
        gone = sorted(set(select(workspace, pattern, roles)) - kept, key=natural_order)
        notes = [f"left out {counted(len(gone), 'excluded tensor')}: {some(gone)}"] if gone else []
        return left_out_by_role(workspace, pattern, roles) + notes
    if not roles:
        return []
    role_of, found = Roles(workspace).of, dict[Role, list[str]]()
    for path in sorted(select(workspace, pattern), key=natural_order):
        found.setdefault(role_of(path), []).append(path)
    notes = []
    if TRAINABLE in roles:
        roles, trained = ["weight"], set(select(workspace, pattern, roles))
        if fixed := [path for path in found["weight"] if path not in trained]:
            notes.append(f"left out {counted(len(fixed), 'weight')} that training does not change: {some(fixed)}")
    return notes + [
        f"left out {counted(len(found[role]), 'tensor')} of the role {role}: {some(found[role])}"
        for role in ROLES
        if role in found and role not in roles
    ]
