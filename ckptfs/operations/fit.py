"""`fit`: why a checkpoint does not restore into the model that a reference checkpoint was saved from, and the cure.

`Fitting` finds the `Misfit` between the two, and makes the batch of edits that cures it. Most of this file proposes
renames: `Matching` pairs tensors that are left over with ones that are missing, by how alike their `Name`s are.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache, partial
from itertools import dropwhile, filterfalse
from typing import Any, NamedTuple

from ckptfs.analysis.grouping import grouped, paired_groups
from ckptfs.analysis.scan import is_numeric
from ckptfs.commit.wholeness import untied
from ckptfs.errors import Refused
from ckptfs.messages import phrase
from ckptfs.operations import keras_config
from ckptfs.operations.cast import count_losses, underflow_warnings
from ckptfs.operations.fit_layers import Alignment, Ambiguity, Model, align
from ckptfs.operations.graft import translated
from ckptfs.operations.ties import is_transposed, transposed
from ckptfs.regexes import lazy_regex
from ckptfs.stage.value import Value
from ckptfs.storage import progress
from ckptfs.tensors.convert import converted
from ckptfs.tensors.paths import ancestors, leaf, parent
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import natural_order, some
from ckptfs.workspace import Workspace, after_commit
from ckptfs.workspace.batch import Batch
from ckptfs.workspace.computing import as_dtype, captured
from ckptfs.workspace.roles import Roles

Tensors = Mapping[str, Tensor]
Key = Callable[[str], Hashable]

# `weight` is kept apart from `kernel`: where one framework has the one and another the other, it is transposed.
_SAME_LEAVES = (
    {"kernel", "weights", "w"},
    {"weight", "weights", "w"},
    {"bias", "biases", "b"},
    {"gamma", "scale", "weight", "g"},
    {"beta", "offset", "bias", "b"},
    {"movingmean", "runningmean", "mean"},
    {"movingvariance", "runningvar", "variance", "var"},
)
# Every layer has these, so sharing one says little.
_COMMON_LEAVES = frozenset().union(*_SAME_LEAVES)
_ADDED_ENDING = lazy_regex(r"e?s|\d+")
_ALIKE_SCOPES = 0.6
# What a scope that was only put in or left out counts for.
_INSERTION = 0.8
_LONGEST_COMPARED = 200
# By how much the best score must beat the next for a pair to be proposed.
_CLEAR_LEAD = 0.15
# A group with more pairs than this is too full of look-alikes for scoring them to settle anything.
_MOST_PAIRS = 2_500
_MOST_CANDIDATES = 5


@dataclass(frozen=True)
class Misfit:
    """How a checkpoint's tensors differ from those that the reference has."""

    # From old path to new. They are neither missing nor left over.
    renames: dict[str, str]
    missing: list[str]
    leftover: list[str]
    # By the reference's path, the tensor that is there, or would be after the renames, in another shape or dtype.
    mismatched: dict[str, Tensor]
    # For some of the missing, the leftovers that they might be.
    candidates: dict[str, list[str]]
    # Layers that could be paired in several ways. Their tensors are in none of the above.
    ambiguities: list[Ambiguity]


@dataclass(frozen=True)
class Remedies:
    """Which cures to stage: the proposed renames, values from the reference, and removal of the leftovers."""

    rename: bool = False
    init: bool = False
    prune: bool = False


