"""What each staged tensor is for, and which variable a slot or an average belongs to."""

from collections.abc import Mapping
from functools import cached_property
from typing import get_args

from ckptfs.formats.role_names import (
    Slot,
    averaged_model,
    is_plain_average,
    is_plain_slot,
    is_trained,
    possible_slots,
    possible_state,
    role_by_name,
)
from ckptfs.formats.roles import Role
from ckptfs.tensors.paths import ancestors, leaf, parent
from ckptfs.workspace import Workspace

ROLES: tuple[Role, ...] = get_args(Role)
_STATE = ("optimizer", "ema")


class Roles:
    """Of the staged state. It remembers what it finds, so make a new one after an edit."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._tensors = workspace, workspace.tensors
        self._known: dict[str, Role] = {}

    def of(self, path: str) -> Role:
        """By the checkpoint's structure where that tells, else by the name."""
        role = self._own_role(path)
        return "ema" if role == "weight" and averaged_model(path) and self._has_plain_model else role

    def is_trainable(self, path: str) -> bool:
        """Whether it is a weight that an optimizer would change."""
        origin = self._workspace.origin_of(path) or path
        if self.of(path) != "weight" or not self._untrained.isdisjoint((origin, *ancestors(origin))):
            return False
        return is_trained(self._tensors[path], path, self._names.get(origin))

    @cached_property
    def _names(self) -> Mapping[str, str]:
        return self._workspace.checkpoint.structure.names()

    @cached_property
    def _untrained(self) -> set[str]:
        return self._workspace.checkpoint.structure.untrained()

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
        scope = averaged_model(average)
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
            role = None if origin is None else self._workspace.checkpoint.structure.role(origin)
            self._known[path] = role or self._role_by_name(path, origin)
        return self._known[path]

    def _role_by_name(self, path: str, origin: str | None) -> Role:
        role = role_by_name(path, self._tensors[path])
        if role == "optimizer" and origin is not None and self._workspace.checkpoint.structure.is_in_model(origin):
            role = role_by_name(path, self._tensors[path], is_in_model=True)
        if role == "weight" and parent(path) in self._tensors:
            if is_plain_average(leaf(path)):
                return "ema"
            if is_plain_slot(leaf(path)):
                return "optimizer"
        return role

    def _is_variable(self, path: str) -> bool:
        return path in self._tensors and self._own_role(path) not in _STATE

    def _slot(self, path: str) -> Slot | None:
        if self._is_variable(path):
            return None
        return next((slot for slot in possible_slots(path) if self._is_variable(slot.variable)), None)

    @cached_property
    def _slots(self) -> dict[str, list[Slot]]:
        slots: dict[str, list[Slot]] = {}
        checkpoint, origin_of, paths = self._workspace.checkpoint, self._workspace.origin_of, list(self._tensors)
        state, role = list(possible_state(paths)), checkpoint.structure.role
        if stored := {path for path in checkpoint.tensors if role(path) in _STATE}:
            named = set(state)
            state = [path for path in paths if path in named or origin_of(path) in stored]
        for slot in filter(None, map(self._slot, state)):
            slots.setdefault(slot.variable, []).append(slot)
        return slots

    @cached_property
    def _has_plain_model(self) -> bool:
        """Where only the averaged model was published, it is the model."""
        return any(
            not averaged_model(path)
            and not self._workspace.checkpoint.structure.role(path)
            and role_by_name(path, tensor) == "weight"
            for path, tensor in self._workspace.checkpoint.tensors.items()
        )

    @cached_property
    def _by_inner_name(self) -> dict[str, list[str]]:
        """Variables by their paths less up to two outer scopes, run together as Lightning's averages are."""
        found: dict[str, list[str]] = {}
        for path in self._tensors:
            if self._is_variable(path) and not averaged_model(path):
                names = path.split("/")
                for start in range(min(3, len(names))):
                    found.setdefault("".join(names[start:]), []).append(path)
        return found


def owners(workspace: Workspace) -> dict[str, str]:
    """As `Structure.owners`, by the paths that the tensors are staged at."""
    if not (stored := workspace.checkpoint.structure.owners()):
        return {}
    now = {workspace.origin_of(path): path for path in workspace.tensors}
    return {now[state]: now[variable] for state, variable in stored.items() if state in now and variable in now}
