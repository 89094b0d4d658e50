"""For `fit`: which layer of a checkpoint is which layer of the reference, where paths only count them.

Take out one layer, and every later one has the path of its neighbour. So the layers of each numbered list are paired
by the names that the program gave them, else by the sequence of their shapes, and never by a guess.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import NamedTuple

from ckptfs.analysis.grouping import grouped, paired_groups
from ckptfs.formats.roles import Layer
from ckptfs.formats.state_owners import state_lists
from ckptfs.operations.layers_state import staged_model
from ckptfs.regexes import lazy_regex
from ckptfs.stage.values import origins
from ckptfs.tensors.paths import join, leaf, parent
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import natural_order
from ckptfs.workspace import Workspace
from ckptfs.workspace.roles import Roles, owners

_COUNTED = lazy_regex(r"(?:(.*)[_-])?([0-9]{1,9})")
# What Keras and tf.layers call a layer that was given no name, less the count.
_MADE_UP = lazy_regex(
    r"(einsum_)?dense|(separable_|depthwise_)?conv([123]d(_transpose)?|_lstm[123]d)|embedding|lstm|gru|simple_rnn"
    r"|(batch|layer|group|rms)_normalization|bidirectional|time_distributed|multi_head_attention|p_re_lu"
    r"|sequential|functional"
)
# Two lists with more pairs of layers than this are compared only if they are equally long.
_MOST_PAIRS = 1_000_000

Pairs = list[tuple[int, int]]


class Ambiguity(NamedTuple):
    """Layers here and in the reference, by their scopes, that could be paired in several ways."""

    ours: list[str]
    theirs: list[str]


class _Member(NamedTuple):
    """A scope or tensor, and the paths of the weights at or under it."""

    scope: str
    paths: list[str]


class Model:
    """One side's tensors. `staged` gives the workspace's path for each, which may be spelt otherwise."""

    def __init__(self, workspace: Workspace, tensors: Mapping[str, Tensor], staged: Mapping[str, str]) -> None:
        self.tensors, structure = tensors, workspace.checkpoint.structure
        self.is_positional = structure.has_names
        stored, roles = origins(workspace.stage), Roles(workspace)
        here = {there: path for path, there in staged.items() if there in workspace.tensors}
        self._origins = {path: stored[there] for there, path in here.items() if there in stored}
        prefix, names = f"{structure.model_name()}/", structure.names()
        self.names = {path: names[old].removeprefix(prefix) for path, old in self._origins.items() if old in names}
        self._layers = {layer.scope: layer for layer in structure.layers()}
        # What optimizers keep in numbered lists, and the weight that each is for where the file tells.
        numbered = {path: there for there, path in here.items() if self.is_positional and leaf(path).isdigit()}
        self.state = sorted(
            (path for path, there in numbered.items() if roles.of(there) in ("optimizer", "ema")),
            key=natural_order,
        )
        self.owners = {here[s]: here[w] for s, w in owners(workspace).items() if s in here and w in here}
        if self.state and not self.owners:
            lists = (found for found in state_lists(staged_model(workspace)) if found.is_exact)
            entries = (entry for found in lists for entry in chain(*found.passes))
            told = {entry.path: entry.owner for entry in entries if workspace.tensors[entry.path].shape}
            if all(state in here and weight in here for state, weight in told.items()):
                self.owners = {here[state]: here[weight] for state, weight in told.items() if weight}

    def name(self, member: _Member) -> str | None:
        """The program's name for a layer, or for a tensor its whole name."""
        if member.paths == [member.scope]:
            name = self.names.get(member.scope)
            return name and (leaf(name) if leaf(parent(member.scope)) == "vars" else name)
        if layer := self._layer(member):
            return layer.name
        scopes = {parent(self.names.get(path, "")) for path in member.paths}
        return leaf(scopes.pop()) or None if len(scopes) == 1 else None

    def is_made_up(self, member: _Member) -> bool:
        """Whether its name, if it has one, only counts the layers of its class."""
        name, layer = self.name(member) or "", self._layer(member)
        stem = _stem(parent(name) if member.paths == [member.scope] and parent(name) else name)
        is_class = layer and stem.replace("_", "") == (layer.class_name or "").lower().replace("_", "")
        return not stem or bool(is_class or _MADE_UP.fullmatch(leaf(stem)))

    def _layer(self, member: _Member) -> Layer | None:
        inner = member.paths[0][len(member.scope) :]
        return self._layers.get(self._origins.get(member.paths[0], "").removesuffix(inner))

    def form(self, member: _Member) -> Hashable:
        """Equal for layers that could take each other's weights."""
        own = (("" if path == member.scope else leaf(path), self.tensors[path].shape) for path in member.paths)
        return frozenset(Counter(own).items())


