"""What the formats share that `commit --patch` can change within their files: a header, and then plain tensors."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ckptfs.errors import Blocked, Refused
from ckptfs.messages import phrase
from ckptfs.storage import File, Source

# A header grows by a multiple of this, the usual size of a filesystem's block.
BLOCK = 4096

# While a file is being patched it starts with a marker: its format's own `Patch.blocker`, MARK and a random token.
BLOCKER_SIZE, MARK, MARKER_SIZE = 10, b"ckptfs patch ", 32

WITHOUT_PATCH = phrase("Commit without `--patch`, which writes the file anew")


class Slot(NamedTuple):
    """Where a tensor lies in a file."""

    start: int
    size: int


def is_blocked(file: Source) -> bool:
    return file.read(BLOCKER_SIZE, len(MARK)) == MARK


def refuse_blocked(file: File) -> None:
    if is_blocked(file):
        raise Blocked(
            file.path,
            phrase("`commit --patch` is writing in it, or was interrupted"),
            phrase("To finish that or roll it back, run `commit` on the checkpoint that it was given"),
        )


def lies_at(source: Source, file: File) -> int | None:
    """Where these bytes start, if they are a plain run of `file`."""
    found, start = source.extent() or (None, None)
    return start if found is file else None


def place(file: File, slots: Mapping[str, Slot], values: Mapping[str, Source]) -> dict[str, Slot]:
    """The slot of each tensor that the file is to hold, in the file's order. Both maps are by key, in the same order.

    A value that is in the file already stays there under any name, so a swap moves no data.
    """
    if len(slots) != len(values):
        raise Refused(file.path, "would hold another number of tensors", WITHOUT_PATCH)
    end = 0
    for start, size in sorted(slot for slot in slots.values() if slot.size):
        if start < end:
            raise Refused(file.path, "has tensors that share bytes", WITHOUT_PATCH)
        end = start + size
    former = dict(zip(values, slots.values(), strict=True))
    placed = {key: slot for key, slot in former.items() if (lies_at(values[key], file), values[key].size) == slot}
    # With a count for each, since empty tensors share their places.
    free = Counter(slot for key, slot in former.items() if key not in placed)

    def take(key: str, slot: Slot) -> None:
        if key not in placed and free[slot] and slot.size == values[key].size:
            placed[key] = slot
            free[slot] -= 1

    for key, value in values.items():
        if key not in placed and (found := lies_at(value, file)) is not None:
            take(key, Slot(found, value.size))
    for key, slot in former.items():
        take(key, slot)
    by_size = defaultdict(list)
    for slot in free.elements():
        by_size[slot.size].append(slot)
    for key in (key for key in values if key not in placed):
        if not by_size[size := values[key].size]:
            sizes = f"{size:,} bytes in place of {former[key].size:,}"
            raise Refused(key, f"takes {sizes}, and a patch moves no other tensor", WITHOUT_PATCH)
        placed[key] = by_size[size].pop()
    return {key: placed[key] for key in sorted(values, key=placed.__getitem__)}


def new_values(file: File, placed: Mapping[str, Slot], values: Mapping[str, Source]) -> list[tuple[int, Source]]:
    """For `Patch.values`: those that are not in their slots yet."""
    return [
        (start, values[key]) for key, (start, size) in placed.items() if size and lies_at(values[key], file) != start
    ]
