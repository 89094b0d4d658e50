"""How much two paths look like names of one variable."""

import re
from difflib import SequenceMatcher
from functools import lru_cache
from typing import NamedTuple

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
COMMON_LEAVES = frozenset().union(*_SAME_LEAVES)
_ADDED_ENDING = re.compile(r"e?s|\d+")
_ALIKE_SCOPES = 0.6
# What a scope that was only put in or left out counts for.
_INSERTION = 0.8
_LONGEST_COMPARED = 200


class Name(NamedTuple):
    """A path less what often changes with nothing else: case, punctuation and TensorFlow's `:0`."""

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


def leaves_agree(old: str, new: str) -> bool:
    if old == new or any(old in group and new in group for group in _SAME_LEAVES):
        return True
    # A plural or a number may come or go. A changed letter or digit is another variable: weight_ih, beta1_power.
    short, long = sorted((old, new), key=len)
    return bool(_letters(short)) and long.startswith(short) and bool(_ADDED_ENDING.fullmatch(long[len(short) :]))


def likeness(old: Name, new: Name) -> float:
    """0 unless they are alike; above that, more is better. Numbers are left out, so `dense_1` ties with `dense_2`."""
    if not leaves_agree(old.leaf, new.leaf):
        return 0
    first, second, shared = list(map(_letters, old.scopes)), list(map(_letters, new.scopes)), 0
    shares_layer = bool(first and second) and first[-1] == second[-1] != ""
    for end in (-1, 0):
        while first and second and first[end] == second[end]:
            del first[end], second[end]
            shared += 1
    rest = _ratio("".join(first), "".join(second)) if bool(first) == bool(second) else _INSERTION
    is_distinctive = old.leaf == new.leaf and bool(_letters(old.leaf)) and _letters(old.leaf) not in COMMON_LEAVES
    if shares_layer or is_distinctive:
        # Two prefixes that merely share some letters are equally unrelated.
        return shared + (rest if rest >= _ALIKE_SCOPES else _ALIKE_SCOPES / 2)
    return shared + rest if rest >= _ALIKE_SCOPES else 0
