"""What must follow when a tensor moves or goes: its optimizer state, the items that name it, and its nesting.

PyTorch names optimizer state after its parameter, without the scope that the model was saved under:

    model.fc.weight                    the weight
    optim.state.fc.weight.exp_avg      its state
    optim.param_groups.0.params        an item that lists "fc.weight"
    optim.param_groups.fc.weight.lr    or, where the optimizer was flattened, an item for each setting
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from ckptfs.formats.dcp.index import Nesting
from ckptfs.formats.pytorch.bundles import EXTRA_STATE
from ckptfs.formats.pytorch.modules import removal_warning, unnumbered
from ckptfs.formats.roles import Role, Structure
from ckptfs.messages import Message, phrase
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.changes import Change, apply
from ckptfs.tensors.paths import Naming
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import some

_OF_PARAMETER = lazy_regex(r"((?:.*?\.)??)(state|param_groups)\.(.+)(\.[^.]+)", re.DOTALL)
_GROUPS = lazy_regex(r"((?:.*?\.)??)param_groups(?:\..*)?", re.DOTALL)
_OPTIMIZER = lazy_regex(r"(?<![a-z])opt(?:im\w*)?\.\Z", re.IGNORECASE)
_AVERAGED = lazy_regex(r"(?<![a-z])(?:ema|swa|teacher)(?![a-z])", re.IGNORECASE)

# From a key to its new one, or to None if it goes.
Moves = Mapping[str, str | None]


class _Slot(NamedTuple):
    """The key of a value that an optimizer keeps for one parameter, taken apart."""

    optimizer: str
    part: str
    parameter: str
    ending: str


class _Fate(NamedTuple):
    scope: str
    # The scope that each of its tensors goes to, or None if one is renamed otherwise. Removed ones have none.
    targets: set[str | None]


def is_extra_state(key: str) -> bool:
    """A dict is saved as its entries, so the key may go on."""
    return EXTRA_STATE in key.split(".")


def _module_of(key: str) -> str:
    """The scope that extra state is in."""
    return key.partition(EXTRA_STATE)[0]


def _following(fates: Mapping[str, _Fate]) -> dict[str, str]:
    whole = ((key, scope, next(iter(targets))) for key, (scope, targets) in fates.items() if len(targets) == 1)
    return {key: f"{target}{key[len(scope) :]}" for key, scope, target in whole if target not in (None, scope)}


def _scopes(key: str) -> Iterator[str]:
    """Each start of `key` that ends in a dot, the longest first, and then the empty one."""
    end = len(key)
    while (end := key.rfind(".", 0, end)) >= 0:
        yield key[: end + 1]
    yield ""


class Optimizers(Structure):
    def __init__(self, naming: Naming, tensors: Mapping[str, Tensor], items: Collection[str]) -> None:
        """`tensors` are by key, and `items` are the other keys."""
        self._naming, self._tensors, self._items = naming, tensors, items

    @cached_property
    def has_extra_state(self) -> bool:
        return any(map(is_extra_state, self._items))

    @cached_property
    def _slots(self) -> dict[str, _Slot]:
        with_groups = {match[1] for match in map(_GROUPS.fullmatch, self._items) if match}
        keys = (key for key in (*self._tensors, *self._items) if "state." in key or "param_groups." in key)
        matches = filter(None, map(_OF_PARAMETER.fullmatch, keys))
        return {m[0]: _Slot(*m.groups()) for m in matches if m[1] in with_groups or _OPTIMIZER.search(m[1])}

    @cached_property
    def _models(self) -> dict[str, str]:
        """For each optimizer, the scope that has the most of its parameters, unless two have as many."""
        users: dict[str, set[str]] = {}
        for slot in self._slots.values():
            users.setdefault(slot.parameter, set()).add(slot.optimizer)
        counts: dict[str, Counter[str]] = {}
        for key in self._tensors.keys() - self._slots.keys() if users else ():
            for scope in _scopes(key):
                for optimizer in () if _AVERAGED.search(scope) else users.get(key[len(scope) :], ()):
                    counts.setdefault(optimizer, Counter())[scope] += 1
        ranked = {optimizer: [*count.most_common(2), ("", 0)] for optimizer, count in counts.items()}
        return {optimizer: best[0][0] for optimizer, best in ranked.items() if best[0][1] > best[1][1]}

    @cached_property
    def _weights(self) -> dict[str, str]:
        """The key of each slot's weight."""
        known = ((key, slot) for key, slot in self._slots.items() if slot.optimizer in self._models)
        named = ((key, self._models[slot.optimizer] + slot.parameter) for key, slot in known)
        return {key: weight for key, weight in named if weight in self._tensors}

    def role(self, path: str) -> Role | None:
        slot = self._slots.get(self._naming.key_of(path)) if self._slots else None
        return None if slot is None else "optimizer" if slot.part == "state" else "other"

    def owners(self) -> dict[str, str]:
        path_of = self._naming.path_of
        return {path_of(key): path_of(weight) for key, weight in self._weights.items() if key in self._tensors}

    def moves(self, changes: Sequence[Change]) -> Moves:
        """Where the changes take tensors. A swap or a shift of names shows only in whose values they have."""
        key_of = self._naming.key_of
        moves: dict[str, str | None] = {}
        arrivals: dict[str, str] = {}
        for change in changes:
            if change.origin is not None and change.op != "modified":
                moves[key_of(change.origin)] = key_of(change.path) if change.value else None
            if change.op != "renamed" and (source := self._source(change.value)) not in (None, key_of(change.path)):
                arrivals[key_of(change.path)] = source or ""
        vacated = {key for key, new in moves.items() if new is None} | arrivals.keys()
        shifted = {source: key for key, source in reversed(arrivals.items()) if source in vacated}
        return moves | {key: None for key in shifted.values() if key in self._tensors and key not in moves} | shifted

    def copies(self, changes: Sequence[Change]) -> list[Moves]:
        """Where tensors are copied to, besides where they move: the first copy of each, the second, and so on."""
        moves, targets = self.moves(changes), dict[str, list[str]]()
        for change in changes:
            key = self._naming.key_of(change.path)
            if (source := self._source(change.value)) is not None and key != moves.get(source, source):
                targets.setdefault(source, []).append(key)
        most = max(map(len, targets.values()), default=0)
        return [{source: keys[n] for source, keys in targets.items() if n < len(keys)} for n in range(most)]

    def _source(self, value: Tensor | None) -> str | None:
        return value.key if value and value.key is not None and self._tensors.get(value.key) is value else None

    def _new_name(self, optimizer: str, parameter: str, moves: Moves) -> str | None:
        """What the optimizer calls a parameter after the moves. Out of the model's scope, it is called the same."""
        scope = self._models.get(optimizer)
        if scope is None or (new := moves.get(scope + parameter, scope + parameter)) is None:
            return parameter if scope is None else None
        return new[len(scope) :] if new.startswith(scope) else parameter

    def _slot_moves(self, keys: Collection[str], moves: Moves) -> dict[str, str | None]:
        found = {}
        for key, weight in self._weights.items():
            if weight in moves and key in keys:
                optimizer, part, parameter, ending = self._slots[key]
                if (name := self._new_name(optimizer, parameter, moves)) != parameter:
                    found[key] = None if name is None else f"{optimizer}{part}.{name}{ending}"
        return found

    def followed(self, changes: Sequence[Change]) -> tuple[list[Change], list[str]]:
        """The changes with those of the state that was not moved by hand, and refusals."""
        moves, path_of = self.moves(changes) if self._weights else {}, self._naming.path_of
        slot_moves = self._slot_moves(self._tensors.keys() - moves.keys(), moves) if moves else {}
        if not slot_moves:
            return list(changes), []
        before = {path_of(key): value for key, value in self._tensors.items()}
        after = apply(before, changes)
        # Among equal values, such as each parameter's `step`, a shift of names shows only in part. So state that has
        # arrived already is left alone, and a name whose weight is still there is not left without state.
        sources = {
            path_of(new): path_of(key)
            for key, new in slot_moves.items()
            if new is not None and after.get(path_of(new)) is not after[path_of(key)]
        }
        values = {path_of(key): after[path_of(key)] for key in slot_moves}
        leaving = {path_of(key) for key in slot_moves if path_of(self._weights[key]) not in after}
        leaving |= values.keys() & sources.keys()
        if taken := sorted(sources.keys() & after.keys() - leaving):
            cause = "is in the way of the optimizer state that follows its weight there"
            return list(changes), [Message(some(taken), cause, "Move or remove it")]
        # A name that the user has freed can be taken, as a new value for it.
        result = [
            Change("added", change.path, None, change.value) if change.origin in sources else change
            for change in changes
            if change.path not in leaving and change.path not in sources
        ]
        notes, gone = (
            ("follows its weight",),
            dict.fromkeys(path for path in values if path in leaving and path not in sources),
        )
        for path, source in sources.items():
            if path in before:
                result.append(Change("modified", path, path, values[source], notes))
            elif source in gone:
                del gone[source]
                result.append(Change("renamed", path, source, values[source], notes))
            else:
                result.append(Change("added", path, None, values[source], notes))
        return result + [Change("deleted", path, path, None, notes) for path in gone], []

    def warnings(self, changes: Sequence[Change]) -> list[str]:
        """Of weights that may have optimizer state which keeps their old names."""
        if not (self._slots and (moves := self.moves(changes))):
            return []
        left = self._tensors.keys() - moves.keys() - self._slot_moves(self._tensors, moves).keys()
        staying, stranded = {slot.parameter for key, slot in self._slots.items() if key in left}, []
        for key, new in moves.items():
            name = next((key[len(scope) :] for scope in _scopes(key) if key[len(scope) :] in staying), None)
            if new and name and key not in self._slots and not f".{new}".endswith(f".{name}"):
                stranded.append(key)
        if not stranded:
            return []
        return [f"{some(stranded)}: optimizer state keeps the old name, so move that too if training is to resume"]

    def item_moves(self, changes: Sequence[Change]) -> Moves:
        """An item follows its parameter, or else the nearest scope that has tensors, if that moves as a whole.

        Extra state goes with the last of its module's tensors.
        """
        moves = self.moves(changes)
        fates = self._fates(self._with_new_values(changes, moves))
        gone = dict.fromkeys(self._orphaned(changes, fates))
        return {**gone, **_following(fates), **self._slot_moves(self._items, moves)}

    def item_copies(self, changes: Sequence[Change]) -> Iterator[Moves]:
        for copied in self.copies(changes):
            yield {**_following(self._fates(copied)), **self._slot_moves(self._items, copied)}

    def extra_state_warnings(self, changes: Sequence[Change], items: Collection[str]) -> Iterator[str]:
        """`items` are the keys that those will have."""
        if not self.has_extra_state:
            return
        fates = self._fates(self._with_new_values(changes, self.moves(changes)))
        fates = {key: fate for key, fate in fates.items() if is_extra_state(key)}
        if gone := self._orphaned(changes, fates):
            yield removal_warning(gone)
        if split := [key for key, (scope, targets) in fates.items() if len(targets) > 1 and targets - {None, scope}]:
            cause = "will not go to the module that gets only some of its own module's tensors"
            yield Message(some(split), cause, "If it should, make this edit in PyTorch")
        if missing := self._lacking(changes, items):
            cause = "other layers have this, and this one will not, so a load would fail"
            yield Message(some(missing), cause, phrase("Commit after `layers`, and then edit the copy"))

    def _lacking(self, changes: Sequence[Change], items: Collection[str]) -> list[str]:
        """The extra state that new layers will be without, as a copy is once it has been edited."""
        before, after = (set(map(_module_of, filter(is_extra_state, keys))) for keys in (self._items, items))
        usual, key_of = {unnumbered(module) for module in after}, self._naming.key_of
        arriving = (c.path for c in changes if c.op == "added" or (c.op == "modified" and not c.moved_from))
        bare = {scope for path in arriving for scope in _scopes(key_of(path))} - after
        if not (bare := {scope for scope in bare if unnumbered(scope) in usual}):
            return []
        never_had = {scope for key in self._tensors for scope in _scopes(key) if scope in bare} - before
        return [module + EXTRA_STATE for module in sorted(bare - never_had)]

    def _orphaned(self, changes: Sequence[Change], fates: Mapping[str, _Fate]) -> list[str]:
        """The extra state of modules whose tensors are all removed, and that get no others."""
        if not (keys := [key for key, fate in fates.items() if not fate.targets and is_extra_state(key)]):
            return []
        key_of = self._naming.key_of
        after = self._tensors.keys() - {key_of(change.origin) for change in changes if change.origin is not None}
        after.update(key_of(change.path) for change in changes if change.value)
        filled = {scope for key in after for scope in _scopes(key)}
        return [key for key in keys if _module_of(fates[key].scope) not in filled]

    def _with_new_values(self, changes: Sequence[Change], moves: Moves) -> Moves:
        """With the moves that values do not show, as after a cast."""
        key_of = self._naming.key_of
        more = {key_of(c.moved_from): key_of(c.path) for c in reversed(changes) if c.moved_from}
        more = {old: new for old, new in more.items() if old in self._tensors and moves.get(old) is None}
        return {**dict.fromkeys(more.values()), **moves, **more} if more else moves

    def _fates(self, moves: Moves) -> dict[str, _Fate]:
        """Of the nearest scope that has tensors, for each item that is in one."""
        if not (moves and self._items):
            return {}
        targets: dict[str, set[str | None]] = {}
        wanted = {scope for key in self._items for scope in _scopes(key)}
        for key in self._tensors:
            new, end = moves.get(key, key), 0
            while (end := key.find(".", end) + 1) and (scope := key[:end]) in wanted:
                rest, found = key[end:], targets.setdefault(scope, set())
                if new is not None:
                    found.add(new[: -len(rest) or None] if f".{new}".endswith(f".{rest}") else None)
        nearest = ((key, next(filter(targets.__contains__, _scopes(key)), "")) for key in self._items)
        return {key: _Fate(scope, targets[scope]) for key, scope in nearest if scope}

    def lists_of_parameters(self, changes: Sequence[Change]) -> Iterator[tuple[str, dict[str, list[str]]]]:
        """The items that may list parameters whose names change, each with the names that take the place of those."""
        if not self._models:
            return
        moves, copies = self.moves(changes), self.copies(changes)
        # A copy of a weight is a parameter if it comes with state. A name that stays is listed already.
        arrived = (_OF_PARAMETER.fullmatch(self._naming.key_of(change.path)) for change in changes if change.value)
        with_state = {(match[1], match[3]) for match in arrived if match}
        staying = self._tensors.keys() - moves.keys()
        for key in self._items if moves or copies else ():
            match = _GROUPS.fullmatch(key)
            if not (match and match[1] in self._models and key.endswith(("param_groups", ".params"))):
                continue
            optimizer, scope = match[1], self._models[match[1]]
            moved = (old[len(scope) :] for old in moves if old.startswith(scope))
            names = {name: list(filter(None, [self._new_name(optimizer, name, moves)])) for name in moved}
            for old, new in (pair for copied in copies for pair in copied.items()):
                if new and new not in staying and old.startswith(scope) and new.startswith(scope):
                    name, copy = old[len(scope) :], new[len(scope) :]
                    if (optimizer, copy) in with_state:
                        names.setdefault(name, [name]).append(copy)
            if names:
                yield key, names


