"""Modules of a state dict that take the place of others or are copies, as when layers are dropped, swapped or repeated.

`follow_modules` knows only a rename to a free name. Here the name was in use or the old one still is, and the tensors
mostly come as new values. The module's versions, and entries such as `_extra_state`, must come along all the same.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ckptfs.errors import CkptfsError
from ckptfs.formats.pytorch.contents import Contents
from ckptfs.formats.pytorch.drafts import VACANT, Draft, Drafts
from ckptfs.formats.pytorch.modules import all_modules, removal_warning, versions_of
from ckptfs.formats.pytorch.nodes import Value
from ckptfs.formats.pytorch.placement import Spot
from ckptfs.formats.pytorch.tree import Branch, Leaf, holds_tensors
from ckptfs.tensors.changes import Change

# The old and the new name of a module.
_Move = tuple[str, str]


class _Heir(NamedTuple):
    """A module's new and old name, and what it gets. The keys are the rest of each name, from the dot on."""

    spot: Spot
    old: str
    entries: dict[str, Value]
    versions: dict[str, Value]


class Succession:
    """It takes entries out of `drafts` at once, and `finish` puts them in. `follow_modules` goes between the two.

    `home` gives the dict that a state dict's keys will be in and their prefix there, or None to leave it alone.
    """

    def __init__(
        self, contents: Contents, drafts: Drafts, changes: Sequence[Change], home: Callable[[Branch], Spot | None]
    ) -> None:
        self.warnings: list[str] = []
        self._heirs: list[_Heir] = []
        for branch, moves in _module_moves(contents, changes).items() if contents.tree.separator == "." else ():
            draft = drafts.made.get(branch)
            if draft and draft.is_open_dict and draft.style.is_flat and (spot := home(branch)):
                state = _StateDict(contents, branch, draft, changes)
                self._take(state, state.predecessors(moves), draft, spot)

    def _take(self, state: "_StateDict", olds: dict[str, str], draft: Draft, home: Spot) -> None:
        carried, leaving, sources = set[str](), set[str](), set(olds.values())
        for new, old in olds.items():
            # A copy over a module that goes nowhere is only new values, as for a head that is tied to the embedding.
            # Between numbered layers it is what `layers` does to repeat one.
            is_copy = old not in olds and new not in sources and _under(state.after, old)
            if is_copy and _under(state.before, new) and not (old[-1:] + new[-1:]).isdigit():
                continue
            entries = {rest: draft.values[draft.by_label[old + rest]] for rest in _under(state.others, old)}
            versions = {rest: state.versions[old + rest] for rest in _under(state.modules, old)}
            if old in state.versions:
                versions[""] = state.versions[old]
            self._heirs.append(_Heir(Spot(home.draft, home.label + new), old, entries, versions))
            carried.update(old + rest for rest in entries)
            # What was never a module, such as an average of the weights, does not say that there is nothing else.
            is_whole = old in state.versions or new in sources
            leaving.update(new + rest for rest in _under(state.others, new) if is_whole or rest in entries)
            if not _under(state.after, old):
                leaving.update(old + rest for rest in entries)
        for label in leaving:
            draft.values[draft.by_label[label]] = VACANT
        if lost := sorted(leaving - carried):
            self.warnings.append(removal_warning(state.prefix + label for label in lost))

    def without_strays(self, moves: Iterable[tuple[Leaf | Branch, Spot]]) -> Iterable[tuple[Leaf | Branch, Spot]]:
        """Without those that lead into a module from elsewhere than the one that it gets its entries from."""
        olds = {heir.spot: heir.old for heir in self._heirs if heir.entries or heir.versions}

        def is_stray(origin: Leaf | Branch, spot: Spot) -> bool:
            above = (Spot(spot.draft, module) for module in all_modules([spot.label]))
            return any(up in olds and origin.label != olds[up] + spot.label[len(up.label) :] for up in above)

        return (move for move in moves if not is_stray(*move)) if olds else moves

    def finish(self) -> None:
        # For each dict, the names that it has in `_metadata`.
        names: dict[Draft, list[str]] = {}
        for (draft, module), _, entries, versions in self._heirs:
            for rest, value in entries.items():
                if draft.is_free(module + rest):
                    draft.put(module + rest, value)
            if not versions:
                continue
            if draft.metadata is None:
                draft.metadata = versions_of(draft.branch) or {}
            if draft not in names:
                names[draft] = sorted(draft.metadata)
            for rest in _under(names[draft], module):
                if rest not in versions:
                    draft.metadata.pop(module + rest, None)
            draft.metadata.update((module + rest, versions[rest]) for rest in sorted(versions))


def _module_moves(contents: Contents, changes: Sequence[Change]) -> dict[Branch, set[_Move]]:
    """The modules that tensors go from and to within one dict, unless all are renamed to names that were free."""
    moves: dict[Branch, set[_Move]] = defaultdict(set)
    with_new_values: set[Branch] = set()
    for change in changes:
        if (source := _source(contents, change)) and "." in source.label:
            key, branch = contents.tree.naming.key_of(change.path), source.parent
            if key.startswith(branch.prefix) and (move := _outermost(source.label, key[len(branch.prefix) :])):
                moves[branch].add(move)
                if not (change.op == "renamed" and source is contents.tree.leaves[change.origin or ""]):
                    with_new_values.add(branch)

    def takes_a_name(branch: Branch) -> bool:
        labels = sorted(child.label or "" for child in branch.children.values())
        return any(_under(labels, new) for _, new in moves[branch])

    return {branch: found for branch, found in moves.items() if branch in with_new_values or takes_a_name(branch)}


