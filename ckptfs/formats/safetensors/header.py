"""The header of one file.

    length (u64) | JSON, padded with spaces | data

The JSON maps each key to its dtype, shape and data_offsets [begin, end), and `__metadata__` to a map of strings.
The library loads a file only if those ranges tile its data exactly.
"""

import hashlib
import json
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from json.encoder import encode_basestring
from typing import Any, NamedTuple

from ckptfs.errors import Corrupt, FormatError
from ckptfs.formats.safetensors.dtypes import BY_CODE, bits_of
from ckptfs.storage import Source
from ckptfs.tensors import limits
from ckptfs.tensors.tensor import Shape
from ckptfs.text import format_shape

METADATA_KEY = "__metadata__"
ALIGNMENT = 8

_LARGEST_ALIGNMENT = 1 << 21
_NUMBERS = 1 << 64
_LEAST_ROOM, _MOST_ROOM = 4 << 10, 1 << 20
_FIELDS = ("dtype", "shape", "data_offsets")

Metadata = Mapping[str, str] | None


# Never changed, but not frozen: one is made for every tensor, which would take three times as long.
@dataclass(slots=True, unsafe_hash=True)
class Entry:
    code: str
    shape: Shape
    begin: int
    end: int
    # Fields that the format does not define, but allows.
    extra: Mapping[str, object] | None = None


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: Metadata
    # Where the data starts, and the multiple that its writer padded that to.
    size: int
    alignment: int
    digest: bytes


def starts_as_header(file: Source) -> bool:
    start = file.read(0, 64)
    is_possible = int.from_bytes(start[:8], "little") <= limits.SAFETENSORS_HEADER_BYTES
    return start[8:10] == b'{"' or (is_possible and start[8:].lstrip().startswith(b"{"))


def read_header(file: Source) -> Header:
    if not starts_as_header(file):
        raise FormatError("not a safetensors file")
    length = int.from_bytes(file.read(0, 8), "little")
    limits.check("the size of its header", length, limits.SAFETENSORS_HEADER_BYTES)
    size = 8 + length
    if file.size < size:
        raise Corrupt(f"truncated at {file.size:,} bytes, inside its header of {size:,}")
    try:
        stored = file.read(8, length)
        digest, text = hashlib.sha256(stored).digest(), stored.decode()
        del stored
        entries = json.loads(text, object_hook=_as_entry)
    except (ValueError, RecursionError):
        raise Corrupt("its header is not valid JSON") from None
    if not isinstance(entries, dict):
        raise Corrupt("its header is not a map of tensors")
    metadata = entries.pop(METADATA_KEY, None)
    if metadata is not None and not (isinstance(metadata, dict) and all(type(v) is str for v in metadata.values())):
        raise Corrupt(f"its {METADATA_KEY} is not a map of strings")
    _check(entries)
    is_padded_further = text.endswith(" " * ALIGNMENT)
    alignment = min(size & -size, _LARGEST_ALIGNMENT) if is_padded_further else ALIGNMENT
    return Header(entries, metadata, size, max(alignment, ALIGNMENT), digest)


def repeated_keys(file: Source, header: Header) -> list[str]:
    """Those that the header has more than once. Only the last of each is in `header.entries`."""
    pairs = json.loads(
        file.read(8, header.size - 8).decode(), object_pairs_hook=lambda pairs: [key for key, _ in pairs]
    )
    return [key for key, times in Counter(pairs).items() if times > 1]


def _as_entry(fields: dict[str, Any]) -> object:
    """Called as the parser goes, so that it never holds a dict and two lists for every tensor."""
    code, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if type(code) is not str or type(shape) is not list or type(offsets) is not list or len(offsets) != 2:
        return fields
    begin, end = offsets
    if type(begin) is not int or type(end) is not int or not (0 <= begin < _NUMBERS and 0 <= end < _NUMBERS):
        return fields
    try:
        code, shape = _shared(code, *shape)
    except TypeError:
        return fields
    extra = {name: value for name, value in fields.items() if name not in _FIELDS} if len(fields) > 3 else None
    return Entry(code, shape, begin, end, extra)


@lru_cache(maxsize=256, typed=True)
def _shared(code: str, *shape: Any) -> tuple[str, Shape]:
    """The same two objects for all the tensors that are alike. Raises TypeError if `shape` is none."""
    if not all(type(length) is int and 0 <= length < _NUMBERS for length in shape):
        raise TypeError("not a shape")
    return code, shape