def renested(old: Mapping[str, Nesting], origins: Mapping[str, str | None]) -> dict[str, Nesting]:
    """The path of each key in the nested state dict. `origins` has the old key that each comes from, if any."""
    # The path of each container by its scope, and whether it is a list.
    containers: dict[str, tuple[Nesting, bool]] = {"": ((), False)}

    registered: set[Nesting] = set()

    def register(path: Nesting) -> Nesting:
        # What is above a container that is known is known too.
        first = len(path)
        while first > 1 and path[: first - 1] not in registered:
            first -= 1
        scope = "".join([f"{part}." for part in path[: first - 1]]) if first < len(path) else ""
        for depth in range(first, len(path)):
            scope += f"{path[depth - 1]}."
            registered.add(container := path[:depth])
            containers.setdefault(scope, (container, type(path[depth]) is int))
        return path

    if all(len(path) == 1 for path in old.values()):  # a flat state dict, and so it stays
        return {key: old.get(key) or (key,) for key in origins}
    for path in old.values():
        register(path)
    new = {
        key: old.get(key) or register(_nested(key, old.get(origin or "", ()), containers))
        for key, origin in origins.items()
    }
    # A value cannot be a container too. A flat key always fits.
    while True:
        if (leaves := set(new.values())).isdisjoint(registered):
            return new
        clashing = [key for key, path in new.items() if any(path[:n] in leaves for n in range(1, len(path)))]
        if not clashing:
            return new
        new |= {key: (key,) for key in clashing}


def _nested(key: str, like: Nesting, containers: Mapping[str, tuple[Nesting, bool]]) -> Nesting:
    """In the innermost container that fits, and as deep as `like`, so far as it ends in the same way."""
    for scope in filter(containers.__contains__, _scopes(key)):
        (path, is_list), rest = containers[scope], key[len(scope) :]
        if not is_list:
            break
        first, dot, rest = rest.partition(".")
        if re.fullmatch("0|[1-9][0-9]{0,5}", first):
            path = (*path, int(first))
            if not dot:
                return path
            break
    tail: Nesting = ()
    for part in reversed(like[len(path) + 1 :]):
        if not rest.endswith(f".{part}"):
            break
        rest, tail = rest.removesuffix(f".{part}"), (part, *tail)
    return (*path, rest, *tail)
