"""Which module of a state dict has got which other one's tensors."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from ckptfs.errors import CkptfsError
from ckptfs.formats.pytorch.bundles import EXTRA_STATE, is_extra_state, leaves_of
from ckptfs.formats.pytorch.contents import Contents
from ckptfs.formats.pytorch.modules import versions_of
from ckptfs.formats.pytorch.nodes import Dict, Value
from ckptfs.formats.pytorch.tree import Branch, Leaf, columns, holds_tensors, label_of
from ckptfs.tensors.changes import Change

# The old and the new name of a module.
_Move = tuple[str, str]
_FIRST = Dict(["version", 1])


def module_moves(contents: Contents, changes: Sequence[Change]) -> dict[Branch, set[_Move]]:
    """The modules that tensors go from and to within one dict, unless `follow_modules` can tell them all."""
    moves: dict[Branch, set[_Move]] = defaultdict(set)
    with_new_values: set[Branch] = set()
    for change in changes:
        if (source := _source(contents, change)) and "." in source.label:
            key, branch = contents.tree.naming.key_of(change.path), source.parent
            if key.startswith(branch.prefix) and (move := _outermost(source.label, key[len(branch.prefix) :])):
                moves[branch].add(move)
                if not (change.op == "renamed" and source is contents.tree.leaves[change.origin or ""]):
                    with_new_values.add(branch)

    def is_plain(branch: Branch) -> bool:
        labels = sorted(child.label or "" for child in branch.children.values())
        return not any(under(labels, new) or any(_above_layers(old, new)) for old, new in moves[branch])

    return {branch: found for branch, found in moves.items() if branch in with_new_values or not is_plain(branch)}


class StateDict:
    """One dict's tensors before and after the changes, and its other contents. All are known by their labels."""

    def __init__(self, contents: Contents, branch: Branch, changes: Sequence[Change]) -> None:
        self._contents, self.prefix, children = contents, branch.prefix, branch.children
        self._leaves = {leaf.label: leaf for leaf in children.values() if isinstance(leaf, Leaf)}
        self._containers = {child.label for child in children.values() if isinstance(child, Branch)}
        # The tensor that each will have its value from. None if that is new, or from another dict.
        self._sources: dict[str, str | None] = {label: label for label in self._leaves}
        # Extra state that has tensors inside it, and the path of each tensor that will be inside such.
        self.bundles = {
            child.label or "": child
            for child in children.values()
            if isinstance(child, Branch) and child.count and is_extra_state(child.label)
        }
        self.bundled = {
            label + rest: contents.tree.naming.path_of(leaf.key)
            for label, bundle in self.bundles.items()
            for rest, leaf in leaves_of(bundle).items()
        }
        self._apply(branch, changes)
        self.bundle_labels, self.bundled_labels = sorted(self.bundles), sorted(self.bundled)
        self.before, self.after = sorted(self._leaves), sorted(self._sources)
        # The entries that have no tensor, as they are stored: a tensor may since have taken the place of a None.
        self.entries = {
            label_of(key, index): value
            for index, (key, value) in enumerate(zip(*columns(branch.value), strict=True))
            if not (index in children and holds_tensors(children[index]))
        }
        self.others = sorted(self.entries)
        self._has_extra_state = bool(self.bundles) or any(map(is_extra_state, self.others))
        # Where some of a module's tensors went to another, which is not simply what the first was.
        self._partial: set[_Move] = set()
        self.versions = versions_of(branch) or {}
        self.modules = sorted(self.versions)

    def _apply(self, branch: Branch, changes: Sequence[Change]) -> None:
        tree = self._contents.tree
        for change in changes:
            if change.origin is not None and (origin := tree.leaves[change.origin]).parent is branch:
                self._sources.pop(origin.label, None)
            elif change.origin is not None and origin.key.startswith(self.prefix):
                self.bundled.pop(origin.key[len(self.prefix) :], None)
        for change in changes:
            if change.value and (key := tree.naming.key_of(change.path)).startswith(self.prefix):
                source, label = _source(self._contents, change), key[len(self.prefix) :]
                if self.bundles and f".{EXTRA_STATE}." in f".{label}":
                    self.bundled[label] = change.path
                else:
                    self._sources[label] = source.label if source and source.parent is branch else None

    def predecessors(self, moves: set[_Move]) -> dict[str, str]:
        """For each module that now has another one's tensors, that one. Outer modules come first."""
        found: dict[str, str] = {}
        waiting: dict[int, set[_Move]] = defaultdict(set)
        for move in moves:
            waiting[move[1].count(".")].add(move)
        while waiting:
            for old, new in sorted(waiting.pop(depth := min(waiting))):
                above = lineage_of(new)
                is_settled = new in found or any(found[up] + new[len(up) :] == old for up in above if up in found)
                if is_settled or not self._containers.isdisjoint(above):
                    continue
                arrived = self._arrived(old, new)
                if arrived and self._takes_after(old, new):
                    found[new] = old
                    continue
                if arrived:
                    self._partial.add((old, new))
                for name in {rest.split(".")[1] for rest in arrived if rest.count(".") > 1}:
                    waiting[depth + 1].add((f"{old}.{name}", f"{new}.{name}"))
        return found

    def remainders(self, olds: dict[str, str]) -> tuple[dict[str, str], list[_Move]]:
        """As `predecessors`, which gave `olds`, for modules that have lost or renumbered some parts on the way.

        Then come those that may be such, but whose tensors are not all in one place.
        """
        moves = {*self._partial, *((old, new) for new, old in olds.items())}
        stacks = {above for move in moves for above in _above_layers(*move)}
        candidates = [
            (old, new)
            for old, new in sorted(stacks | {move for move in self._partial if under(self.before, move[1])})
            if olds.keys().isdisjoint(lineage_of(new)) and self._containers.isdisjoint(lineage_of(new))
            if self._has_only(new, old, olds)
        ]
        found = {new: old for old, new in candidates if self._goes_only_to(old, new)}

        def stays(old: str) -> bool:
            is_replaced = any(up in olds for up in lineage_of(old)) or old in found
            return not is_replaced and any(self._is_kept(old + rest) for rest in under(self.before, old))

        while staying := [new for new, old in found.items() if stays(old)]:
            found = {new: found[new] for new in found.keys() - staying}
        unsure = {(old, new) for old, new in candidates if not (stays(old) and under(self.before, new))}
        # A layer that has a whole part of another may be that one, with its other parts edited since.
        parts = {(old.rpartition(".")[0], new.rpartition(".")[0]) for new, old in olds.items()}
        unsure.update(move for move in parts & self._partial if are_of_one_stack(*move))
        return found, sorted((old, new) for old, new in unsure if new not in found and new not in olds)

    def own(self, labels: Sequence[str], module: str, elsewhere: str) -> list[str]:
        """As `under`, without what is in a part that had tensors, or that has any under the name `elsewhere`."""
        return [
            rest
            for rest in under(labels, module)
            if not (
                under(self.before, module + (part := "." + rest.split(".")[1])) or under(self.after, elsewhere + part)
            )
        ]

    def is_overwritten(self, new: str, old: str) -> bool:
        """Whether `new` had tensors, and has copies of those that `old` keeps."""
        return bool(under(self.before, new)) and all(self._is_kept(old + rest) for rest in self._arrived(old, new))

    def count_edits(self, module: str) -> int:
        """Of the tensors that `module` loses, or gets from others."""
        rests = {*under(self.before, module), *under(self.after, module)}
        return sum(not self._is_kept(module + rest) for rest in rests)

    def has_tensor(self, label: str) -> bool:
        return label in self._sources or bool(under(self.bundled_labels, label))

    def differing_versions(self, old: str, new: str, rests: Sequence[str]) -> list[str]:
        """Those of `rests` under which `old` has a version, and `new` another. A module's is 1 unless it says so."""
        versions = self.versions
        known = (rest for rest in rests if old + rest in versions)
        return [rest for rest in known if not is_equal(versions[old + rest], versions.get(new + rest, _FIRST))]

    def _is_kept(self, label: str) -> bool:
        return self._sources.get(label, "") in (label, None)

    def _arrived(self, old: str, new: str) -> list[str]:
        return [rest for rest in under(self.before, old) if self._sources.get(new + rest) == old + rest]

    def _has_only(self, new: str, old: str, olds: dict[str, str]) -> bool:
        """Whether all that `new` has is from `old`, or is a further tensor with new values."""

        def is_from_old(rest: str) -> bool:
            if not self._is_kept(label := new + rest):
                return (self._sources[label] or "").startswith(f"{old}.")
            if label not in self._leaves or any(olds.get(up, "").startswith(f"{old}.") for up in lineage_of(label)):
                return True
            may_be = bool(self._sources[label]) and old + rest in self._leaves and not self._is_foreign(old, new, rest)
            return may_be and self._are_alike(old + rest, label, True)

        return all(map(is_from_old, under(self.after, new)))

    def _goes_only_to(self, old: str, new: str) -> bool:
        labels = (label for rest in under(self.before, old) for label in self._destinations.get(old + rest, ()))
        return all(label.startswith(f"{new}.") for label in labels)

    @cached_property
    def _destinations(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for label, source in self._sources.items():
            if source and source != label:
                found[source].append(label)
        return found

    def _takes_after(self, old: str, new: str) -> bool:
        if not all(new + rest in self._sources for rest in under(self.before, old)):
            return False
        if any(self._is_foreign(old, new, rest) for rest in under(self.after, new)):
            return False
        # Otherwise a tensor that takes the place of an equal one is no change. Those are read only if it matters.
        has_entries = any(under(labels, name) for labels in (self.others, self.bundle_labels) for name in (old, new))
        matters = has_entries or bool(self.differing_versions(old, new, ["", *under(self.modules, old)]))
        return all(
            self._are_alike(old + rest, source, matters or source != new + rest)
            if old + rest in self._leaves
            else source != new + rest  # it may have got more tensors, but must not have kept any
            for rest in under(self.after, new)
            if (source := self._sources[new + rest]) is not None and source != old + rest
        )

    def _is_foreign(self, old: str, new: str, rest: str) -> bool:
        """Whether the tensor is in a part of `new` that surely got none from `old`, not even equal ones.

        The changes list those where there is extra state.
        """
        if not (self._has_extra_state and self._sources[new + rest] and old + rest in self._leaves):
            return False
        part = rest.rpartition(".")[0]
        return bool(part) and not self._arrived(old + part, new + part)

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


def _above_layers(old: str, new: str) -> Iterator[_Move]:
    """If the two are numbered layers of different modules, those modules, and the ones that correspond above them."""
    before, after = old.split("."), new.split(".")
    if not (old[-1:] + new[-1:]).isdigit():
        return
    while _stem(before.pop()) == _stem(after.pop()):
        if before == after[: len(before)] or after == before[: len(after)]:
            return
        yield ".".join(before), ".".join(after)


def is_equal(first: Value, second: Value) -> bool:
    """Whether two values are plainly the same. What is nested is not looked into."""
    if first is second or type(first) is not type(second):
        return first is second
    ones, others = (value if isinstance(value, list | tuple) else [value] for value in (first, second))
    return all(one is None or isinstance(one, str | bytes | int | float) for one in ones) and ones == others


def are_of_one_stack(old: str, new: str) -> bool:
    return (old[-1:] + new[-1:]).isdigit() and _stem(old) == _stem(new)


def _stem(name: str) -> str:
    return name.rstrip("0123456789")


def lineage_of(name: str) -> list[str]:
    """`name` and the modules above it, other than the root."""
    return [name.rsplit(".", count)[0] for count in range(name.count(".") + 1)]


def under(labels: Sequence[str], module: str) -> list[str]:
    """Of sorted `labels`, those within `module`, each from the dot after that."""
    first, end = (bisect_left(labels, module + mark) for mark in "./")  # a slash is the character after a dot
    return [label[len(module) :] for label in labels[first:end]]
