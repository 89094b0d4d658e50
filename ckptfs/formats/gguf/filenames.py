"""How a GGUF file is recognised, and what the parts of a split model are called: model-00001-of-00003.gguf."""

import re

from ckptfs.regexes import lazy_regex
from ckptfs.tensors import limits

MAGIC = b"GGUF"
SUFFIX = ".gguf"

_PART = lazy_regex(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)


def parts_named_like(name: str) -> list[str]:
    """All the names of the set that `name` is named as a part of, or else only itself."""
    match = _PART.fullmatch(name)
    if match is None or not 1 <= int(match[2]) <= int(match[3]) <= limits.SHARDS:
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{SUFFIX}" for number in range(1, int(match[3]) + 1)]


def stem_of(name: str) -> str:
    return match[1] if (match := _PART.fullmatch(name)) else name.removesuffix(SUFFIX)


def alias(name: str) -> str:
    """A hidden second name that a part has during a rollback."""
    return f".{name}.new"
