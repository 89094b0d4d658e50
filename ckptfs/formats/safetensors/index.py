"""The index of a sharded set: {"metadata": {"total_size": bytes}, "weight_map": {key: file}}."""

import io
import json
import posixpath
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any

from ckptfs import storage
from ckptfs.errors import Corrupt, Damaged, FormatError
from ckptfs.formats.discovery.unrecognised import refuse_placeholder
from ckptfs.formats.interface import Location
from ckptfs.formats.publication import Detour
from ckptfs.formats.safetensors.filenames import alias
from ckptfs.storage import File, Sink
from ckptfs.tensors import limits
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.ranges import Unreadable
from ckptfs.tensors.tensor import Tensor

UNKNOWN = DType("unknown", "opaque", 0, "|V")
# So many bytes of a packed index, or keys of a new one, are handled at once.
_PIECE = 4096


@dataclass(frozen=True)
class Index:
    document: dict[str, Any] = field(default_factory=lambda: {"metadata": {"total_size": 0}, "weight_map": {}})
    # The text as it was read, compressed: for a large model it is megabytes, and seldom needed again.
    packed: bytes = b""

    @property
    def text(self) -> bytes:
        return self.packed and zlib.decompress(self.packed)

    def pieces(self) -> Iterator[bytes]:
        """`text`, a little at a time."""
        inflate = zlib.decompressobj().decompress
        return (inflate(self.packed[start : start + _PIECE]) for start in range(0, len(self.packed), _PIECE))

    @property
    def weight_map(self) -> dict[str, str]:
        found: dict[str, str] = self.document["weight_map"]
        return found

    @property
    def shard_names(self) -> list[str]:
        return sorted(set(self.weight_map.values()))

    def total(self, name: str) -> int | None:
        metadata = self.document.get("metadata")
        value = metadata.get(name) if isinstance(metadata, dict) else None
        return value if isinstance(value, int) else None

    def updated(self, weight_map: Mapping[str, str], totals: Mapping[str, int]) -> bytes:
        """With another map, and with those of `totals` that it has. All else is kept."""
        document = {**self.document, "weight_map": weight_map}
        if isinstance(metadata := document.get("metadata"), dict):
            document["metadata"] = {name: totals.get(name, value) for name, value in metadata.items()}
        if self.packed and document == self.document:
            return self.text
        text = io.BytesIO()
        for number, (name, value) in enumerate(document.items()):
            pieces = _map_text(value) if name == "weight_map" else [json.dumps(value, indent=2)]
            for piece in chain([",\n" if number else "{\n", json.dumps(name), ": "], pieces):
                text.write(piece.encode().replace(b"\n", b"\n  "))
        text.write(b"\n}\n")
        return text.getvalue()

    def detour(
        self, location: Location, shards: Iterable[str], weight_map: Mapping[str, str], totals: Mapping[str, int]
    ) -> Detour:
        """An index that lists `shards` under unused aliases."""
        aliases = {name: _unused_alias(location, name) for name in shards}

        def write(sink: Sink) -> None:
            sink.write(self.updated({key: aliases.get(name, name) for key, name in weight_map.items()}, totals))

        return Detour({other: name for name, other in aliases.items()}, write)


def _map_text(weight_map: Mapping[str, str]) -> Iterator[str]:
    """Sorted, and as with `indent=2`, for which the library has only its slow encoder."""
    keys = sorted(weight_map)
    for start in range(0, len(keys), _PIECE):
        yield ",\n  " if start else "{\n  "
        piece = {key: weight_map[key] for key in keys[start : start + _PIECE]}
        yield json.dumps(piece, separators=(",\n  ", ": "))[1:-1]
    yield "\n}" if keys else "{}"


def _unused_alias(location: Location, name: str) -> str:
    aliases = (alias(name, number) for number in count(1))
    return next(candidate for candidate in aliases if not storage.stat(location.path(candidate)))


def lost_tensor(key: str, why: str) -> Tensor:
    """One that an index lists and no shard describes."""
    return Tensor(UNKNOWN, (), Unreadable(1, Damaged(key, why)), key, stored_size=0)


def read_index(file: File) -> Index:
    try:
        return _parse(file)
    except FormatError as error:
        refuse_placeholder(file)
        raise type(error)(file.path, error, "Copy or download it again") from None


def _parse(file: File) -> Index:
    limits.check("its size", file.size, limits.SAFETENSORS_HEADER_BYTES)
    text = file.read()
    packed = zlib.compress(text, 1)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise Corrupt("truncated, or not valid JSON") from None
    weight_map = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(weight_map, dict) or not {str}.issuperset(map(type, weight_map.values())):
        raise FormatError("has no weight_map from tensors to files")
    limits.check("the number of tensors", len(weight_map), limits.TENSORS)
    plain = {name: _plain_name(name) for name in set(weight_map.values())}
    limits.check("the number of shards", len(plain), limits.SHARDS)
    for key, name in weight_map.items():
        weight_map[key] = plain[name]
    return Index(document, packed)


def _plain_name(name: str) -> str:
    plain = posixpath.normpath(name)
    if not name.isprintable() or plain.partition("/")[0] in ("", ".", ".."):
        raise FormatError(f"names the shard {name[:200]!r}, which is not a file in its directory")
    return plain
