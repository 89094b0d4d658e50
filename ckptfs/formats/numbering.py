"""The step, epoch or version in a checkpoint's name."""

import re
from typing import NamedTuple

from ckptfs.errors import UsageError

# TensorFlow appends `-STEP`. Keras callbacks put the epoch anywhere, often before a loss: weights.05-0.23.ckpt.
_STEP_NUMBERS = (
    re.compile(r"-([0-9]{1,30})\Z"),
    re.compile(r"epoch[-_=]?[0-9]+[-_]step[-_=]?([0-9]{1,30})(?![0-9])", re.IGNORECASE),
    re.compile(r"(?:epoch|step|iter|ckpt|checkpoint)[-_=.]?([0-9]{1,30})(?![0-9])", re.IGNORECASE),
    re.compile(r"(?<![^\W_])(?<![0-9]\.)([0-9]{1,30})(?![^\W_]|\.[0-9])"),
)
# A directory is deleted whole, so its name must say that it is a step: run-1 and seed_42 are not.
_STEP_DIRECTORY = re.compile(
    r"(?:.*(?:checkpoint|ckpt|epoch|iter|iteration|snapshot|step)[-_=.]?|(?:export|model|v)[-_.]?)?([0-9]{1,30})",
    re.IGNORECASE,
)
# These number things that exist side by side.
_COUNTS_PARTS = re.compile(
    r"(?<![a-z])(consolidated|fold|layer|part|rank|rng_state|seed|shard)[-_=.]?\Z", re.IGNORECASE
)
_EPOCH_BEFORE_STEP = re.compile(r"(?<=epoch)[-_=]?[0-9]+(?=[-_]step[-_=]?\Z)", re.IGNORECASE)
# Such as a loss, which differs from step to step.
_FIGURE = re.compile(r"-?[0-9]+(\.[0-9]+)?(e-?[0-9]+)?")


class Number(NamedTuple):
    value: int
    # What the names of its neighbours have in common. Only numbers of one series can be compared.
    series: str


class Numbering:
    def __init__(self, pattern: str | None = None) -> None:
        """The number is what `pattern`'s first group finds in a name, or with no group, what all of it finds."""
        self.pattern = pattern
        try:
            self._regex = None if pattern is None else re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(f"{pattern}: not a regular expression ({error}). Write it like 'it(\\d+)'") from None

    def of_file(self, name: str) -> Number | None:
        if self._regex:
            return self._by_pattern(self._regex, name)
        match = number_match(name)
        return None if match is None or _COUNTS_PARTS.search(name, 0, match.start(1)) else _number(match)

    def of_directory(self, name: str) -> Number | None:
        if self._regex:
            return self._by_pattern(self._regex, name)
        match = _STEP_DIRECTORY.fullmatch(name)
        return _number(match) if match else None

    def _by_pattern(self, regex: re.Pattern[str], name: str) -> Number | None:
        match = regex.search(name)
        if match is None:
            return None
        digits = next(filter(None, match.groups() or [match[0]]), "")
        if not re.fullmatch("[0-9]{1,30}", digits):
            raise UsageError(
                f"{self.pattern}: finds {digits!r} in {name}, which is not a number. "
                "Put a group around the digits, as in 'it(\\d+)'"
            )
        return Number(int(digits), "")


def number_match(name: str) -> re.Match[str] | None:
    """Its first group is the number."""
    return next(filter(None, (pattern.search(name) for pattern in _STEP_NUMBERS)), None)


def _number(match: re.Match[str]) -> Number:
    before, after = match.string[: match.start(1)], match.string[match.end(1) :]
    return Number(int(match[1]), f"{_EPOCH_BEFORE_STEP.sub('*', before)}*{_FIGURE.sub('*', after)}")
