"""Whether an archive's directory explains the whole file.

    for each member: local header | bytes | perhaps a descriptor
    the directory, an entry for each member | perhaps the zip64 end record and its locator | the end record | comment

A zip reader starts from the end. So it sees only the last of several archives in one file, and only the members
before a damaged directory entry, and takes either for the whole.
"""

import struct
from collections import Counter
from collections.abc import Iterator, Sequence

from ckptfs import storage
from ckptfs.formats.accounting import Span, unexplained
from ckptfs.formats.zip import END_MAGIC, LOCAL_MAGIC
from ckptfs.formats.zip.member import DESCRIPTOR_MAGIC, HAS_DESCRIPTOR, LOCAL_HEADER, UTF8_NAME, Member
from ckptfs.storage import File
from ckptfs.storage.stream import Window
from ckptfs.text import counted, some

_END_SIZE, _COUNT_OFFSET, _LONGEST_COMMENT = 22, 10, 0xFFFF
# Less than this between two members is their padding and descriptors. It is too little to hide a tensor in.
_USUAL_SLACK = 128
_LOCAL_FIELDS = struct.Struct("<4s2xH18x2H")


def unaccounted(file: File, entries: Sequence[Member], directory_start: int, page_size: int) -> list[str]:
    end, count = _end_record(file)
    spans, misnamed = [(directory_start, end)], []
    entries = sorted(entries, key=lambda entry: entry.header_offset)
    starts = [*(entry.header_offset for entry in entries), directory_start]
    is_remote = storage.is_remote(file.path)
    window = Window(file, 0 if is_remote else page_size)
    for entry, following in zip(entries, starts[1:], strict=True):
        span, is_named_alike = _span_of(window, entry, following, is_remote)
        if spans[-1][1] == span[0]:
            span = spans.pop()[0], span[1]
        spans.append(span)
        if not is_named_alike:
            misnamed.append(entry.name)
    suspicion = ". It may be several archives end to end" if starts[0] and file.read(0, 4) == LOCAL_MAGIC else ""
    found = unexplained(file.path, file, spans, "the members that its zip directory lists", suspicion)
    return [*(f"{file.path}: {flaw}" for flaw in _flaws(entries, count, misnamed)), *found]


def _flaws(entries: Sequence[Member], count: int, misnamed: Sequence[str]) -> Iterator[str]:
    # The field has 16 bits. Past that, writers either fill it or let it wrap.
    if count not in (0xFFFF, len(entries) % 0x10000):
        yield f"its zip directory is damaged, and lists {len(entries):,} of {counted(count, 'member')}"
    if misnamed:
        yield f"its zip directory is damaged, and lists a member under the wrong name or place: {some(misnamed)}"
    if repeated := [name for name, times in Counter(entry.name for entry in entries).items() if times > 1]:
        yield f"has a member that is hidden by a later one of the same name: {some(repeated)}"


def _end_record(file: File) -> tuple[int, int]:
    """Where its comment ends, and how many members it counts. It is found as `zipfile` finds it."""
    start = file.size - _END_SIZE
    record = file.read(start)
    if not (record.startswith(END_MAGIC) and record.endswith(b"\0\0")):
        window = max(start - _LONGEST_COMMENT - 1, 0)
        start = window + file.read(window).rfind(END_MAGIC)
        record = file.read(start, _END_SIZE)
    count = int.from_bytes(record[_COUNT_OFFSET : _COUNT_OFFSET + 2], "little")
    return start + _END_SIZE + int.from_bytes(record[-2:], "little"), count


def _span_of(file: Window, entry: Member, following: int, is_remote: bool) -> tuple[Span, bool]:
    """The bytes that a member takes, and whether its local header has the name that the directory gives it."""
    is_utf8 = entry.flags & UTF8_NAME or entry.whole_name.isascii()
    start, name = entry.header_offset, entry.whole_name.encode("utf-8" if is_utf8 else "cp437")
    slack = following - start - LOCAL_HEADER.size - len(name) - entry.stored_size
    if is_remote and 0 <= slack < _USUAL_SLACK:
        return (start, following), True  # to read every header would take a request for each
    header = file.read(start, LOCAL_HEADER.size + len(name))
    magic, flags, name_size, extra_size = _LOCAL_FIELDS.unpack_from(header)
    if magic != LOCAL_MAGIC:
        return (start, start), False
    stop = start + LOCAL_HEADER.size + name_size + extra_size + entry.stored_size
    if stop <= entry.file.size:
        entry.start = stop - entry.stored_size  # a rewrite follows, and need not read the header again
    if (flags | entry.flags) & HAS_DESCRIPTOR and stop < following:
        # Its magic is optional, and its two sizes have 4 bytes each or 8.
        has_magic = following - stop > 20 and file.read(stop, 4) == DESCRIPTOR_MAGIC
        stop = min(stop + 4 * has_magic + 20, following)
    return (start, stop), name_size == len(name) and header.endswith(name)