@dataclass
class Alignment:
    # The reference's path for each tensor that is known to have one. It is often the same.
    pairs: dict[str, str] = field(default_factory=dict)
    # The tensors, here and in the reference, that are known to have no counterpart, even where a path is in both.
    only_ours: set[str] = field(default_factory=set)
    only_theirs: set[str] = field(default_factory=set)
    ambiguities: list[Ambiguity] = field(default_factory=list)
    # The tensors of those layers, on both sides.
    undecided: set[str] = field(default_factory=set)
    # Whether an optimizer's state cannot follow the layers, because the files do not say whose it is.
    loses_state: bool = False


def align(ours: Model, theirs: Model, slots: Mapping[str, str]) -> Alignment:
    """`slots` has the optimizer state that is named after its variable, with that variable."""
    aligner = _Aligner(ours, theirs)
    old, new = (sorted(side.tensors.keys() - slots.keys() - set(side.state)) for side in (ours, theirs))
    aligner.pair(_Member("", old), _Member("", new))
    found = aligner.found
    for slot in slots.keys() & ours.tensors.keys():
        variable = found.pairs.get(slots[slot])
        if variable and (target := slot.replace(slots[slot], variable, 1)) in theirs.tensors:
            found.pairs[slot] = target
    found.undecided.update(slot for slot, variable in slots.items() if variable in found.undecided)
    taken = set(found.pairs.values())
    both = (ours.tensors.keys() & theirs.tensors.keys()) - {*ours.state, *theirs.state} - found.undecided
    found.only_ours |= both - found.pairs.keys()
    found.only_theirs |= both - taken
    if found.ambiguities:
        found.undecided.update(ours.state, theirs.state)
    elif found.only_ours or found.only_theirs or any(path != target for path, target in found.pairs.items()):
        _align_state(ours, theirs, found)
    return found


def _align_state(ours: Model, theirs: Model, found: Alignment) -> None:
    """State in a numbered list goes to the place that the reference has for its weight's, or else is started anew."""
    old, new = ([path for path in side.state if path in side.owners] for side in (ours, theirs))
    by_weight = grouped(new, lambda path: (theirs.owners[path], parent(path)))
    for key, paths in grouped(old, lambda path: (found.pairs.get(ours.owners[path]), parent(path))).items():
        if len(paths) == len(by_weight.get(key, ())):
            found.pairs.update(zip(paths, by_weight[key], strict=True))
    taken = set(found.pairs.values())
    if not (old and new) and not any(ours.tensors[path].shape for path in ours.state):
        return  # only counters and rates
    for side, alone, paired in ((ours, found.only_ours, found.pairs), (theirs, found.only_theirs, taken)):
        alone.update(p for p in side.state if p not in paired and (side.tensors[p].shape or not (old and new)))
    found.loses_state = bool(theirs.state) and not (old and new)


