"""The step, epoch or version in a checkpoint's name."""

import re

# TensorFlow appends `-STEP`. Keras callbacks put the epoch anywhere, often before a loss: weights.05-0.23.ckpt.
_STEP_NUMBERS = (
    re.compile(r"-([0-9]{1,30})\Z"),
    re.compile(r"epoch[-_=]?[0-9]+[-_]step[-_=]?([0-9]{1,30})(?![0-9])", re.IGNORECASE),
    re.compile(r"(?:epoch|step|iter|ckpt|checkpoint)[-_=.]?([0-9]{1,30})(?![0-9])", re.IGNORECASE),
    re.compile(r"(?<![^\W_])(?<![0-9]\.)([0-9]{1,30})(?![^\W_]|\.[0-9])"),
)


def number_match(name: str) -> re.Match[str] | None:
    """Its first group is the number."""
    return next(filter(None, (pattern.search(name) for pattern in _STEP_NUMBERS)), None)
