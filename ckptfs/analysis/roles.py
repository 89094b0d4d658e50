"""What each staged tensor is for, and which variable a slot or an average belongs to."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple, get_args

from ckptfs.analysis import role_names
from ckptfs.errors import NoSuchTensor, UsageError
from ckptfs.formats.interface import Role
from ckptfs.tensors.paths import ancestors, leaf, parent
from ckptfs.text import counted, natural_order, some
from ckptfs.workspace import Workspace

ROLES: tuple[Role, ...] = get_args(Role)
_GRAPH_VARIABLE = "/VARIABLE_VALUE"


class _Slot(NamedTuple):
    """A slot's path, split around its variable's: `train/` `dense/kernel` `/Adam`."""

    before: str
    variable: str
    after: str


class Roles:
    """Of the staged state. It remembers what it finds, so make a new one after an edit."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._tensors = workspace, workspace.tensors
        self._known: dict[str, Role] = {}

    def of(self, path: str) -> Role:
        """By the checkpoint's structure where that tells, else by the name."""
        role = self._own_role(path)
        return "ema" if role == "weight" and role_names.averaged_model(path) and self._has_plain_model else role

    def slots_of(self, variable: str) -> list[str]:
        """The optimizer state and averages that are named after a variable."""
        return [slot.before + variable + slot.after for slot in self._slots.get(variable, ())]

    def slot_moves(self, moves: Mapping[str, str]) -> dict[str, str]:
        """Where the slots of moved variables go, so that they stay named after them."""
        return {
            slot.before + source + slot.after: slot.before + target + slot.after
            for source, target in moves.items()
            for slot in self._slots.get(source, ())
        }

    def weight_of(self, average: str) -> str | None:
        """The tensor that one of role `ema` is the average of, if its name tells."""
        if slot := self._slot(average):
            return slot.variable
        scope = role_names.averaged_model(average)
        if scope is None:
            return None
        inner = average[len(scope) + 1 :]
        for name in (inner, inner.removeprefix("module/")):
            found = self._by_inner_name.get(name.replace("/", ""), ())
            if alike := [path for path in found if self._tensors[path].shape == self._tensors[average].shape]:
                # Of a GAN's `g` and `d`, `g_ema` averages the first.
                named = [path for path in alike if scope.startswith(path.partition("/")[0] + "_")]
                return (named or alike)[0] if len(named or alike) == 1 else None
        return None

    def _own_role(self, path: str) -> Role:
        if path not in self._known:
            origin = self._workspace.origin_of(path)
            role = None if origin is None else self._workspace.checkpoint.role(origin)
            self._known[path] = role or self._role_by_name(path, origin)
        return self._known[path]

    def _role_by_name(self, path: str, origin: str | None) -> Role:
        key = "" if origin is None else self._workspace.checkpoint.tensors[origin].key or ""
        is_in_model = key.endswith(_GRAPH_VARIABLE) and not path.endswith(_GRAPH_VARIABLE)
        role = role_names.role_by_name(path, self._tensors[path], is_in_model)
        if role == "optimizer" and origin is not None and self._workspace.checkpoint.is_in_model(origin):
            return "weight"
        if role == "weight" and parent(path) in self._tensors:
            if role_names.is_plain_average(leaf(path)):
                return "ema"
            if role_names.is_plain_slot(leaf(path)):
                return "optimizer"
        return role

    def _is_variable(self, path: str) -> bool:
        return path in self._tensors and self._own_role(path) not in ("optimizer", "ema")

    def _slot(self, path: str) -> _Slot | None:
        if self._is_variable(path):
            return None
        return next((slot for slot in _readings(path) if self._is_variable(slot.variable)), None)

    @cached_property
    def _slots(self) -> dict[str, list[_Slot]]:
        slots: dict[str, list[_Slot]] = {}
        for slot in filter(None, map(self._slot, self._tensors)):
            slots.setdefault(slot.variable, []).append(slot)
        return slots

    @cached_property
    def _has_plain_model(self) -> bool:
        """Where only the averaged model was published, it is the model."""
        return any(
            not role_names.averaged_model(path)
            and not self._workspace.checkpoint.role(path)
            and role_names.role_by_name(path, tensor) == "weight"
            for path, tensor in self._workspace.checkpoint.tensors.items()
        )

    @cached_property
    def _by_inner_name(self) -> dict[str, list[str]]:
        """Variables by their paths less up to two outer scopes, run together as Lightning's averages are."""
        found: dict[str, list[str]] = {}
        for path in self._tensors:
            if self._is_variable(path) and not role_names.averaged_model(path):
                names = path.split("/")
                for start in range(min(3, len(names))):
                    found.setdefault("".join(names[start:]), []).append(path)
        return found


def _readings(path: str) -> Iterator[_Slot]:
    """The ways in which a path could name a slot, the likeliest first."""
    variable, marker, rest = path.partition(f"/{role_names.GRAPH_SLOTS}/")
    if marker:
        yield _Slot("", variable, marker + rest)
        return
    if beside := role_names.MESH_SLOT.fullmatch(path):
        yield _Slot("", beside[1], beside[2])
    # A partitioned variable's slot is further down: `w/part_0/Adam`.
    yield from (_Slot("", scope, path[len(scope) :]) for scope in ancestors(path))
    names = path.split("/")
    for start in range(1, len(names) - 1):
        yield _Slot("/".join(names[:start]) + "/", "/".join(names[start:-1]), "/" + names[-1])


def select(workspace: Workspace, pattern: str | None = None, roles: Collection[str] = ()) -> list[str]:
    """The paths that match the pattern, if given, and have one of the roles, if given. Matching none is an error."""
    if unknown := [role for role in roles if role not in ROLES]:
        raise UsageError(f"{unknown[0]} is not a role. Use one of: {', '.join(ROLES)}")
    paths = workspace.select(None if pattern == "/" else pattern)
    if not roles:
        return paths
    role_of = Roles(workspace).of
    if chosen := [path for path in paths if role_of(path) in roles]:
        return chosen
    present = [role for role in ROLES if role in map(role_of, paths)]
    way_out = f". The roles there are: {', '.join(present)}" if present else ""
    raise NoSuchTensor(f"{pattern or workspace.location.name}: no tensor has the role {' or '.join(roles)}{way_out}")


def left_out_by_role(workspace: Workspace, pattern: str | None, roles: Collection[str]) -> list[str]:
    """A note for each role that `select` passes over. Roles are partly guessed, so a copy must say what it lacks."""
    if not roles:
        return []
    role_of, found = Roles(workspace).of, dict[Role, list[str]]()
    for path in sorted(select(workspace, pattern), key=natural_order):
        found.setdefault(role_of(path), []).append(path)
    return [
        f"left out {counted(len(found[role]), 'tensor')} of the role {role}: {some(found[role])}"
        for role in ROLES
        if role in found and role not in roles
    ]
