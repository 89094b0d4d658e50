"""Metadata: the values in a checkpoint that are not tensors, and the paths that name them.

A value is what JSON can hold, or `Unshown`. A path is keys and list indexes, escaped as file names and joined by `/`.
"""

import enum
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ckptfs.regexes import lazy_regex
from ckptfs.tensors import limits
from ckptfs.tensors.paths import encode, join

_ESCAPED = lazy_regex(r"[%/\0\ud800-\udfff]|^\.(?=\.?\Z)")
_EMPTY = "%"
# Staged as "flat", it has a checkpoint with a `flat_form` written in that form. No file stores it.
LAYOUT = "__layout__"


class _Removed(enum.Enum):
    REMOVED = enum.auto()


# In place of a value: there is none, or it is to be deleted.
REMOVED = _Removed.REMOVED


@dataclass(frozen=True)
class Unshown:
    """A value that JSON cannot hold, or only running code could show. It is listed by its class, and left alone."""

    class_name: str


def path_of(keys: Iterable[object]) -> str:
    return "/".join(
        _ESCAPED.sub(lambda match: "%" + encode(match[0]).hex("%").upper(), str(key)) or _EMPTY for key in keys
    )


def keys_of(path: str) -> list[str]:
    return ["" if part == _EMPTY else _unescaped(part) for part in path.split("/") if part]


def _unescaped(part: str) -> str:
    if "%" not in part:
        return part
    from urllib.parse import unquote

    return unquote(part, errors="surrogateescape")


def to_text(value: Any) -> str:
    """Its JSON. Two values are the same if these are: 1, 1.0 and true differ, and NaN is NaN."""
    return json.dumps(shown(value))


def shown(value: Any) -> Any:
    return f"<{value.class_name}>" if isinstance(value, Unshown) else value


def for_json(value: Any) -> Any:
    """As strict JSON can hold it: NaN and the infinities become their names."""
    return json.loads(to_text(value), parse_constant=str)


def flatten(path: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The values within `value`, by path. A list of plain values is one value, and so is an empty object."""
    if depth < limits.METADATA_DEPTH and isinstance(value, dict) and value:
        items: Iterable[tuple[object, Any]] = value.items()
    elif depth < limits.METADATA_DEPTH and isinstance(value, list) and any(isinstance(item, dict) for item in value):
        items = enumerate(value)
    else:
        yield path, value
        return
    for key, item in items:
        yield from flatten(join(path, path_of([key])), item, depth + 1)


def list_index(key: str) -> int | None:
    return int(key) if re.fullmatch("0|[1-9][0-9]{0,11}", key) else None


def look_up(value: Any, keys: Iterable[str]) -> Any:
    """What is at `keys` within `value`, or REMOVED."""
    for key in keys:
        if isinstance(value, dict):
            value = value.get(key, REMOVED)
        elif isinstance(value, list) and (index := list_index(key)) is not None and index < len(value):
            value = value[index]
        else:
            return REMOVED
    return value
