"""Proposing which left-over tensors are missing ones under other names.

A pair needs the same shape and alike names, and each must be the other's clear first choice. The surest evidence
is used first, and what it settles is evidence for the rest.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from ckptfs.analysis.grouping import grouped, paired_groups
from ckptfs.analysis.likeness import Name, leaves_agree, likeness
from ckptfs.storage import progress
from ckptfs.tensors.paths import ancestors, leaf, parent
from ckptfs.tensors.tensor import Tensor

Key = Callable[[str], Hashable]

_CLEAR_LEAD = 0.15
# A group with more pairs than this is too full of look-alikes for scoring them to settle anything.
_MOST_PAIRS = 2_500
_MOST_CANDIDATES = 5


class Matching:
    def __init__(self, leftover: Mapping[str, Tensor], missing: Mapping[str, Tensor]) -> None:
        """Neither should hold slots, which go where their variables do."""
        self._sides = self._old, self._new = dict(leftover), dict(missing)
        self._tensors = {**leftover, **missing}
        self._names = {path: Name.of(path) for path in self._tensors}
        # From old path to new.
        self.renames: dict[str, str] = {}
        self._by_likeness(lambda path: "".join(self._names[path].scopes) + self._names[path].leaf)
        self._by_likeness(lambda path: self._names[path].scopes)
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
                if alike := [path for path in pool if leaves_agree(self._names[path].leaf, name.leaf)]:
                    alike.sort(key=lambda path: -likeness(self._names[path], name))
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
        def with_form(path: str) -> Hashable:
            return None if (own := key(path)) is None else (self._form(path), own)

        for sources, targets in paired_groups(self._old, self._new, with_form):
            progress.advance(0)
            is_small = len(sources) * len(targets) <= _MOST_PAIRS
            parts = [(sources, targets)] if is_small else paired_groups(sources, targets, lambda p: self._names[p].leaf)
            for old, new in parts:
                if len(old) * len(new) <= _MOST_PAIRS:
                    self._pair(_first_choices(old, new, self._score))

    def _score(self, source: str, target: str) -> float:
        old, new = self._names[source], self._names[target]
        if "".join((*old.scopes, old.leaf)) == "".join((*new.scopes, new.leaf)):
            return len(old.scopes) + len(new.scopes) + 2
        score = likeness(old, new)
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
            return self._form(source) == self._form(target) and leaves_agree(*names)

        pairs = dict(zip(old, new, strict=True))
        if all(leaf(source) == leaf(target) and agree(source, target) for source, target in pairs.items()):
            return pairs
        pairs = _first_choices(old, new, agree) if len(old) * len(new) <= _MOST_PAIRS else {}
        return pairs if len(pairs) == len(old) else {}

    def _by_learnt_prefixes(self) -> None:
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