def _check(entries: Mapping[str, object]) -> None:
    passed = set()
    for key, entry in entries.items():
        if not isinstance(entry, Entry) or entry.begin > entry.end:
            raise Corrupt(f"the entry of {key[:200]} is not a dtype, a shape and two ascending offsets")
        size = entry.end - entry.begin
        if (kind := (entry.code, entry.shape, size)) not in passed:
            dtype = BY_CODE.get(entry.code)
            limits.check_shape(key, entry.shape, dtype.itemsize if dtype else 1)
            if size > limits.TENSOR_BYTES or (dtype and math.prod(entry.shape) * bits_of(dtype) != size * 8):
                raise Corrupt(f"{key} has {size:,} bytes, which {entry.code}{format_shape(entry.shape)} does not")
            passed.add(kind)


def build_header(
    entries: Iterable[tuple[str, Entry]], metadata: Metadata, alignment: int, offset: int = 0, has_room: bool = False
) -> bytearray:
    """Its size is `offset` more than a multiple of `alignment`. With room, longer names can later be patched in."""
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_fields_of).encode
    # Spelled out, because a call of the encoder for each entry takes several times as long.
    kind = lru_cache(maxsize=256)(lambda code, shape: f'"dtype":{encode(code)},"shape":{encode(shape)}')
    members = (
        f"{encode(key)}:{encode(entry)},"
        if entry.extra
        else f'{encode_basestring(key)}:{{{kind(entry.code, entry.shape)},"data_offsets":[{entry.begin},{entry.end}]}},'
        for key, entry in entries
    )
    header = bytearray(8) + b"{"
    for member in chain([] if metadata is None else [f"{encode(METADATA_KEY)}:{encode(metadata)},"], members):
        # Half a surrogate pair goes back as the escape that it came from.
        header += member.encode("utf-8", "backslashreplace")
    header[max(len(header) - 1, 9) :] = b"}"  # in place of the last comma, if there is one
    length = len(header) - 8
    room = min(_LEAST_ROOM + length // 4, _MOST_ROOM) if has_room else 0
    if length + room + alignment > limits.SAFETENSORS_HEADER_BYTES:
        room = 0
    header += b" " * (room + (offset - len(header) - room) % alignment)
    header[:8] = (len(header) - 8).to_bytes(8, "little")
    return header


def _fields_of(entry: Entry) -> dict[str, object]:
    return {"dtype": entry.code, "shape": entry.shape, "data_offsets": (entry.begin, entry.end), **(entry.extra or {})}


# torch.distributed.checkpoint notes in a file's metadata: {key: {"saved_offsets": its corner in the whole}}.
# It notes that of whole tensors too, and its reader fails on a tensor that is not in the note.
_NOTE, _CORNER = "DCP_SHARDING_INFO", "saved_offsets"
# The first rank's slices all start at 0, so only its name tells.
_RANK_FILE = re.compile(r"shard-\d+-")


def has_slices(path: str, metadata: Metadata) -> bool:
    """Whether the file holds one rank's slices of larger tensors. It is taken to if its note cannot be read."""
    if not metadata or _NOTE not in metadata:
        return False
    try:
        is_offset = any(any(entry[_CORNER] or ()) for entry in json.loads(metadata[_NOTE]).values())
    except (ValueError, RecursionError, AttributeError, TypeError, KeyError):
        return True
    return is_offset or bool(_RANK_FILE.match(posixpath.basename(path)))


def corners_of(metadata: Metadata) -> dict[str, Shape]:
    """Where each of the file's slices starts in its whole tensor, for those of which its note says so."""
    try:
        noted = {key: tuple(entry[_CORNER] or ()) for key, entry in json.loads((metadata or {})[_NOTE]).items()}
    except (ValueError, RecursionError, AttributeError, TypeError, KeyError):
        return {}
    return {key: corner for key, corner in noted.items() if all(type(start) is int and start >= 0 for start in corner)}


def with_sharding_note(metadata: Metadata, entries: Iterable[tuple[str, Entry]]) -> Metadata:
    """The metadata for a file of whole tensors that is to hold `entries`, with any such note brought up to date."""
    if not metadata or _NOTE not in metadata:
        return metadata
    return {**metadata, _NOTE: json.dumps({key: {_CORNER: [0] * len(entry.shape)} for key, entry in entries})}
