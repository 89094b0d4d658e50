"""Finding the bytes of a file that nothing in its index explains, and that a rewrite would therefore lose."""

from collections.abc import Iterable, Iterator

from ckptfs.messages import Message
from ckptfs.storage import File, Source, is_remote
from ckptfs.storage.stream import Window
from ckptfs.text import counted

# The first byte, and the one after the last.
Span = tuple[int, int]

# The largest alignment that a writer pads to: a huge page.
_MOST_PADDING = 1 << 21


def unexplained(path: str, file: Source, known: Iterable[Span], parts: str, suspicion: str = "") -> list[str]:
    """A message, if there is more than padding outside the `known` spans. `parts` says what those are."""
    window = Window(file, 0) if isinstance(file, File) and is_remote(file.path) else Window(file)
    gaps = [gap for gap in _gaps(known, file.size) if not _is_padding(window, *gap)]
    if not gaps:
        return []
    size = counted(sum(stop - start for start, stop in gaps), "byte")
    return [Message(path, f"has {size} outside {parts}, starting at byte {gaps[0][0]:,} of {file.size:,}{suspicion}")]


def _gaps(known: Iterable[Span], size: int) -> Iterator[Span]:
    reached = 0
    for start, stop in [*sorted(known), (size, size)]:
        if reached < min(start, size):
            yield reached, min(start, size)
        reached = max(reached, stop)


def _is_padding(file: Window, start: int, stop: int) -> bool:
    return stop - start <= _MOST_PADDING and not file.read(start, stop - start).strip(b"\0")
