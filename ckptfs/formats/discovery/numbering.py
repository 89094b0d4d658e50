"""What a checkpoint's name says: its step, epoch or version, the series that it belongs to, and any metric."""

import re
from typing import NamedTuple

from ckptfs.errors import UsageError
from ckptfs.regexes import lazy_regex

_DIGITS = r"[-_=.]?([0-9]{1,30})(?![0-9])"
# max_epoch50 is a setting.
_NO_SETTING = r"(?<!max)(?<!max_)(?<!num_)(?<!warmup_)"
_STEP = lazy_regex(rf"{_NO_SETTING}(?:step|iter|iteration){_DIGITS}", re.IGNORECASE)
_EPOCH = lazy_regex(rf"{_NO_SETTING}epoch{_DIGITS}", re.IGNORECASE)
_CHECKPOINT = lazy_regex(rf"(?:ckpt|checkpoint){_DIGITS}", re.IGNORECASE)
# What TensorFlow appends, as opposed to the end of 1e-4.
_FINAL = lazy_regex(r"(?<![0-9]e)-([0-9]{1,30})\Z")
# Keras callbacks put the epoch anywhere, often before a loss: weights.05-0.23.ckpt.
_ALONE = lazy_regex(r"(?<![^\W_])(?<![0-9]\.)(?<![0-9]e-)([0-9]{1,30})(?![^\W_]|\.[0-9])")
# A directory is deleted whole, so its name must say that it is a step: run-1 and seed_42 are not.
_STEP_DIRECTORY = lazy_regex(
    r"(?:.*(?:checkpoint|ckpt|epoch|iter|iteration|snapshot|step)[-_=.]?|(?:export|model|v)[-_.]?)?([0-9]{1,30})",
    re.IGNORECASE,
)
# These number things that exist side by side.
_COUNTS_PARTS = lazy_regex(
    r"(?<![a-z])(consolidated|fold|layer|part|rank|rng_state|seed|shard|split|trial)[-_=.]?\Z", re.IGNORECASE
)
# Unlike epoch-3-of-10, a shard's number is padded.
_SHARD = lazy_regex(r"(?<![0-9])0[0-9]{3,5}[-_]of[-_]0[0-9]{3,5}(?![0-9])")
_COUNTS_STEPS = lazy_regex(
    r"(checkpoints?|ckpt|epoch|iter|iteration|snapshot|step|(?<![a-z])(cp|e|ep|it))[-_=.]?\*"
    r"|\*[-_]?(epoch(?!s)|iter|step)|(\A|net_?)[gd][-_]\*|\*_net",
    re.IGNORECASE,
)

LOWER_IS_BETTER = "loss|error|err|wer|cer|ppl|perplexity|mae|mse|rmse|fid|nll"
HIGHER_IS_BETTER = "accuracy|acc|auc|auroc|f1|bleu|rouge|dice|miou|iou|map|precision|recall|psnr|ssim|reward"
_DECIMAL = r"-?[0-9]{1,30}\.[0-9]{1,30}(?:e-?[0-9]{1,3})?"
# Only a figure that is surely a measurement may differ within a series. Any other, as in lr0.001, is a setting.
_NAMED_METRIC = lazy_regex(
    rf"(?<![a-z])((?:(?:val|valid|eval|test|train)_?)?(?:{LOWER_IS_BETTER}|{HIGHER_IS_BETTER}|score|metric)"
    rf"|val_[a-z][a-z0-9_]*(?==))[-_=]?({_DECIMAL})",
    re.IGNORECASE,
)
# Straight after the number, or after another such figure.
_BARE_METRIC = lazy_regex(r"(?<=[*#])([-_])(-?[0-9]{1,30}\.([0-9]{2,30}))(?![0-9]|e-?[0-9])")
# With as many decimals a figure is not rounded, and their count varies.
_UNROUNDED = 7


class Number(NamedTuple):
    value: int
    # What the names of its neighbours have in common, with * for the number and # for a metric.
    # Only numbers of one series can be compared.
    series: str
    # If the name has both an epoch and a step. Steps may then start again in each epoch.
    epoch: int | None = None
    # As written, with any leading zeros.
    digits: str = ""
    # The figures in the name, each with what it measures, or with "" if the name does not say.
    metrics: tuple[tuple[str, float], ...] = ()

    @property
    def order(self) -> tuple[int, ...]:
        return (self.value,) if self.epoch is None else (self.epoch, self.value)

    @property
    def is_surely_a_step(self) -> bool:
        """Whether the name or the user's pattern says so. In resnet_18 and model_2 it could count anything."""
        return not self.series or bool(_COUNTS_STEPS.search(self.series))


class Numbering:
    def __init__(self, pattern: str | None = None) -> None:
        """The number is what `pattern`'s first group finds in a name, or with no group, what all of it finds."""
        self.pattern = pattern
        try:
            self._regex = None if pattern is None else re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(pattern, f"not a regular expression ({error})", "Write it like 'it(\\d+)'") from None

    def of_file(self, name: str) -> Number | None:
        if self._regex:
            return self._by_pattern(self._regex, name)
        if _SHARD.search(name):
            return None
        matches = (pattern.search(name) for pattern in (_FINAL, _STEP, _EPOCH, _CHECKPOINT, _ALONE))
        counting = (match for match in matches if match and not _COUNTS_PARTS.search(name, 0, match.start(1)))
        return next(map(_number, counting), None)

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
                self.pattern,
                f"finds {digits!r} in {name}, which is not a number",
                "Put a group around the digits, as in 'it(\\d+)'",
            )
        return Number(int(digits), "")


def _number(match: re.Match[str]) -> Number:
    name = match.string
    series = f"{name[: match.start(1)]}*{name[match.end(1) :]}"
    epoch = _EPOCH.search(series) if match.span(1) in (step.span(1) for step in _STEP.finditer(name)) else None
    if epoch:
        series = f"{series[: epoch.start(1)]}*{series[epoch.end(1) :]}"
    metrics = [(found[1].lower(), float(found[2])) for found in _NAMED_METRIC.finditer(series)]
    series = _NAMED_METRIC.sub(lambda found: found[0].removesuffix(found[2]) + "#", series)
    while found := _BARE_METRIC.search(series):
        metrics.append(("", float(found[2])))
        # A trainer rounds every step's figure alike. 0.01 and 0.001 are two settings.
        decimals = "#" * min(len(found[3]), _UNROUNDED)
        series = f"{series[: found.start(2)]}#.{decimals}{series[found.end(2) :]}"
    return Number(int(match[1]), series, int(epoch[1]) if epoch else None, match[1], tuple(metrics))
