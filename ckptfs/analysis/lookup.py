"""Reading the names that users give to commands. `w.npy` is only the tensor `w`, and `w/` only the scope."""

from collections.abc import Collection

from ckptfs.analysis.roles import select
from ckptfs.errors import InvalidName, NoSuchTensor
from ckptfs.tensors import patterns
from ckptfs.tensors.paths import SUFFIX
from ckptfs.workspace import Workspace


def scope_named(workspace: Workspace, name: str) -> str:
    """The path that a scope of this name has, whether or not there is one."""
    return workspace.as_path(name).strip("/")


def members(workspace: Workspace, name: str) -> list[str]:
    """The tensors in the scope of this name, if there is one."""
    return patterns.under(workspace.tensors, scope_named(workspace, name))


def existing_scope(workspace: Workspace, name: str) -> str:
    scope = scope_named(workspace, name)
    if scope and not members(workspace, name):
        if scope in workspace.tensors:
            raise NoSuchTensor(f"{scope}: is a tensor, not a scope")
        raise patterns.not_found(workspace.tensors, name, "no such scope")
    return scope


def tensor_or_matches(workspace: Workspace, pattern: str | None, roles: Collection[str] = ()) -> list[str]:
    """Like `select`, except that a variable's name does not bring in the slots under it."""
    path = None if pattern is None or roles else workspace.find(pattern)
    return [path] if path else select(workspace, pattern, roles)


def path_for(workspace: Workspace, name: str) -> str:
    """The path of the tensor of this name, which may be new."""
    path = workspace.find(name) or workspace.as_path(name).lstrip("/").removesuffix(SUFFIX)
    if not path or path.endswith("/"):
        raise InvalidName(f"{name!r} is not a name for a tensor. Give one such as dense/kernel")
    return path
