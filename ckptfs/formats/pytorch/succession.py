"""Modules of a state dict that take the place of others or are copies, as when layers are dropped, swapped or repeated.

`follow_modules` knows only a rename to a free name. Here the name was in use or the old one still is, and the tensors
mostly come as new values. The module's versions, and entries such as `_extra_state`, must come along all the same.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ckptfs.formats.pytorch.bundles import refilled
from ckptfs.formats.pytorch.contents import Contents
from ckptfs.formats.pytorch.drafts import VACANT, Draft, Drafts
from ckptfs.formats.pytorch.modules import all_modules, removal_warning, versions_of
from ckptfs.formats.pytorch.nodes import Value
from ckptfs.formats.pytorch.placement import Spot
from ckptfs.formats.pytorch.predecessors import StateDict, are_of_one_stack, is_equal, lineage_of, module_moves, under
from ckptfs.formats.pytorch.tree import Branch, Leaf
from ckptfs.messages import Message
from ckptfs.tensors.changes import Change
from ckptfs.text import some


class _Heir(NamedTuple):
    """A module's new and old name, and what it gets. The keys are the rest of each name, from the dot on."""

    spot: Spot
    old: str
    entries: dict[str, Value]
    versions: dict[str, Value]
    # If not, it gets only the module's own, and each part is seen to by itself.
    is_whole: bool


class Succession:
    """It takes entries out of `drafts` at once, and `finish` puts them in. `follow_modules` goes between the two.

    `home` gives the dict that a state dict's keys will be in and their prefix there, or None to leave it alone.
    `call_at` gives what stands in the pickle for the tensor that will be at a path.
    """

    def __init__(
        self,
        contents: Contents,
        drafts: Drafts,
        changes: Sequence[Change],
        home: Callable[[Branch], Spot | None],
        call_at: Callable[[str], Value],
    ) -> None:
        self._call_at = call_at
        self.warnings: list[str] = []
        self._heirs: list[_Heir] = []
        # The entries that a bundle takes the place of.
        self._superseded: list[Spot] = []
        for branch, moves in module_moves(contents, changes).items() if contents.tree.separator == "." else ():
            draft = drafts.made.get(branch)
            if draft and draft.is_open_dict and draft.style.is_flat and (spot := home(branch)):
                state = StateDict(contents, branch, changes)
                self._take(state, state.predecessors(moves), draft, spot)

    def _take(self, state: StateDict, olds: dict[str, str], draft: Draft, home: Spot) -> None:
        remainders, unsure = state.remainders(olds)
        labels = sorted([*state.others, *state.bundles])
        carried, leaving, sources = set[str](), set[str](), {*olds.values(), *remainders.values()}
        for old, new in unsure:
            self._doubt(state, old, new, state.own(labels, old, new), [""])
        for new, old in (remainders | olds).items():
            if is_whole := new in olds:
                rests, modules, present = under(labels, old), under(state.modules, old), under(labels, new)
            else:
                rests, modules = state.own(labels, old, new), state.own(state.modules, old, new)
                present = state.own(labels, new, new)
            # A copy over a module that goes nowhere is only new values, as for a head that is tied to the embedding.
            # Within a stack it is what `layers` does to repeat one. Of one tensor or part, it may as well be a `cp`.
            if is_whole and sources.isdisjoint(lineage_of(new)) and state.is_overwritten(new, old):
                if not any(map(are_of_one_stack, lineage_of(old), lineage_of(new))):
                    continue
                if state.count_edits(new) == 1 or not are_of_one_stack(old, new):
                    self._doubt(state, old, new, rests, ["", *modules])
                    continue
            entries = {rest: state.entries[old + rest] for rest in rests if old + rest in state.entries}
            for rest in rests:
                if old + rest in state.bundles and (bundle := self._rebundle(state, old + rest, new + rest, home)):
                    entries[rest] = bundle
            versions = {rest: state.versions[old + rest] for rest in ("", *modules) if old + rest in state.versions}
            self._heirs.append(_Heir(Spot(home.draft, home.label + new), old, entries, versions, is_whole))
            carried.update(old + rest for rest in entries)
            # What was never a module, such as an average of the weights, does not say that there is nothing else.
            is_module = old in state.versions or new in sources
            leaving.update(new + rest for rest in present if is_module or rest in entries)
            if not under(state.after, old):
                leaving.update(old + rest for rest in entries)
        for label in leaving:
            if not state.has_tensor(label) and label in draft.by_label:
                draft.values[draft.by_label[label]] = VACANT
        superseded = {spot.label[len(home.label) :] for spot in self._superseded if spot.draft is home.draft}
        if lost := sorted(label for label in leaving - carried if label in superseded or not state.has_tensor(label)):
            self.warnings.append(removal_warning(state.prefix + label for label in lost))

    def _rebundle(self, state: StateDict, old: str, new: str, home: Spot) -> Value:
        """The bundle `old` with the tensors that are put under `new`, if they fit it."""
        rests = under(state.bundled_labels, new)
        bundle = refilled(state.bundles[old], {rest: self._call_at(state.bundled[new + rest]) for rest in rests})
        if bundle is None:
            cause = f"only its tensors follow its module to {state.prefix}{new}"
            self.warnings.append(Message(state.prefix + old, cause, "Make this edit in PyTorch"))
            return None
        self._superseded += (Spot(home.draft, home.label + new + rest) for rest in ("", *rests))
        return bundle

    def _doubt(self, state: StateDict, old: str, new: str, rests: list[str], modules: list[str]) -> None:
        """Name what `new` would get if it were `old`."""
        names = [
            state.prefix + old + rest
            for rest in rests
            if old + rest in state.bundles
            or not is_equal(state.entries[old + rest], state.entries.get(new + rest, VACANT))
        ]
        names += [f"the version of {state.prefix}{old}{rest}" for rest in state.differing_versions(old, new, modules)]
        if names:
            cause = f"will not go to {state.prefix}{new}, which has tensors of that module but may be another"
            self.warnings.append(Message(some(names), cause, "If it should, make this edit in PyTorch"))

    def without_strays(self, moves: Iterable[tuple[Leaf | Branch, Spot]]) -> Iterable[tuple[Leaf | Branch, Spot]]:
        """Without those that lead into a module from elsewhere than the one that it gets its entries from."""
        olds = {heir.spot: heir.old for heir in self._heirs if heir.is_whole and (heir.entries or heir.versions)}

        def is_stray(origin: Leaf | Branch, spot: Spot) -> bool:
            above = (Spot(spot.draft, module) for module in all_modules([spot.label]))
            return any(up in olds and origin.label != olds[up] + spot.label[len(up.label) :] for up in above)

        return (move for move in moves if not is_stray(*move)) if olds else moves

    def finish(self) -> None:
        for draft, label in self._superseded:
            if label in draft.by_label:
                draft.values[draft.by_label[label]] = VACANT
        # For each dict, the names that it has in `_metadata`.
        names: dict[Draft, list[str]] = {}
        for (draft, module), _, entries, versions, is_whole in self._heirs:
            for rest, value in entries.items():
                if draft.is_free(module + rest):
                    draft.put(module + rest, value)
            if not versions:
                continue
            if draft.metadata is None:
                draft.metadata = versions_of(draft.branch) or {}
            if draft not in names:
                names[draft] = sorted(draft.metadata)
            for rest in under(names[draft], module) if is_whole else ():
                if rest not in versions:
                    draft.metadata.pop(module + rest, None)
            draft.metadata.update((module + rest, versions[rest]) for rest in sorted(versions))
