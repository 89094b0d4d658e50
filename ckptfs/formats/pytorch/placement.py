"""Where in the containers a key belongs."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptfs.formats.pytorch.drafts import Draft, Drafts
from ckptfs.formats.pytorch.nodes import Dict, Value
from ckptfs.formats.pytorch.styles import as_integer
from ckptfs.formats.pytorch.tree import Branch, Leaf, Mode, lineage
from ckptfs.messages import Message, phrase

# How far past the end of a list an item may be put.
_LARGEST_GAP = 10_000
_ELSEWHERE = phrase("Choose another name, or first take the tensors out with: `ckptfs convert`")


class Unplaceable(Exception):
    """A key has no place in the containers. The message says why, and what to do."""


class Spot(NamedTuple):
    draft: Draft
    label: str


class Placer:
    def __init__(self, drafts: Drafts) -> None:
        self._drafts, self._separator = drafts, drafts.tree.separator
        # The state dict that the last key led into, and its prefix. The next key nearly always leads there too.
        self._last: tuple[str, Draft] | None = None

    def is_container(self, key: str) -> bool:
        draft, rest = self._trail(key.split(self._separator))[-1]
        return self._child(draft, self._separator.join(rest)) is not None

    def expect(self, key: str, origin: Leaf) -> None:
        """A dotted key that only loses a prefix, and so rises to an outer dict, makes a state dict of that one."""
        if self._last and key.startswith(self._last[0]):
            return
        draft, rest = self._trail(key.split(self._separator))[-1]
        self._note_last(key, draft, rest)
        part = next(iter(self._drafts.parts(draft)), None) if len(rest) > 1 else None
        if not part or not part.is_open_dict or part.style.is_flat:
            return
        if self._is_end_of_key(rest, origin) and any(up is draft.branch for up in lineage(origin)):
            part.style.flatten()

    def state_dict_for(self, key: str) -> tuple[str, Draft] | None:
        """The dict that `key` leads into and its prefix, if that has dotted keys and no containers."""
        self._note_last(key, *self._trail(key.split(self._separator))[-1])
        return self._last

    def _note_last(self, key: str, draft: Draft, rest: Sequence[str]) -> None:
        """Until a container moves or is made, all keys with that prefix lead here, if none can lead further in."""
        parts = self._drafts.parts(draft)
        is_end = len(parts) == 1 and parts[0].is_open_dict and not parts[0].has_containers and parts[0].style.is_flat
        self._last = (key[: len(key) - len(self._separator.join(rest))], parts[0]) if is_end else None

    def _is_end_of_key(self, names: Sequence[str], origin: Leaf | Branch | None) -> bool:
        return isinstance(origin, Leaf) and origin.label.split(self._separator)[-len(names) :] == list(names)

    def place(self, key: str, value: Value, origin: Leaf | Branch | None = None) -> Spot:
        """Put `value` in the deepest container that `key` leads into. `origin` is where it has been taken from."""
        if self._last and type(value) is not Draft and key.startswith(self._last[0]):
            part, label = self._last[1], key[len(self._last[0]) :]
            if part.is_free(label):
                return self._fill(part, label, value, origin)
        *outer, deepest = self._trail(key.split(self._separator))
        self._last = None
        try:
            spot = self._put(*deepest, value, origin)
            if type(value) is not Draft:
                self._note_last(key, *deepest)
            return spot
        except Unplaceable:
            for draft, rest in reversed(outer):
                part, label = self._drafts.parts(draft)[0], self._separator.join(rest)
                if isinstance(origin, Branch) or not (part.is_open_dict and part.style.is_flat):
                    continue
                if part.is_free(label):
                    part.put(label, value)
                    return Spot(part, label)
            raise

    def _trail(self, names: Sequence[str]) -> list[tuple[Draft, Sequence[str]]]:
        """The containers on the way, each with what is left of `names` in it."""
        trail = [(self._drafts.root, names)]
        while True:
            draft, rest = trail[-1]
            parts = self._drafts.parts(draft) if len(rest) > 1 else ()
            if len(parts) == 1 and not parts[0].has_containers:
                return trail
            for length in range(1, len(rest)):
                if child := self._child(draft, self._separator.join(rest[:length])):
                    trail.append((child, rest[length:]))
                    break
            else:
                return trail

    def _child(self, draft: Draft, label: str) -> Draft | None:
        for part in self._drafts.parts(draft):
            if label in part.by_label and (child := self._drafts.at(part, part.by_label[label])):
                return child
        return None

    def _put(self, container: Draft, rest: Sequence[str], value: Value, origin: Leaf | Branch | None) -> Spot:
        parts, label = self._drafts.parts(container), self._separator.join(rest)
        home = self._drafts.made.get(origin.parent) if origin and origin.parent else None
        for part in parts:
            # Even an object has room under a name that it has, and a field of it can be renamed.
            is_renaming = part is home and part.kind is Dict and part.mode is Mode.FIXED and len(rest) == 1
            if label in part.by_label or is_renaming:
                return self._fill(part, label, value, origin)
        if not parts or parts[0].mode is not Mode.FREE or parts[0].kind not in (Dict, list, tuple):
            raise Unplaceable(
                Message("this would be a new part of a pickled object, which only its class can add", hint=_ELSEWHERE)
            )
        return self._extend(parts[0], rest, value, origin)

    def _extend(self, draft: Draft, rest: Sequence[str], value: Value, origin: Leaf | Branch | None) -> Spot:
        while True:
            label = self._separator.join(rest)
            if draft.kind is not Dict:
                _check_position(draft, rest[0])
            elif draft.style.is_flat and (draft.branch or not isinstance(origin, Branch)):
                self._check_fits_flat(origin)
                break
            elif (origin and origin.label == label) or not draft.is_free(rest[0]):
                break
            if len(rest) == 1 or (draft.branch is None and self._is_end_of_key(rest, origin)):
                break
            inner = Draft(None, draft.style.for_new_dict(rest[1]))
            self._fill(draft, rest[0], inner, origin)
            draft, rest = inner, rest[1:]
        return self._fill(draft, label, value, origin)

    def _check_fits_flat(self, origin: Leaf | Branch | None) -> None:
        """A dict that moves into a state dict must dissolve into keys, unless it was a value in one before."""
        if isinstance(origin, Branch) and origin.parent and not self._drafts.of(origin.parent).style.is_flat:
            part = next(iter(self._drafts.parts(self._drafts.of(origin))), None)
            if part and part.is_open_dict:
                raise Unplaceable

    def _fill(self, draft: Draft, label: str, value: Value, origin: Leaf | Branch | None) -> Spot:
        if not draft.is_free(label):
            raise Unplaceable("the file has something under this name that is not a tensor. Choose another name")
        is_home = origin is not None and origin.parent is draft.branch
        draft.put(label, value, origin.index if origin and is_home else None)
        return Spot(draft, label)


def _check_position(draft: Draft, name: str) -> None:
    number = as_integer(name)
    if number is None or not 0 <= number <= len(draft.keys) + _LARGEST_GAP:
        raise Unplaceable(
            Message(
                f"this is in a list, whose items are numbered from 0 and the next is {len(draft.keys)}", hint=_ELSEWHERE
            )
        )
