"""Changing one file in place. Its data follows the header at once, so a key of spaces makes up that one's length."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ckptfs.formats.gguf.file import LEAST_PADDING, GgufFile, Record, alignment_of, header_of
from ckptfs.formats.gguf.filenames import MAGIC
from ckptfs.formats.gguf.pairs import Pairs
from ckptfs.formats.patching import BLOCK, Slot, new_values, place
from ckptfs.formats.publication import Patch

# A version that no reader accepts, and a count of tensors that stops one that ignores the version.
_BLOCKER = MAGIC + b"\xff" * 6


def file_patch(name: str, part: GgufFile, values: Pairs, records: Sequence[Record]) -> Patch:
    """`records` are in the order of those that they come from."""
    file = part.file
    slots = {
        record.key: Slot(start, record.stored.size) for record, start in zip(part.records, part.starts, strict=True)
    }
    by_key, stored = {record.key: record for record in records}, {record.key: record.stored for record in records}
    placed = place(file, slots, stored)
    patch = Patch(name, file, _BLOCKER, new_values(file, placed, stored))
    if values == part.pairs and placed == slots and all(by_key[old.key][:3] == old[:3] for old in part.records):
        return patch
    entries = [(by_key[key], slot.start - part.data_start) for key, slot in placed.items()]
    # A file with no tensors may end before its padding.
    room, alignment = min(part.data_start, file.size), alignment_of(values)
    header, growth = header_of(name, part.version, values, entries), 0
    if not room - alignment < len(header) <= room:
        missing = max(len(header) + LEAST_PADDING - room, 0)
        growth = missing + -missing % math.lcm(BLOCK, alignment)
        header = header_of(name, part.version, values, entries, room + growth - len(header) - LEAST_PADDING)
    return replace(patch, header=header.ljust(room + growth, b"\0"), growth=growth)