class _StateDict:
    """One dict's tensors before and after the changes, and its other contents. All are known by their labels."""

    def __init__(self, contents: Contents, branch: Branch, draft: Draft, changes: Sequence[Change]) -> None:
        self._contents, self.prefix, children = contents, branch.prefix, branch.children
        self._leaves = {leaf.label: leaf for leaf in children.values() if isinstance(leaf, Leaf)}
        self._containers = {child.label for child in children.values() if isinstance(child, Branch)}
        # The tensor that each will have its value from. None if that is new, or from another dict.
        self._sources: dict[str, str | None] = {label: label for label in self._leaves}
        self._apply(branch, changes)
        self.before, self.after = sorted(self._leaves), sorted(self._sources)
        # The entries that have no tensor.
        self.others = sorted(
            label
            for label, index in draft.by_label.items()
            if label not in self._sources and not (index in children and holds_tensors(children[index]))
            if draft.values[index] is not VACANT and type(draft.values[index]) is not Draft
        )
        self.versions = versions_of(branch) or {}
        self.modules = sorted(self.versions)

    def _apply(self, branch: Branch, changes: Sequence[Change]) -> None:
        tree = self._contents.tree
        for change in changes:
            if change.origin is not None and (origin := tree.leaves[change.origin]).parent is branch:
                self._sources.pop(origin.label, None)
        for change in changes:
            if change.value and (key := tree.naming.key_of(change.path)).startswith(self.prefix):
                source = _source(self._contents, change)
                self._sources[key[len(self.prefix) :]] = source.label if source and source.parent is branch else None

    def predecessors(self, moves: set[_Move]) -> dict[str, str]:
        """For each module that now has another one's tensors, that one. Outer modules come first."""
        found: dict[str, str] = {}
        waiting: dict[int, set[_Move]] = defaultdict(set)
        for move in moves:
            waiting[move[1].count(".")].add(move)
        while waiting:
            for old, new in sorted(waiting.pop(depth := min(waiting))):
                above = [new.rsplit(".", count)[0] for count in range(depth + 1)]
                is_settled = new in found or any(found[up] + new[len(up) :] == old for up in above if up in found)
                if is_settled or not self._containers.isdisjoint(above):
                    continue
                arrived = [rest for rest in _under(self.before, old) if self._sources.get(new + rest) == old + rest]
                if arrived and self._takes_after(old, new):
                    found[new] = old
                    continue
                for name in {rest.split(".")[1] for rest in arrived if rest.count(".") > 1}:
                    waiting[depth + 1].add((f"{old}.{name}", f"{new}.{name}"))
        return found

    def _takes_after(self, old: str, new: str) -> bool:
        if not all(new + rest in self._sources for rest in _under(self.before, old)):
            return False
        # A tensor that takes the place of an equal one is no change. A version alone is not worth reading those for.
        has_entries = bool(_under(self.others, old) or _under(self.others, new))
        return all(
            self._are_alike(old + rest, source, has_entries or source != new + rest)
            if old + rest in self._leaves
            else source != new + rest  # it may have got more tensors, but must not have kept any
            for rest in _under(self.after, new)
            if (source := self._sources[new + rest]) is not None and source != old + rest
        )

    def _are_alike(self, label: str, other: str, may_read: bool) -> bool:
        tensors, path_of = self._contents.tensors, self._contents.tree.naming.path_of
        first, second = (tensors[path_of(self._leaves[name].key)] for name in (label, other))
        try:
            return first.same_as(second) if may_read else (first.dtype, first.shape) == (second.dtype, second.shape)
        except CkptfsError:
            return False


def _source(contents: Contents, change: Change) -> Leaf | None:
    """The other tensor that the change brings to its path, perhaps with new values."""
    leaves = contents.tree.leaves
    if change.value is None:
        return None
    if change.moved_from in leaves:  # in a pipeline it is a path of the whole, and so is not found
        path: str | None = change.moved_from
    else:
        path = change.origin if contents.is_moved(change) else contents.path_of(change.value) or change.origin
    return leaves[path] if path and path != change.path else None


def _outermost(old: str, new: str) -> _Move | None:
    """The last modules above two tensors of one name that correspond, as in `follow_modules`."""
    before, after = old.split("."), new.split(".")
    if before.pop() != after.pop():
        return None
    while before[1:] and after[1:] and before[-1] == after[-1]:
        del before[-1], after[-1]
    is_nested = before == after[: len(before)] or after == before[: len(after)]
    return None if is_nested else (".".join(before), ".".join(after))


def _under(labels: Sequence[str], module: str) -> list[str]:
    """Of sorted `labels`, those within `module`, each from the dot after that."""
    first, end = (bisect_left(labels, module + mark) for mark in "./")  # a slash is the character after a dot
    return [label[len(module) :] for label in labels[first:end]]