class Fitting:
    """Compares what a commit would leave (`have`) with the reference's tensors (`want`)."""

    def __init__(self, workspace: Workspace, reference: Workspace) -> None:
        self._workspace, self._reference = workspace, reference
        self.have, _, self._followers = after_commit(workspace)
        theirs, ours = reference.checkpoint, workspace.checkpoint
        here = {path: translated(path, theirs.naming, ours.naming) for path in theirs.tensors}
        self.want = {here[path]: tensor for path, tensor in theirs.tensors.items()}
        variable_of = {here[slot]: here[variable] for slot, variable in _variables_of_slots(reference).items()}
        own = _variables_of_slots(workspace)
        variable_of |= {path: own[staged] for path in self.have if (staged := self._staged(path)) in own}
        # State that is no variable, such as a lookup table, is empty in a fresh checkpoint.
        any_length = {here[path] for path in here if theirs.structure.role(path) == "other"}
        models = (
            Model(workspace, self.have, {path: self._staged(path) for path in self.have}),
            Model(reference, self.want, {path: there for there, path in here.items()}),
        )
        self._alignment = align(*models, variable_of)
        self.misfit: Misfit = _find_misfit(self.have, self.want, variable_of, any_length, self._alignment)
        # The program's own names, by path: here, and in the reference.
        self.our_names, self.their_names = (model.names for model in models)
        self._before_rename = {new: old for old, new in self.misfit.renames.items()}
        self._ties = [[here[path] for path in tie] for tie in theirs.structure.ties()]
        # Of the values that `batch` has converted, and of ties.
        self.warnings: list[str] = []
        self.notes: list[str] = []
        # For each tensor that `batch` fills from another name of its tie and not from the reference, that name.
        self.tied_to: dict[str, str] = {}

    def is_convertible(self, path: str) -> bool:
        """Whether a mismatched tensor can keep its values."""
        have, want = self.misfit.mismatched[path], self.want[path]
        return have.shape == want.shape and is_numeric(have) and is_numeric(want)

    def batch(self, remedies: Remedies) -> Batch:
        """The edits that carry out the remedies, not yet staged."""
        found = self.misfit
        self._require_order(remedies)
        if remedies.init and self._alignment.loses_state:
            self.warnings.append(
                "the optimizer's state is only numbered and cannot follow the layers, so it starts anew"
            )
        moves = {self._staged(old): new for old, new in found.renames.items()} if remedies.rename else {}
        removals = [self._staged(path) for path in found.leftover] if remedies.prune else []
        writes = self._values(set() if remedies.rename else set(found.renames.values())) if remedies.init else {}
        conversions = {path: writes[path] for path in found.mismatched if path in writes and self.is_convertible(path)}
        self._keep_ties(writes)
        # A slot that was to follow its variable has to be there before it can be given a value.
        moves |= {self._followers[path]: path for path in writes if path in self._followers}
        recipes = {path: self._conversion(path) for path, value in conversions.items() if writes.get(path) is value}
        values: dict[str, Tensor | Value] = {**writes, **recipes}
        return Batch(self._workspace, removals, moves, writes=values, retype=True, metadata=self._config(remedies))

    def _config(self, remedies: Remedies) -> dict[str, Any]:
        """The metadata that must follow, if the remedies leave nothing unmet."""
        found = self.misfit
        needs = {"rename": found.renames, "init": [*found.missing, *found.mismatched], "prune": found.leftover}
        if found.ambiguities or any(paths and not getattr(remedies, name) for name, paths in needs.items()):
            return {}
        roles = Roles(self._reference)
        shaped = [*found.renames.values(), *found.missing, *filterfalse(self.is_convertible, found.mismatched)]
        is_reshaped = any(path in self._reference.tensors and roles.of(path) == "weight" for path in shaped)
        following = keras_config.follow_fit(self._workspace, self._reference, is_reshaped)
        self.warnings += following.warnings
        if remedies == Remedies():
            if following.metadata:
                self.warnings.append(phrase("its configuration has other layers. To take the reference's: `--init`"))
            return {}
        self.notes += following.notes
        return following.metadata

    def _conversion(self, path: str) -> Value:
        old = captured(self._workspace, self._staged(self._before_rename.get(path, path)))
        return as_dtype(self._workspace, old, self.want[path].dtype, "cast")

    def _require_order(self, remedies: Remedies) -> None:
        """Refuse cures that would guess, or that would overwrite a trained layer which has yet to move."""
        found, leftover = self.misfit, set(self.misfit.leftover)
        if found.ambiguities and remedies != Remedies():
            ours, theirs = found.ambiguities[0]
            raise Refused(
                some(ours),
                f"neither names nor shapes tell which of these layers the reference has as {some(theirs)}",
                phrase("First drop or repeat the layers that you mean with: `layers`"),
            )
        waiting = {old: new for old, new in found.renames.items() if old in self.want}
        if remedies.init and not remedies.rename and (paths := [path for path in found.missing if path in waiting]):
            raise Refused(some(paths), "holds a trained layer that has to move first", phrase("Add `--rename`"))
        wanted = [*(found.renames.values() if remedies.rename else ()), *(found.missing if remedies.init else ())]
        if not remedies.prune and (paths := [path for path in wanted if path in leftover]):
            raise Refused(
                some(paths),
                "holds a layer that the reference lacks, and is needed for another",
                phrase("Add `--prune`"),
            )

    def _values(self, absent: set[str]) -> dict[str, Tensor]:
        """New values for the missing and mismatched tensors, except at the paths in `absent`."""
        mismatched = {path: tensor for path, tensor in self.misfit.mismatched.items() if path not in absent}
        kept = {path: tensor for path, tensor in mismatched.items() if self.is_convertible(path)}
        dtypes = {path: self.want[path].dtype for path in kept}
        losses = count_losses(kept, dtypes, "Write values that fit, or remove it to take the reference's")
        staged = {self._staged(self._before_rename.get(path, path)): lost for path, lost in losses.items()}
        self.warnings += underflow_warnings(self._workspace, staged)
        fresh = (path for path in (*self.misfit.missing, *mismatched) if path not in kept)
        values = {path: self.want[path] for path in fresh if self.want[path].dtype.kind != "opaque"}
        return values | {path: converted(tensor, dtypes[path]) for path, tensor in kept.items()}

    def _keep_ties(self, writes: dict[str, Tensor]) -> None:
        """A model loads every name of a tie into one tensor, so a fresh value would overwrite the trained one."""
        for tie in self._ties:
            fresh = [path for path in tie if writes.get(path) is self.want[path]]
            values = {path: writes.get(path, self.have.get(self._before_rename.get(path, path))) for path in tie}
            trained = {path: value for path, value in values.items() if value and path not in fresh}
            trained = {path: value for path, value in trained.items() if value.shape == self.want[path].shape}
            if not trained:
                self.warnings += untied([fresh], {path: path for path in fresh})
                continue
            source, value = next(iter(trained.items()))
            for path in fresh:
                if is_transposed(self.want[path], self.want[source]):
                    writes[path] = transposed(value)
                else:
                    writes[path] = Tensor(value.dtype, self.want[path].shape, value.data)
                self.tied_to[path] = source
            if unlike := [
                path
                for path in trained
                if path != source and not trained[path].same_as(value) and self.want[path].same_as(self.want[source])
            ]:
                self.warnings.append(
                    f"{some([source, *unlike])}: differ here but are tied in the reference, whose model keeps only one"
                )

    def _staged(self, path: str) -> str:
        """A tensor's path in the stage, given the one that it would have after a commit."""
        return self._followers.get(path, path)


