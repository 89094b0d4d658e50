"""How verbs say what they did."""

from collections.abc import Iterable, Iterator, Sequence

from ckptfs.commands.render import columns
from ckptfs.commands.verb import Data

_MOST_ROWS = 10


def listed(rows: Iterable[Sequence[str]], in_full: bool) -> Iterator[str]:
    rows = list(rows)
    shown = rows if in_full or len(rows) <= _MOST_ROWS + 1 else rows[:_MOST_ROWS]
    yield from (f"  {line}" for line in columns(shown))
    if len(shown) < len(rows):
        yield f"  and {len(rows) - len(shown):,} more"


def done(data: Data, past: str, present: str) -> str:
    return f"Would {present}" if data["dry_run"] else past


def remarks(data: Data) -> Iterator[str]:
    yield from (f"note: {note}" for note in data.get("notes", ()))
    yield from (f"warning: {warning}" for warning in data.get("warnings", ()))
