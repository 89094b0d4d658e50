"""A JAX tree of dicts and lists, held flat, and what it becomes when its tensors are moved, added or removed."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any, Generic, Literal, TypeVar

from ckptfs.errors import Refused
from ckptfs.formats import metadata
from ckptfs.formats.metadata import REMOVED, list_index
from ckptfs.messages import Message, phrase
from ckptfs.storage import Source
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import Naming, unusual
from ckptfs.tensors.tensor import Tensor

Keys = tuple[str, ...]
# A list, or a dict whose keys are integers. Any other scope is a dict of names.
Container = Literal["list", "numbered"]

DEPTH = 128
_LONGEST_GAP = 10_000


# Never changed once it is in a tree, but not frozen: one is made for every tensor, which would take far longer.
@dataclass(eq=False, slots=True)
class Leaf:
    """A tensor, or else a plain `value`. None and empty containers are plain values."""

    tensor: Tensor | None = None
    value: Any = None
    # Its bytes in a msgpack file, if it is stored there.
    packed: Source | None = None

    @property
    def is_empty(self) -> bool:
        return self.tensor is None and self.value in (None, {}, [])


L = TypeVar("L", bound=Leaf)


@dataclass
class PyTree(Generic[L]):
    leaves: dict[Keys, L] = field(default_factory=dict)
    containers: dict[Keys, Container] = field(default_factory=dict)

    def tensors(self, naming: Naming) -> dict[str, Tensor]:
        paths = list(map("/".join, self.leaves))
        if unusual(paths) or sum(map(len, self.leaves)) != len(paths) + sum(path.count("/") for path in paths):
            paths = [naming.path(keys) if leaf.tensor else "" for keys, leaf in self.leaves.items()]
        found = ((path, leaf.tensor) for path, leaf in zip(paths, self.leaves.values(), strict=True) if leaf.tensor)
        return {tensor.key if path == tensor.key else path: tensor for path, tensor in found}  # one string for both

    def values(self) -> dict[str, Any]:
        """The leaves that are not tensors, as metadata."""
        return {metadata.path_of(keys): leaf.value for keys, leaf in self.leaves.items() if not leaf.tensor}

    def plain_values(self, naming: Naming) -> dict[str, object]:
        """By path, the leaves that are neither tensors nor empty."""
        return {
            naming.path(keys): leaf.value for keys, leaf in self.leaves.items() if not (leaf.tensor or leaf.is_empty)
        }

    def with_values(self, changes: Mapping[str, Any], make: Callable[[Keys, Any], L]) -> "PyTree[L]":
        leaves = dict(self.leaves)
        for path, value in changes.items():
            keys = tuple(metadata.keys_of(path))
            if keys in leaves and leaves[keys].tensor:
                raise Refused(path, "is a tensor", phrase("Change it with: `set`"))
            if value is REMOVED:
                leaves.pop(keys, None)
            else:
                leaves[keys] = make(keys, value)
        return PyTree(leaves, self.containers)

    def lists(self) -> set[Keys]:
        return {keys for keys, kind in self.containers.items() if kind == "list"}

    def in_order(self) -> dict[Keys, L]:
        """The leaves, such that the items of each list first appear in order."""
        lengths = dict.fromkeys(self.lists(), 0)
        for depth in set(map(len, lengths)):
            for item in dict.fromkeys(keys[: depth + 1] for keys in self.leaves if len(keys) > depth):
                if (scope := item[:-1]) in lengths:
                    if item[-1] != str(lengths[scope]):
                        return dict(_walk(self.nested()))
                    lengths[scope] += 1
        return self.leaves

    def nested(self) -> dict[str, Any]:
        """As dicts within dicts, with the items of each list in order."""
        root: dict[str, Any] = {}
        for keys, leaf in self.leaves.items():
            scope = root
            for key in keys[:-1]:
                scope = scope.setdefault(key, {})
            scope[keys[-1]] = leaf
        return self._in_order((), root) if "list" in self.containers.values() else root

    def _in_order(self, at: Keys, scope: dict[str, Any]) -> dict[str, Any]:
        keys = sorted(scope, key=int) if self.containers.get(at) == "list" else scope
        return {k: self._in_order((*at, k), scope[k]) if isinstance(scope[k], dict) else scope[k] for k in keys}


def _walk(scope: Mapping[str, Any], at: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """The leaves of `PyTree.nested`."""
    for key, item in scope.items():
        if isinstance(item, dict):
            yield from _walk(item, (*at, key))
        else:
            yield (*at, key), item


@dataclass
class Edited(Generic[L]):
    tree: PyTree[L]
    warnings: list[str]
    refusals: list[str]


class Reviewed(list[Change], Generic[L]):
    """A review's changes, with the tree that they make. A commit writes this very list, and need not edit again."""

    def __init__(self, changes: Iterable[Change], tree: PyTree[L], result: Edited[L]) -> None:
        super().__init__(changes)
        self.tree, self.result = tree, result


