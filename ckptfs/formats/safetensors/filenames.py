"""What the files of a sharded set are called.

    model.safetensors.index.json                      the index; `model` is the stem
    model-00001-of-00002.safetensors                  a shard, though an index may list any name
    .model-00001-of-00002.safetensors.1.safetensors   its alias, while a commit replaces it

An alias is hidden from loaders that glob, and keeps the extension for those that judge by it.
"""

import posixpath
import re

from ckptfs.regexes import lazy_regex

SUFFIX = ".safetensors"
INDEX_MARK = SUFFIX + ".index"
INDEX_SUFFIX = INDEX_MARK + ".json"

_NUMBERED = lazy_regex(r"(.*)-\d{5,}-of-\d{5,}\.safetensors", re.DOTALL)
_ALIAS = lazy_regex(r"\.(.*\.safetensors)\.\d+\.safetensors", re.DOTALL)


def stem_of(anchor: str) -> str:
    """The variant model.fp16 has the index model.safetensors.index.fp16.json."""
    return anchor.removesuffix(SUFFIX).removesuffix(".json").replace(INDEX_MARK, "", 1)


def shard_name(stem: str, number: int, count: int) -> str:
    return f"{stem}-{number:05}-of-{count:05}{SUFFIX}"


def shard_stem(name: str) -> str | None:
    """The stem of the set that a numbered shard is named after."""
    match = _NUMBERED.fullmatch(name)
    return match[1].removesuffix(SUFFIX) if match else None


def alias(name: str, number: int) -> str:
    directory, base = posixpath.split(name)
    return posixpath.join(directory, f".{base}.{number}{posixpath.splitext(base)[1]}")


def unaliased(name: str) -> str:
    directory, base = posixpath.split(name)
    match = _ALIAS.fullmatch(base)
    return posixpath.join(directory, match[1]) if match else name
