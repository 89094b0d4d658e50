"""The commit record: a file beside the checkpoint that lets anyone finish or undo an interrupted commit.

It is written whole before the first step that could not be undone by deleting temporary files.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field

from ckptfs import storage
from ckptfs.errors import FormatError
from ckptfs.formats.discovery.side_files import may_be_side_file
from ckptfs.formats.interface import Location
from ckptfs.formats.patching import MARK, MARKER_SIZE
from ckptfs.storage import disk, rclone
from ckptfs.tensors.paths import encode

VERSION = 2
_LARGEST = 64 << 20


# A patch's file of old bytes ends in one of these, which says how far it has come: the blocked files have no new
# bytes, they may have some, or the commit point has passed.
SAVED, MIXED, DONE = PHASES = "saved", "mixed", "done"


@dataclass
class PatchRecord:
    """One file that `commit --patch` writes in."""

    name: str
    # Of the old file.
    inode: int
    size: int
    # Where it grows, and by how much.
    split: int
    growth: int
    # The start and size of each run that is written in the grown file, and the CRC-32 of what they held.
    runs: list[tuple[int, int]]
    crc: int
    # In hexadecimal: its first bytes while it is blocked, before that and afterwards.
    marker: str
    old_head: str
    new_head: str
    # Checksums of a few bytes from all over it.
    old_sample: int
    new_sample: int
    # In nanoseconds.
    old_time: int
    new_time: int

    def check(self) -> None:
        """Raises ValueError or TypeError unless it can be acted on."""
        numbers = [self.size, self.split, self.growth, *(number for run in self.runs for number in run)]
        is_sized = all(type(number) is int and 0 <= number < 1 << 62 for number in numbers)
        is_timed = all(type(time) is int and abs(time) < 1 << 63 for time in (self.old_time, self.new_time))
        marker, *heads = map(bytes.fromhex, (self.marker, self.old_head, self.new_head))
        is_marked = MARK in marker and {*map(len, (marker, *heads))} == {MARKER_SIZE}
        is_within = all(size and start + size <= self.size + self.growth for start, size in self.runs)
        if not (is_sized and is_timed and is_marked and is_within):
            raise ValueError(self.name)


@dataclass
class Record:
    """All names are relative to the checkpoint's directory."""

    # The digest of the commit point's file before the commit; None if there was none. While it matches, recovery
    # rolls back.
    old: str | None
    # The digests that the commit gives that file, in order. A detour's is first.
    new: list[str] = field(default_factory=list)
    # To roll back: names to remove, and (name, inode, size) of files to cut back.
    created: list[str] = field(default_factory=list)
    appended: list[tuple[str, int, int]] = field(default_factory=list)
    # To go forward: (temporary, final) renames, with the commit point's last, and then names to remove.
    renames: list[tuple[str, str]] = field(default_factory=list)
    obsolete: list[str] = field(default_factory=list)
    # For names that recovery may replace or remove, the `file_mark` of what it expects there. Any other file is
    # another program's. There are none in version 1, and none are loaded in a copy of the directory.
    marks: dict[str, str | None] = field(default_factory=dict)
    # The marks of the files that the commit wrote, which recovery may replace or remove too.
    written: list[str] = field(default_factory=list)
    # The file whose replacement commits, if that is not the anchor.
    commit_point: str | None = None
    # To roll back: (temporary, name) of old files to put back, the last first. Then directories to remove if empty.
    kept: list[tuple[str, str]] = field(default_factory=list)
    created_directories: list[str] = field(default_factory=list)
    # To go forward: (temporary, final) renames that follow `renames` one by one. Last, directories to remove if empty.
    after: list[tuple[str, str]] = field(default_factory=list)
    obsolete_directories: list[str] = field(default_factory=list)
    # The names that hold BLOCKER around the commit point.
    side_files: list[str] = field(default_factory=list)
    # The files of `commit --patch`. With these, the commit point is the rename of its old bytes to DONE.
    patches: list[PatchRecord] = field(default_factory=list)

    def placed_patches(self) -> Iterator[tuple[PatchRecord, tuple[int, int]]]:
        """Each with the start and size of its part of the saved bytes."""
        start = 0
        for patch in self.patches:
            yield patch, (start, size := sum(size for _, size in patch.runs))
            start += size

    def patch_marks(self) -> list[str]:
        """The `file_mark` that each patched file is to have, and its name."""
        return [f"{p.inode}:{p.size + p.growth}:{p.new_time}/{p.name}" for p in self.patches]


