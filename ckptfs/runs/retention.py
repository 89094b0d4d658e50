"""Rules for which steps to keep. A rule is a pure function from step numbers to the set of those that it keeps."""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ckptfs.errors import UsageError

Rule = Callable[[Collection[int]], set[int]]


@dataclass(frozen=True)
class _Largest:
    n: int

    def __call__(self, steps: Collection[int]) -> set[int]:
        return set(sorted(set(steps))[-self.n :])


def largest(n: int) -> Rule:
    """Keep the `n` largest steps."""
    return _Largest(_at_least_one(n))


def goes_by_rank(rule: Rule) -> bool:
    """Whether only the order of the numbers matters to it."""
    return isinstance(rule, _Largest)


def multiples_of(n: int) -> Rule:
    """Keep the steps that are multiples of `n`. Step 0 is one."""
    n = _at_least_one(n)
    return lambda steps: {step for step in steps if step % n == 0}


def one_per(n: int) -> Rule:
    """Keep the largest step in each of [0, n], (n, 2n], (2n, 3n] and so on."""
    n = _at_least_one(n)
    return lambda steps: set({max(step - 1, 0) // n: step for step in sorted(steps)}.values())


def union(*rules: Rule) -> Rule:
    """Keep what any of `rules` keeps."""
    if not rules:
        raise UsageError("a union of no rules would keep nothing", hint="Give it at least one")
    return lambda steps: {step for rule in rules for step in rule(steps)}


def negation(rule: Rule) -> Rule:
    """Keep what `rule` does not."""
    return lambda steps: set(steps) - set(rule(steps))


def _at_least_one(n: int) -> int:
    if not hasattr(n, "__index__") or n < 1:
        raise UsageError(f"{n!r}", "a rule for keeping steps needs a whole number of at least 1")
    return operator.index(n)
