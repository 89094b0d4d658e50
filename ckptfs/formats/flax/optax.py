"""The state of optax, which repeats the parameters' tree: `opt_state/0/mu/fc/kernel` is for `params/fc/kernel`."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from ckptfs.formats.optimizer_state import ACCUMULATOR, UNKNOWN, Part
from ckptfs.formats.roles import Role, Structure
from ckptfs.messages import Message
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.changes import Change
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import some

# Under a plainer name, only the numbers of a chain of transformations tell that it is the state itself.
_STATE = lazy_regex(
    r"(?:.*?/)?(?:\w+_)?(?:opt_states?|optimizer_states?|param_states|optim(?:izer)?(?=/[0-9]+/))(?:/|\Z)"
)
# flax.optim and NNX keep the model inside the optimizer.
_MODEL = lazy_regex(r"(?:.*/)?_?optimizer/(?:target|model)/")
_RANDOM = lazy_regex(r"(?:.*/)?(?:\w+_)?(?:rngs?|prng_key|rng_key)(?:/|\Z)")
_STATISTICS = lazy_regex(r"(?:.*/)?batch_stats(?=/)")
_FROM_ZERO = {"mu", "nu", "count", "trace", "v", "v_row", "v_col", "e_g", "e_x", "acc_grads", "mini_step"}
_FROM_ZERO |= {"gradient_step", "notfinite_count", "total_notfinite", "grad_ema", "grad_sq_ema", "momentum"}


def _state_in(path: str) -> re.Match[str] | None:
    """The start of a path that is optimizer state. Most paths are told from those far faster than `_STATE` can."""
    return _STATE.match(path) if "opt" in path or "param_states" in path else None


def _is_moved(change: Change) -> bool:
    """Whether it is more than a new value."""
    return change.op != "modified" or bool(change.moved_from or change.moved_to)


class OptaxStructure(Structure):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def role(self, path: str) -> Role | None:
        if _state_in(path):
            return "optimizer"
        return "other" if "rng" in path and _RANDOM.match(path) else None

    def is_in_model(self, path: str) -> bool:
        return bool(_MODEL.match(path))

    def untrained(self) -> set[str]:
        return {match[0] for match in map(_STATISTICS.match, self._tensors) if match}

    def optimizer_state(self) -> Mapping[str, Part]:
        parts = {}
        for path in self._tensors:
            if match := _state_in(path):
                inner = path.removesuffix("/" + self._slots[path][1]) if path in self._slots else path
                names = [name for name in inner[match.end() :].split("/") if name != "value"] or [UNKNOWN]
                name = ACCUMULATOR if names[-1] == "sum_of_squares" else names[-1]
                name = UNKNOWN if name.isdigit() else name
                parts[path] = Part(name, 0.0 if name in _FROM_ZERO else None, is_setting="hyperparams" in names)
        return parts

    @cached_property
    def _slots(self) -> dict[str, tuple[list[str], str]]:
        """For each piece of state, the weights whose paths end most like its own, and that ending."""
        if not any(map(_state_in, self._tensors)):
            return {}
        endings: dict[str, list[str]] = {}
        for path in self._tensors:
            if not self.role(path) and not _STATISTICS.match(path):
                names = path.split("/")
                for start in range(min(len(names), 4)):
                    endings.setdefault("/".join(names[start:]), []).append(path)
        slots = {}
        for path in self._tensors:
            if match := _state_in(path):
                names = path[match.end() :].split("/")
                tails = ("/".join(names[start:]) for start in range(1, len(names)))
                ending = next((tail for tail in tails if tail in endings and tail != "value"), None)
                if ending and not ending.isdigit() and ending.removesuffix("/value") != "count":
                    slots[path] = endings[ending], ending
        return slots

    def state_outside(self, scope: str) -> dict[str, str]:
        """For each weight within `scope` that has state elsewhere, one piece of that. Keys are relative to `scope`."""
        inside = scope + "/"
        pairs = ((weight, path) for path, (weights, _) in self._slots.items() for weight in weights)
        return {
            w.removeprefix(inside): path for w, path in pairs if w.startswith(inside) and not path.startswith(inside)
        }

    def unfollowed(self, changes: Sequence[Change], trained: Collection[str]) -> list[str]:
        """The paths of the changes that state kept in another checkpoint, for the weights `trained`, would not fit."""
        return [
            change.origin or change.path
            for change in changes
            if (change.origin is None and not self.role(change.path) and not _STATISTICS.match(change.path))
            or (change.origin in trained and self._alters_layout(change))
        ]

    def _alters_layout(self, change: Change) -> bool:
        return _is_moved(change) or not change.value or change.value.shape != self._tensors[change.path].shape

    def with_followers(self, changes: Sequence[Change]) -> tuple[list[Change], list[str]]:
        """`changes`, with the state of each moved or removed weight going the same way. Also returns warnings."""
        if not self._slots:
            return sorted(changes, key=lambda change: change.origin is None), []
        by_origin = {change.origin: change for change in changes if change.origin is not None}
        taken = {*self._tensors, *(change.path for change in changes)}
        shifted, unsure = self._shifted(by_origin, taken)
        by_origin |= {change.origin: change for change in shifted if change.origin is not None}
        taken.update(change.path for change in shifted)
        misfits = []
        for path, (weights, ending) in self._slots.items() if changes else ():
            weight, own = next(filter(by_origin.__contains__, weights), None), by_origin.get(path)
            if weight is None or (own and own.op != "modified"):
                continue
            change, state = by_origin[weight], own.value if own and own.value else self._tensors[path]
            if change.value and change.value.shape != state.shape == self._tensors[weight].shape:
                misfits.append(path)
            outer = weight.removesuffix(ending)
            is_outside = not change.path.startswith(outer)
            # State does not repeat the scopes above the parameters, so those may have any name.
            if change.op == "modified" or (is_outside and f"/{change.path}".endswith(f"/{ending}")):
                continue
            target, notes = path.removesuffix(ending) + change.path.removeprefix(outer), (f"follows {weight}",)
            if len(weights) > 1 or (change.value and (target in taken or is_outside)):
                unsure.append(path)
            elif change.value:
                by_origin[path] = Change("renamed", target, path, state, notes)
                taken.add(target)
            else:
                by_origin[path] = Change("deleted", path, path, None, notes)
        added = [change for change in (*changes, *shifted) if change.origin is None]
        doubts = {
            "this optimizer state cannot follow its weight, and stays": unsure,
            "this optimizer state keeps its weight's old shape": misfits,
            "has no optimizer state": self._without_state([change.path for change in added]),
        }
        way_out = "To resume training, edit the state too"
        warnings: list[str] = [Message(some(paths), cause, way_out) for cause, paths in doubts.items() if paths]
        return [*by_origin.values(), *added], warnings

    def _shifted(self, by_origin: Mapping[str, Change], taken: set[str]) -> tuple[list[Change], list[str]]:
        """The changes of state where a weight takes another's name, as when layers move up. Also state that cannot."""
        shifted, unsure = [], []
        for path, (weights, ending) in self._slots.items() if by_origin else ():
            change, own = next(filter(None, map(by_origin.get, weights)), None), by_origin.get(path)
            if change is None or change.op != "modified" or (own and _is_moved(own)):
                continue
            outer, kind = change.path.removesuffix(ending), path.removesuffix(ending)
            new = change.moved_to if len(weights) == 1 else None
            if new and new.startswith(outer) and (target := kind + new.removeprefix(outer)) not in taken:
                value = own.value if own else self._tensors[path]
                shifted.append(Change("added", target, None, value, (f"follows {change.path}",)))
            if (old := change.moved_from) is None:
                continue
            theirs = by_origin.get(source := kind + old.removeprefix(outer))
            if theirs and theirs.moved_to == path:
                continue  # it was moved, onto equal values
            if len(weights) > 1 or source not in self._slots or (theirs and _is_moved(theirs)):
                unsure += [] if own else [path]
            else:
                value = theirs.value if theirs else self._tensors[source]
                shifted.append(Change("modified", path, path, value, (f"follows {old}",), source))
        return shifted, unsure

    def _without_state(self, added: Sequence[str]) -> list[str]:
        """Those of the new paths that are among trained parameters, unless state is added too."""
        if not added or any(map(_state_in, added)):
            return []
        scopes = {weights[0].removesuffix(ending) for weights, ending in self._slots.values()} - {""}
        return [path for path in added if path.startswith(tuple(scopes))]
