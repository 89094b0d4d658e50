"""Changing one file in place. Its header is padded with spaces, and offsets count from its end, so it can grow."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ckptfs.errors import Refused
from ckptfs.formats.patching import BLOCK, WITHOUT_PATCH, Slot, new_values, place
from ckptfs.formats.publication import Patch
from ckptfs.formats.safetensors.dtypes import BY_CODE
from ckptfs.formats.safetensors.header import ALIGNMENT, Entry, build_header
from ckptfs.formats.safetensors.shard import Shard
from ckptfs.formats.safetensors.writer import FileContents
from ckptfs.tensors import limits

# A length that no reader accepts, and then what ckptfs knows the format by.
_BLOCKER = b"\xff" * 8 + b'{"'


def file_patch(name: str, shard: Shard, former_keys: Sequence[str], contents: FileContents) -> Patch:
    """`former_keys` are those that the items have in the file."""
    file, header = shard.file, shard.header
    if not shard.is_tiled() or header.entries.keys() != set(former_keys):
        raise Refused(file.path, "has gaps, overlaps or tensors that are also in another shard", WITHOUT_PATCH)
    old = {key: header.entries[key] for key in former_keys}
    slots = {key: Slot(header.size + entry.begin, entry.end - entry.begin) for key, entry in old.items()}
    items = {item.key: item for item in contents.items}
    values = {key: item.stored for key, item in items.items()}
    placed = place(file, slots, values)
    entries = {}
    for key, (start, size) in placed.items():
        entry, begin = items[key].entry, start - header.size
        entries[key] = Entry(entry.code, entry.shape, begin, begin + size, entry.extra)
    patch = Patch(name, file, _BLOCKER, new_values(file, placed, values))
    if entries == header.entries and contents.metadata == header.metadata:
        return patch
    _refuse_misaligned(entries, shard)
    text = build_header(entries.items(), contents.metadata, ALIGNMENT)[8:].rstrip(b" ")
    missing = max(8 + len(text) - header.size, 0)
    growth = missing + -missing % math.lcm(BLOCK, header.alignment)
    if (length := header.size + growth - 8) > limits.SAFETENSORS_HEADER_BYTES:
        raise Refused(file.path, "its header would be too long to load", "Shorten the names or the metadata")
    return replace(patch, header=length.to_bytes(8, "little") + text.ljust(length), growth=growth)


def _refuse_misaligned(entries: dict[str, Entry], shard: Shard) -> None:
    """Loaders that map the file need each tensor at a multiple of its item size, if it was there before."""
    before = {(entry.begin, entry.code) for entry in shard.header.entries.values()}
    for key, entry in entries.items():
        dtype = BY_CODE.get(entry.code)
        if (
            dtype
            and entry.begin % dtype.itemsize
            and entry.end > entry.begin
            and (entry.begin, entry.code) not in before
        ):
            raise Refused(key, f"its place in the file is not aligned for {dtype.name}", WITHOUT_PATCH)