def _variables_of_slots(workspace: Workspace) -> dict[str, str]:
    slots_of = Roles(workspace).slots_of
    return {slot: variable for variable in workspace.tensors for slot in slots_of(variable)}


def _find_misfit(
    have: Tensors, want: Tensors, variable_of: Mapping[str, str], any_length: Collection[str], aligned: Alignment
) -> Misfit:
    """`variable_of` gives each slot's variable, on both sides. Tensors in `any_length` restore in any shape."""
    moved = {old: new for old, new in aligned.pairs.items() if old != new}
    leaving, coming = {*moved, *aligned.only_ours}, {*moved.values(), *aligned.only_theirs}
    have, want = (
        {p: side[p] for p in sorted(side.keys() - aligned.undecided, key=natural_order)} for side in (have, want)
    )
    # The rest are paired by how alike their paths are.
    leftover = {path: have[path] for path in have if path not in want and path not in leaving}
    missing = {path: want[path] for path in want if path not in have and path not in coming}
    matching = Matching(*({p: side[p] for p in side if p not in variable_of} for side in (leftover, missing)))
    renames = moved | matching.renames
    renames |= _slot_renames(leftover, missing, variable_of, renames)
    renames = {path: renames[path] for path in have if path in renames}
    unused = dict.fromkeys(path for path in have if path not in renames and (path in leaving or path not in want))
    arrived = {renames.get(path, path): tensor for path, tensor in have.items() if path not in unused}
    mismatched = {
        path: arrived[path]
        for path in sorted(want.keys() & arrived.keys(), key=natural_order)
        if arrived[path].dtype is not want[path].dtype
        or (arrived[path].shape != want[path].shape and path not in any_length)
    }
    return Misfit(
        renames,
        [path for path in want if path not in arrived],
        list(unused),
        mismatched,
        matching.candidates(),
        aligned.ambiguities,
    )


