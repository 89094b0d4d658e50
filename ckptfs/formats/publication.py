"""How a format describes the files that a commit is to write. `ckptfs.commit` does the writing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ckptfs.storage import Sink


@dataclass(frozen=True)
class Output:
    """Bytes for one file. `name` is relative to the Location's directory; `size` may be an estimate."""

    name: str
    size: int
    write: Callable[[Sink], None]


@dataclass(frozen=True)
class Detour:
    """How to replace several files at one stroke: first switch to an anchor that finds them under other names."""

    # Unused name -> the name of the output or unchanged file that it stands for. None is an empty file.
    aliases: Mapping[str, str | None]
    write_anchor: Callable[[Sink], None]


@dataclass(frozen=True)
class Publication:
    """A commit, described but not begun. `ckptfs.commit` makes it atomic and durable.

    It calls `write` of the appends, then of the outputs, in order, then the detour's. So an index can come last
    and use checksums that were computed on the way.
    """

    # How it is done, for people: "index only", "appended", "rewritten".
    method: str
    # New files under their final names. One is the anchor. Without a detour, any other that replaces a file
    # does so just after the anchor, so loaders must not depend on it.
    outputs: Sequence[Output]
    # Bytes for the end of existing files that `can_append`. The sink's position starts at the file's size.
    appends: Sequence[Output] = ()
    detour: Detour | None = None
    # Files to delete once the new checkpoint stands.
    obsolete: Sequence[str] = ()

    @property
    def size(self) -> int:
        return sum(output.size for output in (*self.appends, *self.outputs))
