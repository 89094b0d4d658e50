"""Renaming many tensors at once: all or nothing, swaps allowed."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping

from ckptfs.errors import InvalidName, NoSuchTensor, UsageError
from ckptfs.messages import phrase
from ckptfs.operations.mv_cp_rm import stage_moves
from ckptfs.tensors import patterns
from ckptfs.tensors.paths import SUFFIX, ancestors, join, scopes_of
from ckptfs.workspace import Workspace, selection
from ckptfs.workspace.roles import Roles

# How a TensorFlow program prints a variable's name.
_OUTPUT = ":0"


def rename(workspace: Workspace, moves: Mapping[str, str], dry_run: bool = False) -> dict[str, str]:
    """Stage `moves`. Slots that they leave behind go along with their variables. Returns all that moved."""
    moves = {old: new for old, new in moves.items() if old != new}
    moves = Roles(workspace).slot_moves(moves) | moves
    stage_moves(workspace, moves, dry_run)
    return moves


def by_regex(workspace: Workspace, regex: str, replacement: str, paths: Iterable[str] | None = None) -> dict[str, str]:
    """Each match in a path is replaced, as by `re.sub`. If none has one, stored keys and former paths are tried."""
    paths = list(workspace.tensors if paths is None else paths)
    pattern = _compiled(regex, replacement)
    moves = {path: pattern.sub(replacement, path) for path in paths if pattern.search(path)}
    if not moves:
        keys = {path: key for path in paths if pattern.search(key := workspace.key_of(path))}
        path_of = workspace.checkpoint.naming.path_of
        moves = {path: path_of(pattern.sub(replacement, key)) for path, key in keys.items()}
    if not moves:
        former = {path: old for old, path in workspace.checkpoint.former_paths().items()}
        moves = {
            path: pattern.sub(replacement, old) for path in paths if (old := former.get(path)) and pattern.search(old)
        }
    if not moves:
        raise NoSuchTensor(regex, "this regular expression matches no path", phrase("List them with: `tensors`"))
    return _as_paths(workspace, moves)


def by_function(workspace: Workspace, new_name: Callable[[str], str | None]) -> dict[str, str]:
    """`new_name` is given each path, and returns None or the same to keep it. If it keeps all, it is given the keys."""

    def changed(names: Mapping[str, str]) -> dict[str, str]:
        answers = {path: new_name(name) for path, name in names.items()}
        for path, new in answers.items():
            if not isinstance(new, str | None):
                raise InvalidName(path, f"would be named {new!r}", "Return a str, or None to keep the name")
        return {path: new for path, new in answers.items() if new is not None and new != names[path]}

    paths = list(workspace.tensors)
    moves = changed({path: path for path in paths})
    if not moves:
        keys = {path: key for path in paths if (key := workspace.key_of(path)) != path}
        moves = {path: workspace.checkpoint.naming.path_of(key) for path, key in changed(keys).items()}
    return _as_paths(workspace, moves)


def _as_paths(workspace: Workspace, moves: dict[str, str]) -> dict[str, str]:
    for path, new in moves.items():
        moves[path] = new = workspace.as_path(new).lstrip("/")
        if "" in new.split("/"):
            raise InvalidName(path, f"would be named {new!r}, which has an empty part", "Change the replacement")
    return moves


def _compiled(regex: str, replacement: str) -> re.Pattern[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            pattern = re.compile(regex)
    except (re.error, OverflowError, RecursionError, Warning) as error:
        raise UsageError(regex, f"is not a regular expression ({error})", "It has Python's syntax") from None
    if pattern.groups and re.search(r"\$\{?\d", replacement):
        raise UsageError(replacement, "write a group as \\1, not as $1")
    try:
        pattern.sub(replacement, "")
    except (re.error, IndexError) as error:
        raise UsageError(replacement, f"is not a replacement ({error})", "Write a group as \\1 or \\g<name>") from None
    return pattern


class MapNames:
    """Turns pairs of names, each of a tensor or of a scope, into moves. The most specific pair wins."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._scopes = scopes_of(workspace.tensors)

    def knows(self, name: str) -> bool:
        return any(self._find(name))

    def unknown(self, name: str) -> NoSuchTensor:
        return patterns.not_found(self._workspace.tensors, name, "no such tensor or scope")

    def moves(self, pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
        workspace = self._workspace
        tensors: dict[str, str] = {}
        scopes: dict[str, str] = {}
        for old, new in pairs:
            tensor, scope = self._find(old)
            if not (tensor or scope):
                raise self.unknown(old)
            if not new:
                raise InvalidName(old, "its new name is empty", "To move what is in a scope to the top, write /")
            if tensor:
                is_output = old.endswith(_OUTPUT) and not tensor.endswith(_OUTPUT)
                _note(tensors, tensor, self._new_path(tensor, old, new.removesuffix(_OUTPUT) if is_output else new))
            if scope:
                _note(scopes, scope, tensors[tensor] if tensor else selection.scope_named(workspace, new))
        for path in workspace.tensors if scopes else ():
            scope = next((scope for scope in ancestors(path) if scope in scopes), None)
            if scope and path not in tensors:
                tensors[path] = join(scopes[scope], path[len(scope) + 1 :])
        return tensors

    def _new_path(self, tensor: str, old: str, new: str) -> str:
        """A pair that begins with a stored key ends with one."""
        workspace = self._workspace
        if old != tensor and old == workspace.key_of(tensor) and workspace.as_path(old) != tensor:
            return workspace.checkpoint.naming.path_of(new)
        return selection.path_for(workspace, new)

    def _find(self, name: str) -> tuple[str | None, str | None]:
        workspace = self._workspace
        tensor = workspace.find(name) or workspace.find(name.removesuffix(_OUTPUT))
        scope = tensor or selection.scope_named(workspace, name)
        return tensor, scope if scope in self._scopes and not name.endswith(SUFFIX) else None


def _note(moves: dict[str, str], old: str, new: str) -> None:
    if moves.setdefault(old, new) != new:
        raise UsageError(old, f"is renamed twice, to {moves[old]} and to {new}", "Keep one")