def _slot_renames(
    leftover: Tensors, missing: Tensors, variable_of: Mapping[str, str], renames: Mapping[str, str]
) -> dict[str, str]:
    """A slot goes only to a slot of its own variable, though its optimizer may have another name."""
    tensors = {**leftover, **missing}
    found: dict[str, str] = {}

    def key(path: str, whole_name: bool) -> Hashable:
        variable = variable_of[path]
        own_name = path.replace(variable, "", 1) if whole_name else leaf(path)
        return renames.get(variable, variable), own_name, tensors[path].shape

    for whole_name in (True, False):
        taken = {*found, *found.values()}
        old, new = ([p for p in side if p in variable_of and p not in taken] for side in (leftover, missing))
        groups = paired_groups(old, new, partial(key, whole_name=whole_name))
        found |= {sources[0]: targets[0] for sources, targets in groups if len(sources) == len(targets) == 1}
    return found


class Matching:
    """Proposes which left-over tensors are missing ones under other names.

    A pair needs the same shape and alike names, and each must be the other's clear first choice. The surest evidence
    is used first, and what it settles is evidence for the rest.
    """

    def __init__(self, leftover: Mapping[str, Tensor], missing: Mapping[str, Tensor]) -> None:
        """Neither should hold slots, which go where their variables do."""
        self._sides = self._old, self._new = dict(leftover), dict(missing)
        self._tensors = {**leftover, **missing}
        self._names = {path: Name.of(path) for path in self._tensors}
        # From old path to new.
        self.renames: dict[str, str] = {}
        self._by_likeness(lambda path: "".join(self._names[path].scopes) + self._names[path].leaf)
        self._by_likeness(lambda path: self._names[path].scopes)
        self._by_inserted_scopes()
        for length in range(max((len(name.scopes) for name in self._names.values()), default=0), 0, -1):
            self._by_likeness(self._ending(length))
        self._by_learnt_prefixes()
        self._by_likeness(lambda path: self._names[path].numbers)
        self._by_likeness(lambda path: ())
        self._by_whole_layers(lambda path: (leaf(path), self._names[path].numbers))
        self._by_whole_layers(leaf)
        self._by_whole_layers(lambda path: ())
        self._by_learnt_prefixes()

    def candidates(self) -> dict[str, list[str]]:
        """For each tensor that is still missing, a few leftovers that it might be."""
        found = {}
        for sources, targets in paired_groups(self._old, self._new, self._form):
            by_leaf = grouped(sources, lambda path: self._names[path].leaf)
            is_small = len(sources) * len(targets) <= _MOST_PAIRS
            for target in targets:
                name = self._names[target]
                pool = sources if is_small else by_leaf.get(name.leaf, [])[:_MOST_CANDIDATES]
                if alike := [path for path in pool if _leaves_agree(self._names[path].leaf, name.leaf)]:
                    alike.sort(key=lambda path: -_likeness(self._names[path], name))
                    found[target] = alike[:_MOST_CANDIDATES]
        return found

    def _form(self, path: str) -> Hashable:
        return self._tensors[path].shape, self._tensors[path].dtype.kind

    def _ending(self, length: int) -> Key:
        def key(path: str) -> Hashable:
            name = self._names[path]
            return (name.numbers, name.scopes[-length:]) if len(name.scopes) >= length else None

        return key

    def _pair(self, pairs: Mapping[str, str]) -> None:
        for source, target in pairs.items():
            del self._old[source], self._new[target]
        self.renames.update(pairs)

    def _by_likeness(self, key: Key) -> None:
        """Among tensors of one shape and one `key`, pair those that are each other's clear first choice."""

        def with_form(path: str) -> Hashable:
            return None if (own := key(path)) is None else (self._form(path), own)

        for sources, targets in paired_groups(self._old, self._new, with_form):
            progress.advance(0)
            is_small = len(sources) * len(targets) <= _MOST_PAIRS
            parts = [(sources, targets)] if is_small else paired_groups(sources, targets, lambda p: self._names[p].leaf)
            for old, new in parts:
                if len(old) * len(new) <= _MOST_PAIRS:
                    self._pair(_first_choices(old, new, self._score))

    def _by_inserted_scopes(self) -> None:
        """Pair paths that differ by a prefix, and by words that one side never uses, such as LoRA's `default`."""
        ours, theirs = ({word for path in side for word in path.split("/")} for side in self._sides)
        shared = ours & theirs

        def key(path: str) -> Hashable:
            words = [word for word in path.split("/") if word in shared or word.isdigit()]
            # A wrapper may repeat a word, as in `base_model.model.model`.
            plain = tuple(
                word for word, before in zip(words, ["", *words], strict=False) if word != before or word.isdigit()
            )
            return (self._form(path), plain) if any(map(_letters, plain[:-1])) else None

        def has_insertion(path: str) -> bool:
            return not shared.issuperset(dropwhile(lambda word: word not in shared, path.split("/")))

        groups = paired_groups(self._old, self._new, key)
        alone = {sources[0]: targets[0] for sources, targets in groups if len(sources) == len(targets) == 1}
        # With words of their own on both sides, as `query` and `key`, they are different tensors.
        self._pair({old: new for old, new in alone.items() if has_insertion(old) != has_insertion(new)})

    def _score(self, source: str, target: str) -> float:
        old, new = self._names[source], self._names[target]
        if "".join((*old.scopes, old.leaf)) == "".join((*new.scopes, new.leaf)):
            return len(old.scopes) + len(new.scopes) + 2
        score = _likeness(old, new)
        return score and score + 2 * _CLEAR_LEAD * (old.leaf == new.leaf)

    def _by_whole_layers(self, key: Key) -> None:
        """A scope whose several tensors all recur in just one other scope was renamed, whatever to."""
        old, new = ({min(paths): sorted(paths) for paths in grouped(side, parent).values()} for side in self._sides)
        layers = old | new

        def contents(first: str) -> Hashable:
            members = Counter((self._form(path), key(path)) for path in layers[first])
            return frozenset(members.items()) if members.total() > 1 else None

        for sources, targets in paired_groups(old, new, contents):
            if len(sources) == len(targets) == 1:
                self._pair(self._member_pairs(layers[sources[0]], layers[targets[0]]))

    def _member_pairs(self, old: Sequence[str], new: Sequence[str]) -> dict[str, str]:
        """All of two layers' tensors in pairs, by the same or else by alike last names, or none."""

        def agree(source: str, target: str) -> float:
            names = self._names[source].leaf, self._names[target].leaf
            return self._form(source) == self._form(target) and _leaves_agree(*names)

        pairs = dict(zip(old, new, strict=True))
        if all(leaf(source) == leaf(target) and agree(source, target) for source, target in pairs.items()):
            return pairs
        pairs = _first_choices(old, new, agree) if len(old) * len(new) <= _MOST_PAIRS else {}
        return pairs if len(pairs) == len(old) else {}

    def _by_learnt_prefixes(self) -> None:
        """Where earlier pairs show that one scope became another, pair the other tensors of those scopes."""
        prefixes: dict[str, set[str]] = {}
        for source, target in self.renames.items():
            old, new = source.split("/")[:-1], target.split("/")[:-1]
            while old and new and old[-1] == new[-1]:
                del old[-1], new[-1]
            prefixes.setdefault("/".join(old), set()).add("/".join(new))
        guesses = {source: found for source in self._old if len(found := set(self._guesses(source, prefixes))) == 1}
        wanted = grouped(guesses, lambda source: min(guesses[source]))
        self._pair({sources[0]: str(target) for target, sources in wanted.items() if len(sources) == 1})

    def _guesses(self, source: str, prefixes: Mapping[str, set[str]]) -> Iterator[str]:
        for scope in (*ancestors(source), ""):
            # A scope that went to many places is no rule.
            for prefix in prefixes[scope] if 0 < len(prefixes.get(scope, ())) <= _MOST_CANDIDATES else ():
                target = f"{prefix}/{source[len(scope) :].lstrip('/')}".lstrip("/")
                if target in self._new and self._form(target) == self._form(source):
                    yield target