def temporary_prefix(location: Location) -> str:
    """Everything that a commit keeps beside the checkpoint has a name that starts with this."""
    name = os.path.basename(location.anchor)
    if len(encode(name)) > 200:
        name = hashlib.sha256(encode(name)).hexdigest()
    return f".{name}.ckptfs-"


def record_name(location: Location) -> str:
    return temporary_prefix(location) + "commit"


def saved_bytes_path(location: Location, phase: str) -> str:
    return location.path(temporary_prefix(location) + phase)


def patch_phase(location: Location) -> str | None:
    """How far a patch has come, if one is running or was interrupted."""
    phases = (phase for phase in PHASES if os.path.lexists(saved_bytes_path(location, phase)))
    return next(phases, None) if os.path.lexists(location.path(record_name(location))) else None


def file_mark(path: str) -> str | None:
    """Tells one file from any other, and survives its renaming."""
    rclone.restore_time(path)
    try:
        status, inode = os.stat(path), rclone.inode(path)
    except OSError:
        return None
    return f"{inode}:{status.st_size}:{status.st_mtime_ns}"


def has_switched(location: Location, marks: Sequence[str]) -> bool:
    """Whether a publication has passed its commit point.

    Each mark is the `file_mark` of a version of that file, followed by `/NAME` if the file is not the anchor.
    """
    # A patched file gets its mark only in the last step.
    phase = patch_phase(location) if marks else None
    if phase and (record := load(location)) and list(marks) == record.patch_marks():
        return phase == DONE
    pairs = (mark.partition("/") for mark in marks)
    return any(file_mark(location.path(name or location.anchor)) == mark for mark, _, name in pairs)


def digest(path: str) -> str | None:
    if not os.path.exists(path):
        return None
    return storage.open_file(path).sha256().hex()


def save(location: Location, record: Record) -> None:
    path = location.path(record_name(location))
    with disk.create(path + "-new") as sink:
        inode = rclone.inode(path + "-new")
        sink.write(json.dumps({"version": VERSION, "inode": inode, **asdict(record)}).encode())
    disk.rename(path + "-new", path)
    disk.sync_path(location.directory)


def load(location: Location) -> Record | None:
    path = location.path(record_name(location))
    if not os.path.lexists(path):
        return None
    try:
        fields = json.loads(storage.read_small(path, _LARGEST))
        if fields.pop("version") > VERSION:
            raise FormatError(path, "an interrupted commit of a newer ckptfs", "Upgrade to finish it")
        is_original = fields.pop("inode", None) == rclone.inode(path)
        record = Record(**fields)
        record.marks = dict(record.marks) if is_original else {}
        record.written = [str(value) for value in record.written]
        record.new = [str(value) for value in record.new]
        record.appended = [(name, int(inode), int(size)) for name, inode, size in record.appended]
        record.patches = [PatchRecord(**patch) for patch in fields.get("patches", ())]
        for patch in record.patches:
            patch.check()
        _check_names(location, record)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise FormatError(path, "not a commit record of this checkpoint", "Move it away") from None
    return record


def _check_names(location: Location, record: Record) -> None:
    """A record may have come with a download, so it can name only the checkpoint's own files."""
    pairs = [*record.renames, *record.kept, *record.after]
    for temporary, _ in pairs:
        if "/" in temporary or not temporary.startswith(temporary_prefix(location)):
            raise ValueError(temporary)
    for name in (*record.created_directories, *record.obsolete_directories):
        if not is_inside(location, name) or location.path(name) != os.path.normpath(location.path(name)):
            raise ValueError(name)
    finals = [*(final for _, final in pairs), *record.side_files, record.commit_point or location.anchor]
    finals += (patch.name for patch in record.patches)
    for name in (*record.created, *(entry[0] for entry in record.appended), *finals, *record.obsolete):
        if not is_inside(location, name) or not may_replace(location, name):
            raise ValueError(name)


def may_replace(location: Location, name: str) -> bool:
    """Whether a commit to `location` may replace or delete the file `name`."""
    return location.format.owns(location, name) or may_be_side_file(location, name)


def is_inside(location: Location, name: str) -> bool:
    """Whether `name` is reached without leaving the checkpoint's directory, by `..` or by a link."""
    directory = os.path.dirname(location.path(name))
    plain = not os.path.isabs(name) and ".." not in name.split("/")
    return plain and os.path.realpath(directory) == directory