def edited(
    tree: PyTree[L],
    naming: Naming,
    tensors: Mapping[str, Tensor],
    changes: Sequence[Change],
    make: Callable[[Tensor | None, L | None], L],
) -> Edited[L]:
    """`tensors` are the tree's. `make` gives the leaf for a new value, like the one it replaces, or a leaf of None."""
    if isinstance(changes, Reviewed) and changes.tree is tree:
        return changes.result

    def keys_of(path: str) -> Keys:
        return tuple(map(sys.intern, naming.components(path)))

    @cache
    def origins() -> dict[Tensor, Keys]:
        return {leaf.tensor: keys for keys, leaf in tree.leaves.items() if leaf.tensor}

    def leaf_for(value: Tensor, old: L | None) -> L:
        return tree.leaves[origins()[value]] if value in origins() else make(value, old)

    by_tensor = {tensors[change.origin]: change for change in changes if change.origin is not None}
    # For each leaf in order: where it goes, or None if it is removed, and what it becomes.
    places: list[Keys | None] = list(tree.leaves)
    leaves = list(tree.leaves.values())
    for number, leaf in enumerate(leaves):
        if leaf.tensor and (change := by_tensor.get(leaf.tensor)):
            places[number] = keys_of(change.path) if change.value else None
            if change.value and change.value is not leaf.tensor:
                leaves[number] = leaf_for(change.value, leaf)
    del by_tensor  # settling needs the memory

    def moves() -> Iterator[tuple[Keys, Keys | None]]:
        return ((keys, place) for (keys, leaf), place in zip(tree.leaves.items(), places, strict=True) if leaf.tensor)

    if values := {number: keys for number, keys in enumerate(tree.leaves) if not leaves[number].tensor}:
        scopes = _scope_moves(moves(), _scopes_of(values.values()))
        for number, keys in values.items():
            places[number] = _place_of_value(keys, leaves[number], scopes)
    added = [(keys_of(change.path), change.value) for change in changes if change.origin is None and change.value]
    copies = [(origins()[value], keys) for keys, value in added if value in origins()]
    placed = [(keys, leaf) for keys, leaf in zip(places, leaves, strict=True) if keys]
    placed += [(keys, leaf_for(value, None)) for keys, value in added]
    return settled(placed, _containers_after(tree, chain(moves(), copies)), naming, make(None, None))


def _containers_after(tree: PyTree[L], moves: Iterable[tuple[Keys, Keys | None]]) -> dict[Keys, Container]:
    """A new scope is of the kind of the one that is as far above the tensor's old place."""
    containers = dict(tree.containers)
    depths = sorted(set(map(len, containers)), reverse=True)
    stored_scopes = cache(lambda: _scopes_of(tree.leaves))
    for source, target in moves if containers else ():
        if target and target != source:
            for depth in depths:
                count = len(source) - depth
                kind = tree.containers.get(source[:depth]) if depth and 0 < count < len(target) else None
                if kind and target[:-count] not in stored_scopes():
                    containers[target[:-count]] = kind
    return containers


def settled(
    placed: Sequence[tuple[Keys, L]], containers: Mapping[Keys, Container], naming: Naming, none: L
) -> Edited[L]:
    """A tree that a loader can build: no name is both a leaf and a scope, and no list has a gap."""
    result: Edited[L] = Edited(PyTree(), [], [])
    leaves, scopes = result.tree.leaves, _scopes_of(keys for keys, _ in placed)
    for keys, leaf in placed:
        is_taken = keys in scopes or keys in leaves
        if is_taken and leaf.is_empty:
            continue
        if is_taken and (keys in scopes or not leaves[keys].is_empty):
            cause = "in a JAX tree a name is one value or one scope, and this would be two"
            result.refusals.append(Message(naming.path(keys), cause, "Rename one"))
        elif len(keys) > DEPTH:
            result.refusals.append(Message(naming.path(keys), f"is nested more than {DEPTH} deep", "Rename it"))
        else:
            leaves[keys] = leaf
    children: dict[Keys, set[str]] = {}
    for keys in (*leaves, *scopes) if containers else ():
        if keys and keys[:-1] in containers:
            children.setdefault(keys[:-1], set()).add(keys[-1])
    for scope, names in sorted(children.items()):  # the order of a set would differ from run to run
        numbers = [number for name in names if (number := list_index(name)) is not None]
        is_list, shown = containers[scope] == "list", naming.path(scope) if scope else "the tree"
        if len(numbers) < len(names) or (is_list and max(numbers) - len(numbers) > _LONGEST_GAP):
            result.warnings.append(Message(shown, "was numbered, and becomes a dict with names as keys"))
            continue
        result.tree.containers[scope] = containers[scope]
        if is_list and (gaps := sorted(set(range(max(numbers))) - set(numbers))):
            leaves |= {(*scope, str(number)): none for number in gaps}
            way_out = phrase("To close the gap, move the later items, or use: `layers`")
            result.warnings.append(Message(shown, f"is a list, so its missing item {gaps[0]} becomes None", way_out))
    return result


def _scopes_of(keys: Iterable[Keys]) -> set[Keys]:
    scopes: set[Keys] = set()
    for found in keys:
        while found and (found := found[:-1]) not in scopes:
            scopes.add(found)
    return scopes


def _scope_moves(moves: Iterable[tuple[Keys, Keys | None]], wanted: Collection[Keys]) -> dict[Keys, set[Keys | None]]:
    """For each wanted scope with tensors, the scopes that they are now in. None stands for those that are removed."""
    scopes: dict[Keys, set[Keys | None]] = {}
    for source, target in moves:
        for length in range(1, len(source)):
            if source[:length] not in wanted:
                break
            rest = source[length:]
            place = target and (target[: -len(rest)] if target[-len(rest) :] == rest else source[:length])
            scopes.setdefault(source[:length], set()).add(place)
    return scopes


def _place_of_value(keys: Keys, leaf: Leaf, scopes: Mapping[Keys, set[Keys | None]]) -> Keys | None:
    """A plain value moves with the nearest scope that has tensors. An empty one, as optax leaves, also goes with it."""
    scope = next((keys[:length] for length in range(len(keys) - 1, 0, -1) if keys[:length] in scopes), None)
    if scope is None:
        return keys
    places = [place for place in scopes[scope] if place is not None]
    if not places and leaf.is_empty:
        return None
    return (*places[0], *keys[len(scope) :]) if len(places) == 1 else keys