class _Aligner:
    def __init__(self, ours: Model, theirs: Model) -> None:
        self._ours, self._theirs, self.found = ours, theirs, Alignment()
        # In PyTorch and TensorFlow 1 a path is the program's own name, and counts for something.
        self._is_positional = ours.is_positional and theirs.is_positional

    def pair(self, old: _Member, new: _Member) -> None:
        if old.scope in old.paths[:1] and new.scope in new.paths[:1]:
            self.found.pairs[old.scope] = new.scope
        ours, theirs = _children(old), _children(new)
        # A legacy .h5 file repeats a layer's name inside it.
        if leaf(old.scope) != leaf(new.scope) and not leaf(old.scope).isdigit():
            self._pair_repeats(old, new)
        for sources, targets in paired_groups(ours, theirs, lambda name: self._list_of(new.scope, name)):
            lists = [ours[name] for name in sources], [theirs[name] for name in targets]
            for source, target in self._paired(*lists):
                self.pair(source, target)

    def _pair_repeats(self, old: _Member, new: _Member) -> None:
        wanted = set(new.paths)
        for path in old.paths:
            inner = path[len(old.scope) :].replace(f"/{leaf(old.scope)}/", f"/{leaf(new.scope)}/", 1)
            # Before that name may come the model's, which Keras counts too.
            ending = inner[inner.find(f"/{leaf(new.scope)}/") :]
            found = [target for target in wanted if target[len(new.scope) :].endswith(ending)]
            if inner != path[len(old.scope) :] and len(found) == 1:
                self.found.pairs[path] = found[0]

    def _list_of(self, scope: str, name: str) -> Hashable:
        """Equal for the members of one numbered list."""
        stem = _stem(name)
        is_keras_list = self._is_positional and (leaf(scope) == "layers" or stem == "layer_with_weights")
        return (stem,) if not stem or is_keras_list or _MADE_UP.fullmatch(stem) else name

    def _paired(self, old: list[_Member], new: list[_Member]) -> list[tuple[_Member, _Member]]:
        if len(old) == len(new) == 1 and leaf(old[0].scope) == leaf(new[0].scope):
            return [(old[0], new[0])]
        places = {leaf(member.scope): at for at, member in enumerate(new)}
        by_path = [(at, places[leaf(member.scope)]) for at, member in enumerate(old) if leaf(member.scope) in places]
        forms = [list(map(side.form, members)) for side, members in ((self._ours, old), (self._theirs, new))]
        are_tensors = any(member.paths == [member.scope] for member in (*old, *new))
        has_names = all(map(self._ours.name, old)) and all(map(self._theirs.name, new))
        if self._is_positional and (has_names or not are_tensors):
            pairs = self._by_name_and_sequence(old, new, *forms)
        elif are_tensors or not by_path or self._is_as_good(by_path, *forms):
            pairs = by_path
        else:
            pairs = self._by_sequence(old, new, *forms)
        return [(old[source], new[target]) for source, target in pairs]

    @staticmethod
    def _is_as_good(pairs: Pairs, old: Sequence[Hashable], new: Sequence[Hashable]) -> bool:
        """Whether no other pairing in order keeps more layers."""
        kept = sum(old[source] == new[target] for source, target in pairs)
        if kept == min(len(old), len(new)) or len(old) * len(new) > _MOST_PAIRS:
            return True
        return kept >= _longest(old, new)[-1][-1]

    def _by_name_and_sequence(
        self, old: list[_Member], new: list[_Member], old_forms: list[Hashable], new_forms: list[Hashable]
    ) -> Pairs:
        named = self._by_name(old, new)
        sources, targets = {source for source, _ in named}, {target for _, target in named}
        is_in_order = all(first[1] < second[1] for first, second in pairwise(named))
        pairs = list(named)
        for start, stop in pairwise([(-1, -1), *(named if is_in_order else ()), (len(old), len(new))]):
            ours = [at for at in range(start[0] + 1, stop[0]) if at not in sources]
            theirs = [at for at in range(start[1] + 1, stop[1]) if at not in targets]
            members = [old[at] for at in ours], [new[at] for at in theirs]
            found = self._by_sequence(*members, [old_forms[at] for at in ours], [new_forms[at] for at in theirs])
            pairs += [(ours[source], theirs[target]) for source, target in found]
        return pairs

    def _by_name(self, old: list[_Member], new: list[_Member]) -> Pairs:
        sides = (self._ours, old), (self._theirs, new)
        ours, theirs = ([side.name(member) for member in members] for side, members in sides)
        # Names that were made up count the layers, unless one list has the other's with a hole in it.
        short, long = sorted((ours, theirs), key=len)
        trusts_all = set(short) < set(long) and short != long[: len(short)]
        counts, places = (Counter(ours), Counter(theirs)), {name: at for at, name in enumerate(theirs)}
        return [
            (at, places[name])
            for at, name in enumerate(ours)
            if name and counts[0][name] == counts[1][name] == 1 and (trusts_all or not self._ours.is_made_up(old[at]))
        ]

    def _by_sequence(
        self, old: list[_Member], new: list[_Member], old_forms: list[Hashable], new_forms: list[Hashable]
    ) -> Pairs:
        found, in_order = self.found, [(at, at) for at in range(len(old))]
        if len(old) == len(new) and self._is_as_good(in_order, old_forms, new_forms):
            return in_order
        pairs, doubtful = _certain_pairs(old_forms, new_forms)
        if doubtful:
            ours = [old[at] for at in sorted({source for source, _ in doubtful})]
            theirs = [new[at] for at in sorted({target for _, target in doubtful})]
            found.ambiguities.append(Ambiguity([member.scope for member in ours], [member.scope for member in theirs]))
            found.undecided.update(path for member in (*old, *new) for path in member.paths)
            return []
        # Between two pairs, equally many layers on both sides have only changed their shapes.
        for start, stop in pairwise([(-1, -1), *list(pairs), (len(old), len(new))]):
            between = range(start[0] + 1, stop[0]), range(start[1] + 1, stop[1])
            if len(between[0]) == len(between[1]):
                pairs += zip(*between, strict=True)
            else:
                found.only_ours.update(path for at in between[0] for path in old[at].paths)
                found.only_theirs.update(path for at in between[1] for path in new[at].paths)
        return pairs


