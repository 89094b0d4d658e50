"""The commit record: a file beside the checkpoint that lets anyone finish or undo an interrupted commit.

It is written whole before the first step that could not be undone by deleting temporary files.
"""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field

from ckptfs import storage
from ckptfs.errors import FormatError
from ckptfs.formats.discovery.side_files import may_be_side_file
from ckptfs.formats.interface import Location
from ckptfs.storage import disk, rclone
from ckptfs.tensors.paths import encode

VERSION = 2
_LARGEST = 64 << 20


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


def temporary_prefix(location: Location) -> str:
    """Everything that a commit keeps beside the checkpoint has a name that starts with this."""
    name = os.path.basename(location.anchor)
    if len(encode(name)) > 200:
        name = hashlib.sha256(encode(name)).hexdigest()
    return f".{name}.ckptfs-"


def record_name(location: Location) -> str:
    return temporary_prefix(location) + "commit"


def file_mark(path: str) -> str | None:
    """Tells one file from any other, and survives its renaming."""
    rclone.restore_time(path)
    try:
        status, inode = os.stat(path), rclone.inode(path)
    except OSError:
        return None
    return f"{inode}:{status.st_size}:{status.st_mtime_ns}"


def digest(path: str) -> str | None:
    if not os.path.exists(path):
        return None
    hasher = hashlib.sha256()
    for chunk in storage.open_file(path).chunks():
        hasher.update(chunk)
    return hasher.hexdigest()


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
