"""What a state dict has for a module besides tensors, which follows when the module's tensors move or go.

That is its version, in `_metadata`, and entries such as `encoder._extra_state`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ckptfs.formats.pytorch.bundles import EXTRA_STATE, is_extra_state, is_hollow
from ckptfs.formats.pytorch.drafts import VACANT, Draft, Drafts
from ckptfs.formats.pytorch.nodes import Call, Dict, Value
from ckptfs.formats.pytorch.placement import Spot
from ckptfs.formats.pytorch.styles import metadata_of
from ckptfs.formats.pytorch.tree import Branch, Leaf, entries, holds_tensors, label_of
from ckptfs.messages import Message, phrase
from ckptfs.regexes import lazy_regex
from ckptfs.text import some

_NUMBER = lazy_regex(r"[0-9]+")


def follow_modules(drafts: Drafts, moves: Iterable[tuple[Leaf | Branch, Spot]]) -> list[str]:
    """Move or drop modules' entries that are not tensors along with their tensors. Returns warnings."""
    return _Follower(drafts, moves).warnings if drafts.tree.separator == "." else []


def lacking_state(arrivals: Iterable[Spot]) -> list[str]:
    """A warning if tensors from outside make a new layer beside ones with extra state, as `cp -r` in a mount does."""
    labels, missing = defaultdict[Draft, list[str]](list), list[str]()
    for draft, label in arrivals:
        labels[draft].append(label)
    for draft, new in labels.items():
        present = {key for key, at in draft.by_label.items() if is_extra_state(key) and draft.values[at] is not VACANT}
        if not (present and draft.branch):
            continue
        usual = set(map(unnumbered, present))
        before = all_modules(labels_with_tensors(draft.branch))
        wanted = {_join(module, EXTRA_STATE) for module in all_modules(new) - before} - present
        missing += (draft.branch.prefix + label for label in wanted if unnumbered(label) in usual)
    cause = "other layers have this, and a new one will not, so a strict load would fail"
    return [Message(some(sorted(missing)), cause, phrase("Copy a layer with `layers`"))] if missing else []


def uncopied_state(moves: Iterable[tuple[Leaf | Branch, Spot]]) -> list[str]:
    """A warning if tensors are copied to a new dict, as by `cp model ema`, and their modules' extra state is not."""
    copied, missing = defaultdict[tuple[Branch, Draft], list[str]](list), list[str]()
    for origin, (draft, label) in moves:
        if draft.branch is None and origin.parent and origin.label == label:
            copied[origin.parent, draft].append(label)
    for (branch, draft), labels in copied.items():
        wanted = {_join(module, EXTRA_STATE) for module in all_modules(labels)} - draft.by_label.keys()
        had = (label_of(key, index) for index, (key, _) in enumerate(entries(branch.value)))
        missing += (branch.prefix + label for label in had if label in wanted)
    cause = "is not copied to another dict, so a strict load of the copy would fail"
    return [Message(some(missing), cause, "Make this copy in PyTorch")] if missing else []


def removal_warning(keys: Iterable[str]) -> str:
    return f"{some(keys)}: not a tensor, but will be removed with the rest of its module"


def all_modules(names: Iterable[str]) -> set[str]:
    """The modules above any of `names`. `a.b.c` is in `a.b`, in `a` and in the root module, whose name is empty."""
    found: set[str] = set()
    for name in names:
        while name and (name := name.rpartition(".")[0]) not in found:
            found.add(name)
    return found


def labels_with_tensors(branch: Branch | None) -> Iterator[str]:
    """Those of a dict's entries that are tensors or hold some, before the edit."""
    return (child.label or "" for child in (branch.children.values() if branch else ()) if holds_tensors(child))


def unnumbered(name: str) -> str:
    """What the corresponding names of all layers have in common."""
    return _NUMBER.sub("0", name)


def innermost(modules: set[str], name: str) -> str:
    """The one of `modules` that is nearest at or above `name`, or else the root."""
    while name and name not in modules:
        name = name.rpartition(".")[0]
    return name


def _vacated(modules: set[str], names: Iterable[str]) -> set[str]:
    """Those of `modules`, other than the root, that are above none of `names`. It makes no second set of texts."""
    found = modules - {""}
    for name in names:
        # The modules above one that has been struck out have been too.
        while (name := name.rpartition(".")[0]) and (name in found or name not in modules):
            found.discard(name)
    return set(found)  # a set keeps the size that it once had


def _wraps_all(module: str, draft: Draft) -> bool:
    """Whether every tensor that the dict had was in `module`."""
    return all(label.startswith(f"{module}.") for label in labels_with_tensors(draft.branch))


def _join(module: str, rest: str) -> str:
    return f"{module}.{rest}" if module and rest else module or rest


