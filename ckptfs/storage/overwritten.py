"""Reading a file as it was before `commit --patch` wrote in it, from what is left and the bytes that were saved."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

from ckptfs.storage.source import Source

# An offset in a file, and a buffer to fill from there.
Read = tuple[int, memoryview]


class Overwritten:
    """One patch. It put `growth` new bytes in at `split`, and then wrote over `runs`, each a start and a size.

    `saved` has what those runs held, end to end.
    """

    def __init__(self, split: int, growth: int, runs: Sequence[tuple[int, int]], saved: Source) -> None:
        self._split, self._growth, self._runs, self._saved = split, growth, runs, saved
        self._ends = [start + size for start, size in runs]
        self._places = list(accumulate((size for _, size in runs), initial=0))

    def fill(self, offset: int, buffer: memoryview) -> list[Read]:
        """Put in the bytes that were saved. Returns where the patched file has the others."""
        head = min(max(self._split - offset, 0), len(buffer))
        return [*self._fill(offset, buffer[:head]), *self._fill(offset + head + self._growth, buffer[head:])]

    def _fill(self, offset: int, buffer: memoryview) -> list[Read]:
        rest = []
        while buffer:
            index = bisect_right(self._ends, offset)
            start = self._runs[index][0] if index < len(self._runs) else offset + len(buffer)
            if offset < start:
                rest.append((offset, part := buffer[: start - offset]))
            else:
                part = buffer[: self._ends[index] - offset]
                self._saved.read_into(self._places[index] + offset - start, part)
            offset, buffer = offset + len(part), buffer[len(part) :]
        return rest


def read_before(
    patches: Sequence[Overwritten], offset: int, buffer: memoryview, read: Callable[[int, memoryview], None]
) -> None:
    """`patches` has the earliest first, and `read` reads the file as it is after them all."""
    reads = [(offset, buffer)]
    for patch in patches:
        reads = [later for earlier in reads for later in patch.fill(*earlier)]
    for left in reads:
        read(*left)
