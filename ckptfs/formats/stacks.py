"""Finding stacks of layers by their paths: scopes side by side that differ only in a number at the end."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckptfs.regexes import lazy_regex
from ckptfs.tensors.paths import leaf, parent, scopes_of
from ckptfs.text import natural_order

_NUMBERED = lazy_regex(r"(|.*[^0-9])([0-9]{1,4})", re.DOTALL)


class StackedLayer(NamedTuple):
    number: int
    # The path that its tensors are under, if it has any.
    scope: str
    name: str | None = None
    class_name: str | None = None


class Stack(NamedTuple):
    # What the paths of its layers start with, such as `model/layers/` or `encoder/layer_`.
    prefix: str
    # Numbered without gaps. One that has no tensors, such as an activation, has its place too.
    layers: Sequence[StackedLayer]
    # Whether the first has no number, as in dense, dense_1.
    starts_bare: bool = False
    # The least number of digits.
    width: int = 1

    @property
    def scope(self) -> str:
        """What the user calls it."""
        return self.prefix.rstrip("/_-")

    def scope_at(self, number: int) -> str:
        return self.prefix[:-1] if self.starts_bare and not number else f"{self.prefix}{number:0{self.width}}"


def split_number(path: str) -> tuple[str, str] | None:
    """What comes before the digits at the end of a path, and those."""
    match = _NUMBERED.fullmatch(path)
    return (match[1], match[2]) if match else None


def find_stacks(paths: Iterable[str]) -> list[Stack]:
    """All of them, even those of one layer and those inside another's layers."""
    scopes = scopes_of(paths)
    series: dict[str, list[str]] = {}
    for prefix, digits in filter(None, map(split_number, scopes)):
        series.setdefault(prefix, []).append(digits)
    stacks = []
    for prefix in sorted(series, key=natural_order):
        numbers, width = sorted(map(int, series[prefix])), min(map(len, series[prefix]))
        width = width if any(digits.startswith("0") for digits in series[prefix]) else 1
        starts_bare = numbers[0] > 0 and prefix.endswith("_") and prefix[:-1] in scopes
        first = 0 if starts_bare or leaf(prefix) in ("", "layer_with_weights-") else numbers[0]
        stack = Stack(prefix, (), starts_bare, width)
        if all(stack.scope_at(int(digits)) == prefix + digits for digits in series[prefix]):
            layers = [StackedLayer(number, stack.scope_at(number)) for number in range(first, numbers[-1] + 1)]
            stacks.append(Stack(prefix, layers, starts_bare, width))
    return stacks


def outermost(stacks: Sequence[Stack]) -> list[Stack]:
    layers = {layer.scope for stack in stacks for layer in stack.layers}
    return [stack for stack in stacks if layers.isdisjoint(scopes_of([parent(stack.prefix) + "/"]))]