def _stem(name: str) -> str:
    """`dense` for `dense_2` and `dense`, and nothing for `2`."""
    return (found[1] or "") if (found := _COUNTED.fullmatch(name)) else name


def _children(member: _Member) -> dict[str, _Member]:
    start = len(member.scope) + 1 if member.scope else 0
    inside = grouped((path for path in member.paths if path != member.scope), lambda p: p[start:].partition("/")[0])
    return {
        name: _Member(join(member.scope, name), inside[name]) for name in sorted(map(str, inside), key=natural_order)
    }


def _longest(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[list[int]]:
    """At [i][j], how many equal pairs in order the first i of `old` and the first j of `new` can make."""
    rows = [[0] * (len(new) + 1)]
    for form in old:
        above, row = rows[-1], [0]
        for at, other in enumerate(new):
            row.append(above[at] + 1 if form == other else max(above[at + 1], row[at]))
        rows.append(row)
    return rows


def _certain_pairs(old: Sequence[Hashable], new: Sequence[Hashable]) -> tuple[Pairs, Pairs]:
    """Of the pairings in order that keep the most layers: the pairs that are in all, and those only in some."""
    if len(old) * len(new) > _MOST_PAIRS:
        return [], [(0, 0), (len(old) - 1, len(new) - 1)]
    before, after = _longest(old, new), _longest(old[::-1], new[::-1])
    by_rank: dict[int, Pairs] = {}
    for source, form in enumerate(old):
        for target, other in enumerate(new):
            rank = before[source][target]
            if form == other and rank + 1 + after[len(old) - source - 1][len(new) - target - 1] == before[-1][-1]:
                by_rank.setdefault(rank, []).append((source, target))
    choices = [by_rank[rank] for rank in sorted(by_rank)]
    return [pairs[0] for pairs in choices if not pairs[1:]], [pair for pairs in choices if pairs[1:] for pair in pairs]
