"""How a format describes the files that a commit is to write. `ckptfs.commit` does the writing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ckptfs.storage import File, Sink, Source
from ckptfs.tensors.ranges import Concatenation, Memory

# What a side file holds while it is being replaced. No reader of UTF-8, JSON, protobuf, pickle or safetensors gets
# past the first line.
BLOCKER = b"\xff" * 16 + b"\nA commit is running or was interrupted. To finish it or roll it back, run: ckptfs commit\n"


@dataclass(frozen=True)
class Output:
    """Bytes for one file. `name` is relative to the Location's directory, and may lie in a new subdirectory.

    Prefer `Output.of`. A `write` callback is for bytes that are known only once others have been written.
    """

    name: str
    # Perhaps an estimate. That of a `source` is exact.
    size: int
    write: Callable[[Sink], None]
    # The bytes that `write` gives, to be read at any offset without writing them. A view serves it, or else has
    # to write the file in the stage. Its size is known without reading tensors, and damage fails its reads.
    source: Source | None = None
    # Gives, without reading tensors, sources that have its large runs of old bytes at the places within a block where
    # `write` puts them. The rest may be left out. It tells how much a filesystem with reflinks need not write.
    outline: Callable[[], Sequence[Source]] = tuple

    @classmethod
    def of(cls, name: str, *parts: Source | bytes) -> "Output":
        """A file that is `parts`, end to end."""
        source = Concatenation([Memory(part) if isinstance(part, bytes) else part for part in parts])
        # The sink gets the parts, so that the kernel can share or copy those that are ranges of files.
        return cls(name, source.size, lambda sink: sink.copy_all(source.parts), source, lambda: source.parts)


@dataclass(frozen=True)
class Detour:
    """How to replace several files at one stroke: first switch to an anchor that finds them under other names."""

    # Unused name -> the name of the output or unchanged file that it stands for. None is an empty file.
    aliases: Mapping[str, str | None]
    write_anchor: Callable[[Sink], None]


@dataclass(frozen=True)
class Patch:
    """Changes within one file, for `commit --patch`. Any source may read from that very file."""

    name: str
    file: File
    # First bytes with which the format's own library refuses the file, while `Format.locate` still knows it.
    blocker: bytes
    # In ascending order: an offset in the file as it is, and new bytes for there.
    values: Sequence[tuple[int, Source]]
    # All that comes before the tensors, if that changes, and how much longer it is than it was.
    header: bytes = b""
    growth: int = 0

    @property
    def size(self) -> int:
        return len(self.header) + sum(value.size for _, value in self.values)


@dataclass(frozen=True)
class Publication:
    """A commit, described but not begun. `ckptfs.commit` makes it atomic and durable.

    It calls `write` of the appends, the outputs, the detour, `before`, `side_files` and `after`, in that order. So an
    index can come last and use checksums that were computed on the way. `Format.owns` must accept every name.
    """

    # How it is done, for people: "index only", "appended", "rewritten".
    method: str
    # New files under their final names. One is the commit point. The others appear ahead of it, so the old checkpoint
    # must not notice them. One that would replace a file needs an alias in the detour, or the commit is refused.
    outputs: Sequence[Output]
    # Bytes for the end of existing files that `can_append`. The sink's position starts at the file's size.
    appends: Sequence[Output] = ()
    detour: Detour | None = None
    # Files to delete once the new checkpoint stands.
    obsolete: Sequence[str] = ()
    # Directories to delete then. A file in them stays if this commit writes it, or if the format does not own it.
    obsolete_directories: Sequence[str] = ()
    # The output whose rename commits, if that is not the anchor.
    commit_point: str | None = None
    # Replacements ahead of the commit point, one at a time, of different files. After each, a loader must still get
    # the old checkpoint. Rolling back undoes them.
    before: Sequence[Output] = ()
    # Replacements that follow the outputs, one at a time. Before and after each, a loader must get the new checkpoint.
    # A name may come again, the commit point's too.
    after: Sequence[Output] = ()
    # Files that a loader reads together with the tensors, and that no rename can switch with them, such as config.json.
    # Each holds BLOCKER from before the commit point until after it, so a loader gets all old, all new or an error.
    side_files: Sequence[Output] = ()
    # Such files that are to be deleted.
    obsolete_side_files: Sequence[str] = ()
    # With these, `commit/patch.py` carries it out. It then has nothing else but `after` and side files.
    patches: Sequence[Patch] = ()

    @property
    def size(self) -> int:
        written = sum(output.size for output in (*self.appends, *self.outputs, *self.replacements))
        return written + sum(patch.size for patch in self.patches)

    @property
    def replacements(self) -> list[Output]:
        return [*self.before, *self.side_files, *self.after]

    def summary(self) -> "Publication":
        """For reporting, once it is carried out: the same method, size and patches, without the files' bytes."""
        size = self.size - sum(patch.size for patch in self.patches)
        return Publication(self.method, [Output("", size, lambda sink: None)], patches=self.patches)

    def final_outputs(self) -> list[Output]:
        """The last version of each file: all that is needed where there is no checkpoint yet."""
        last = {output.name: output for output in (*self.before, *self.outputs, *self.side_files, *self.after)}
        return [output for output in (*self.outputs, *self.replacements) if last[output.name] is output]

    def touched_names(self) -> list[str]:
        """The files that it writes, replaces or removes, apart from those in `obsolete_directories`."""
        written = (output.name for output in (*self.outputs, *self.appends, *self.replacements))
        return [*written, *(patch.name for patch in self.patches), *self.obsolete, *self.obsolete_side_files]