def _first_choices(old: Sequence[str], new: Sequence[str], score: Callable[[str, str], float]) -> dict[str, str]:
    scores = {(source, target): score(source, target) for source in old for target in new}
    forward = {source: _clear_winner({target: scores[source, target] for target in new}) for source in old}
    backward = {target: _clear_winner({source: scores[source, target] for source in old}) for target in new}
    return {source: target for source, target in forward.items() if target is not None and backward[target] == source}


def _clear_winner(scores: Mapping[str, float]) -> str | None:
    best, *others = sorted(scores, key=lambda path: -scores[path])
    return best if scores[best] and all(scores[best] - scores[other] >= _CLEAR_LEAD for other in others[:1]) else None


class Name(NamedTuple):
    """A path without what often changes alone: case, punctuation and TensorFlow's `:0`."""

    scopes: tuple[str, ...]
    leaf: str
    numbers: tuple[str, ...]

    @classmethod
    def of(cls, path: str) -> "Name":
        *scopes, leaf = path.removesuffix(":0").lower().split("/")
        numbers = tuple(re.findall(r"\d+", path.removesuffix(":0")))
        return cls(tuple(filter(None, map(_plain, scopes))), _plain(leaf), numbers)


def _plain(component: str) -> str:
    return re.sub(r"[\W_]+", "", component)


