"""The text of errors, refusals and warnings, which names its way out as the command line does, or as Python does.

Both classes are strings, and read as on the command line. `for_python` gives the other reading. An f-string keeps
only the first, so build on them with `+`, `phrase` or `Message`.
"""

import re
from typing import Any

# A test checks these tables against the verbs and the API, for every flag and command that a phrase names.
# Without a value shown, these still read `to=` in Python, where the other flags read `overwrite=True`.
_TAKE_VALUES = {
    *("--depth", "--exclude", "--sort", "--top"),
    *("--atol", "--axes", "--axis", "--drop", "--fill", "--format", "--initial", "--keep", "--keep-best", "--last"),
    *("--max-shard-size", "--metric", "--prefix", "--role", "--rtol", "--sizes", "--step-pattern", "--to", "--weights"),
}
# The commands that are calls of the same name. Any other is still to be typed in a shell.
_CALLS = {
    *("average", "cast", "check", "commit", "convert", "diff", "discard", "fit", "freeze", "gc", "graft", "info"),
    *("plot", "rename", "repair", "resize", "restore", "rollback", "snapshot", "stats", "steps", "strip", "thaw"),
    *("layers", "undo", "zero"),
}
_OTHERWISE_NAMED = {
    "--as": "as_=",
    "--keep-every": "retention.multiples_of(N)",
    "--keep-last": "retention.largest(N)",
    "--keep-last N": "retention.largest(N)",
    "--keep-one-per": "retention.one_per(N)",
    "ckptfs repair DIR": "ckptfs.repair(DIR)",
    "commit MODEL_DIR": "ckptfs.open(MODEL_DIR).commit()",
    "cp": "copy()",
    "mv": "move()",
    "promote-ema": "promote_ema()",
    "reset-optimizer": "reset_optimizer()",
    "set": "ck[path] = value",
    "status": "changes()",
    "tensors": "select()",
    "tensors --json": "describe(path)",
    "thaw PATH": "thaw(PATH)",
    "thaw {}": "thaw({!r})",
}


class Phrase(str):
    """Words that read differently in Python."""

    python: str

    def __add__(self, other: str) -> "Phrase":
        return phrase("{}{}", self, other)

    def __radd__(self, other: str) -> "Phrase":
        return phrase("{}{}", other, self)


def phrase(template: str, *values: object, python: str | None = None) -> Phrase:
    """Our own words, with each flag or command in backticks, and a `{}` for each value. Values are never rewritten.

    `python` is a template to use there instead, for a way out that is wholly different.
    """
    texts = [str(value) if isinstance(value, Exception) else value for value in values]
    if python is None:
        python = re.sub("`([^`]*)`", lambda typed: _as_python(typed[1]), template)
    return _either(template.replace("`", "").format(*texts), python.format(*map(for_python, texts)))


def _either(command_line: str, python: str) -> Phrase:
    words = Phrase(command_line)
    words.python = python
    return words


def _as_python(typed: str) -> str:
    if typed in _OTHERWISE_NAMED:
        return _OTHERWISE_NAMED[typed]
    if typed.startswith("--"):
        flag, _, value = typed.partition(" ")
        value = repr(value) if value and not value.isupper() else value
        return f"{flag[2:].replace('-', '_')}={value or ('' if flag in _TAKE_VALUES else 'True')}"
    command = typed.removeprefix("ckptfs ")
    verb, *flags = re.split(" (?=--)", command)
    return f"{verb}({', '.join(map(_as_python, flags))})" if verb in _CALLS else f"ckptfs {command}"


class Message(Phrase):
    """`subject: cause. hint`: the file or tensor, what is wrong with it, and the way out.

    A lone argument is the cause. A cause that is itself a Message, or an error with one, hands its parts on.
    """

    subject: str | None
    cause: str
    hint: str | None

    def __new__(cls, subject: object, cause: object = None, hint: str | None = None) -> "Message":
        about, why = (None, subject) if cause is None else (subject, cause)
        name, reason = None if about is None else _text(about), _text(why)
        if isinstance(reason, Message):
            hint = _joined(reason.hint, ". ", hint or None)
            if name is None:
                name, reason = reason.subject, reason.cause
            else:
                reason = _joined(reason.subject, ": ", reason.cause) or ""
        whole = _joined(_joined(name, ": ", reason), ". ", hint or None)
        self = super().__new__(cls, whole)
        self.subject, self.cause, self.hint = name, reason, hint or None
        self.python = for_python(whole)
        if hint and not for_python(hint):  # Python has no such way out
            self.python = self.python.removesuffix(". ")
        return self

    def __add__(self, other: str) -> "Message":
        if self.hint is None:
            return Message(self.subject, self.cause + other)
        return Message(self.subject, self.cause, self.hint + other)

    def in_python(self) -> "Message":
        return Message(*for_python([self.subject, self.cause, self.hint]))

    def to_json(self) -> list[Any]:
        return [part and [part, for_python(part)] for part in (self.subject, self.cause, self.hint)]

    @classmethod
    def from_json(cls, parts: list[Any]) -> "Message":
        return cls(*(part and _either(*part) for part in parts))


def _text(value: object) -> str:
    return value if isinstance(value, str) else str(value)


def _joined(first: str | None, between: str, second: str | None) -> str | None:
    return second if first is None else first if second is None else first + between + second


def for_python(data: Any) -> Any:
    """Text, or lists and dictionaries that hold some, in plain strings that read as Python's users need."""
    if isinstance(data, Phrase):
        return data.python
    if isinstance(data, list):
        return [for_python(item) for item in data]
    if isinstance(data, dict):
        return {key: for_python(value) for key, value in data.items()}
    return data