def versions_of(branch: Branch | None) -> dict[str, Value] | None:
    """By module, what a state dict has in `_metadata`."""
    table = metadata_of(branch) if branch else None
    if table is None:
        return None
    columns = (table.pairs or Dict() if type(table) is Call else table).columns()
    return {name: version for name, version in zip(*columns, strict=True) if isinstance(name, str)}


class _Follower:
    def __init__(self, drafts: Drafts, moves: Iterable[tuple[Leaf | Branch, Spot]]) -> None:
        self.warnings: list[str] = []
        self._tree = drafts.tree
        # For each dict, where each of its modules has gone.
        self._targets: dict[Branch | None, dict[str, Spot]] = defaultdict(dict)
        self._before: dict[Draft, set[str]] = {}
        self._arrivals: list[tuple[Spot, Value]] = []
        for origin, spot in moves:
            self._note(origin, spot)
        for branch, draft in list(drafts.made.items()):
            if draft.is_open_dict and draft.style.is_flat:
                self._follow(branch, draft)
        for (draft, name), version in self._arrivals:
            if draft.metadata is None:
                draft.metadata = versions_of(draft.branch) if draft.branch else {}
            if draft.metadata is not None and name not in self._modules_before(draft):
                draft.metadata[name] = version

    def _note(self, origin: Leaf | Branch, spot: Spot) -> None:
        """Modules correspond from the tensor upward, as far as the first whose own name differs."""
        targets, draft, old, new = self._targets[origin.parent], spot.draft, origin.label or "", spot.label
        while old and new:
            old, new = old.rpartition(".")[0], new.rpartition(".")[0]
            if old not in targets:
                targets[old] = Spot(draft, new)
            elif targets[old] == (draft, new):
                break  # and so it went on from here
            if old.rpartition(".")[2] != new.rpartition(".")[2]:
                break

    def _modules_before(self, draft: Draft) -> set[str]:
        if draft not in self._before:
            self._before[draft] = all_modules(labels_with_tensors(draft.branch))
        return self._before[draft]

    def _follow(self, branch: Branch, draft: Draft) -> None:
        filled, others = [], []
        for label, index in draft.by_label.items():
            value, child = draft.values[index], branch.children.get(index)
            if value is VACANT:
                continue
            if isinstance(value, Draft) and is_extra_state(label) and is_hollow(value, self._tree.is_tensor):
                others.append(label)
            elif isinstance(value, Draft) or (child and holds_tensors(child)) or self._tree.is_tensor(value):
                filled.append(label)
            else:
                others.append(label)
        vacated, versions = _vacated(self._modules_before(draft), filled), versions_of(branch)
        if versions is not None:
            self._carry_versions(draft, vacated, versions)
        dropped = [label for label in others if not self._carry_entry(draft, vacated, label)]
        if versions is None:  # it may not be a state dict, so only what is surely a module's goes
            dropped = list(filter(is_extra_state, dropped))
        if dropped:
            for label in dropped:
                draft.values[draft.by_label[label]] = VACANT
            self.warnings.append(removal_warning(branch.prefix + label for label in dropped))

    def _carry_versions(self, draft: Draft, vacated: set[str], versions: dict[str, Value]) -> None:
        kept: dict[str, Value] = {}
        for name, version in versions.items():
            if self._owner(draft, name) not in vacated:
                kept[name] = version
            if spot := self._targets[draft.branch].get(name) or self._destination(draft, vacated, name):
                self._arrivals.append((spot, version))
                if spot.draft is draft and spot.label not in versions:
                    kept[spot.label] = version  # here, to keep the order
                elif spot == (draft, "") and name in vacated and _wraps_all(name, draft):
                    kept[""] = version  # the root's was that of a wrapper, such as DistributedDataParallel
        draft.metadata = kept

    def _carry_entry(self, draft: Draft, vacated: set[str], label: str) -> bool:
        """Move an entry to where its module went. Returns whether it still has a module."""
        index, spot = draft.by_label[label], self._destination(draft, vacated, label)
        if spot and spot.draft.is_open_dict and spot.draft.is_free(spot.label):
            value, draft.values[index] = draft.values[index], VACANT
            spot.draft.put(spot.label, value, index if spot.draft is draft else None)
        return spot is not None or self._owner(draft, label) not in vacated

    def _owner(self, draft: Draft, name: str) -> str:
        """The innermost module at or above `name` that had tensors before the edit."""
        return innermost(self._modules_before(draft), name)

    def _destination(self, draft: Draft, vacated: set[str], name: str) -> Spot | None:
        owner = self._owner(draft, name)
        spot = self._targets[draft.branch].get(owner) if owner in vacated else None
        return spot and Spot(spot.draft, _join(spot.label, name[len(owner) + 1 :]))