@lru_cache(maxsize=4096)
def _ratio(first: str, second: str) -> float:
    return SequenceMatcher(None, first[:_LONGEST_COMPARED], second[:_LONGEST_COMPARED], autojunk=False).ratio()


def _letters(text: str) -> str:
    return re.sub(r"\d+", "", text)


def _leaves_agree(old: str, new: str) -> bool:
    if old == new or any(old in group and new in group for group in _SAME_LEAVES):
        return True
    # A plural or a number may come or go. A changed letter or digit is another variable: weight_ih, beta1_power.
    short, long = sorted((old, new), key=len)
    return bool(_letters(short)) and long.startswith(short) and bool(_ADDED_ENDING.fullmatch(long[len(short) :]))


def _likeness(old: Name, new: Name) -> float:
    """How alike two names are, 0 if not at all. Numbers are left out, so `dense_1` ties with `dense_2`."""
    if not _leaves_agree(old.leaf, new.leaf):
        return 0
    first, second, shared = list(map(_letters, old.scopes)), list(map(_letters, new.scopes)), 0
    shares_layer = bool(first and second) and first[-1] == second[-1] != ""
    for end in (-1, 0):
        while first and second and first[end] == second[end]:
            del first[end], second[end]
            shared += 1
    rest = _ratio("".join(first), "".join(second)) if bool(first) == bool(second) else _INSERTION
    is_distinctive = old.leaf == new.leaf and bool(_letters(old.leaf)) and _letters(old.leaf) not in _COMMON_LEAVES
    if shares_layer or is_distinctive:
        # Two prefixes that merely share some letters are equally unrelated.
        return shared + (rest if rest >= _ALIKE_SCOPES else _ALIKE_SCOPES / 2)
    return shared + rest if rest >= _ALIKE_SCOPES else 0
