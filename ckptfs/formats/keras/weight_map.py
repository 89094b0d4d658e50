"""The JSON file that lists the shards of Keras weights.

model.weights.json                      its `weight_map` gives, for each group, the file or files that hold it
model_00001.weights.h5                  a shard. Keras opens model_00000.weights.h5 whether it is listed or not
.model_00001.weights.h5.1.weights.h5    a shard's alias, while a commit replaces it
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from ckptfs import storage
from ckptfs.errors import Damaged
from ckptfs.formats.interface import Location
from ckptfs.formats.publication import Detour
from ckptfs.regexes import lazy_regex
from ckptfs.storage import File
from ckptfs.tensors import limits

INDEX_SUFFIX, SHARD_SUFFIX = ".weights.json", ".weights.h5"
_ALIAS = lazy_regex(r"\.(.*)\.[0-9]+\.weights\.h5", re.DOTALL)
_NUMBERED = lazy_regex(r"(.*)_[0-9]{5}\.weights\.h5", re.DOTALL)


def shard_name(index: str, number: int) -> str:
    return f"{index.removesuffix('.json').replace('.weights', '')}_{number:05}{SHARD_SUFFIX}"


def unaliased(name: str) -> str:
    return found[1] if (found := _ALIAS.fullmatch(name)) else name


def is_shard_of(index: str, name: str) -> bool:
    """Whether Keras would give that name to a shard of `index`."""
    found = _NUMBERED.fullmatch(unaliased(name))
    return bool(found and f"{found[1]}_00000{SHARD_SUFFIX}" == shard_name(index, 0))


class WeightMap(NamedTuple):
    document: Mapping[str, Any]
    # The files of each group, whose name begins with a slash.
    groups: Mapping[str, Sequence[str]]

    @classmethod
    def read(cls, file: File) -> "WeightMap":
        limits.check(f"{file.path}: its size", file.size, limits.JSON_SIDE_FILE_BYTES)
        try:
            document = json.loads(bytes(file.read(0, file.size)))
            listed = document["weight_map"].items()
        except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
            raise Damaged(file.path, "is not JSON with a weight_map", "Copy or download it again") from None
        groups = {group: files if isinstance(files, list) else [files] for group, files in listed}
        for name in (name for files in groups.values() for name in files):
            if not isinstance(name, str) or name in ("", ".", "..") or "/" in name or not name.isprintable():
                raise Damaged(file.path, f"lists {name!r:.80}, which is not a file beside it", "Correct its weight_map")
        found = cls(document, groups)
        limits.check(f"{file.path}: its number of shards", len(found.shards), limits.SHARDS)
        return found

    @property
    def shards(self) -> list[str]:
        return sorted({name for files in self.groups.values() for name in files}, key=unaliased)

    def encode(self) -> bytes:
        return json.dumps({**self.document, "weight_map": self.groups}, indent=4).encode()

    def detour(self, location: Location, shards: Iterable[str]) -> Detour:
        """This map with `shards` under unused aliases."""
        aliases = {name: _unused_alias(location, name) for name in shards}
        groups = {group: [aliases.get(name, name) for name in files] for group, files in self.groups.items()}
        interim = WeightMap(self.document, groups).encode()
        return Detour({alias: name for name, alias in aliases.items()}, lambda sink: sink.write(interim))


def _unused_alias(location: Location, name: str) -> str:
    aliases = (f".{name}.{number}{SHARD_SUFFIX}" for number in count(1))
    return next(alias for alias in aliases if not storage.stat(location.path(alias)))
