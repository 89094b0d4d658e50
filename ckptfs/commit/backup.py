"""Backups: copies of a checkpoint's files in a directory beside it, NAME.bak, NAME.bak2 and so on.

Each has a manifest with the size and checksum of every file. Those of the first release have none, and are hard
links, which a write to the live checkpoint may have changed.
"""

import json
import os
import re
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field

from ckptfs import storage
from ckptfs.commit.publish import check_space
from ckptfs.commit.record import temporary_prefix
from ckptfs.errors import Damaged, FormatError, NotFound, Refused
from ckptfs.formats.discovery.side_files import may_be_side_file, side_files
from ckptfs.formats.interface import Checkpoint, Location
from ckptfs.formats.publication import Publication
from ckptfs.messages import phrase
from ckptfs.storage import disk, progress
from ckptfs.storage.local import LocalFile
from ckptfs.storage.source import Bytes

MANIFEST = ".ckptfs-backup"
_VERSION = 1
_LARGEST_MANIFEST = 64 << 20
# In bytes a second. A copied file is finished after its directory, by at most its size over this.
_SLOWEST_COPY = 5e6


@dataclass(frozen=True)
class Manifest:
    # The absolute name of the checkpoint that was copied.
    checkpoint: str
    # "commit" or "rollback".
    made_by: str
    # Seconds since the epoch.
    time: float
    # Name -> (size, CRC-32).
    files: dict[str, tuple[int, int]]
    # The side files that were about to be added. Putting the backup back removes these, and no others.
    absent: list[str] = field(default_factory=list)


def file_names(checkpoint: Checkpoint) -> list[str]:
    """All of its files, relative to its directory. The anchor is first."""
    opened = (os.path.relpath(file.path, checkpoint.location.directory) for file in checkpoint.files)
    return list(dict.fromkeys([*opened, *checkpoint.companions()]))


def back_up(checkpoint: Checkpoint, upcoming: Publication) -> str:
    """Back up the checkpoint with its side files, and return the backup's directory."""
    names = dict.fromkeys([*file_names(checkpoint), *side_files(checkpoint.location)])
    return back_up_files(checkpoint.location, list(names), upcoming, "commit")


def back_up_files(location: Location, names: Sequence[str], upcoming: Publication, made_by: str) -> str:
    """Copy the files `names` into a new backup. None is a hard link, which a later save could write through.

    What the `upcoming` publication writes must also fit on the disk.
    """
    temporary, files = _temporary(location), {name: LocalFile(location.path(name), len(names)) for name in names}
    left, listed = sum(file.size for file in files.values()), {}
    progress.start("Backing up", left)
    for name, file in files.items():
        disk.make_directories(os.path.dirname(copy := os.path.join(temporary, name)))
        with disk.create(copy, like=file.path) as sink:
            original = file.descriptor()
            is_cloned = disk.clone(sink.descriptor, original.number)
            if not is_cloned:
                check_space(location.directory, left + upcoming.size, _without_backup(made_by))
            listed[name] = (file.size, _checksum(file, None if is_cloned else sink.write))
        left -= file.size
    written = (output.name for output in upcoming.final_outputs() if may_be_side_file(location, output.name))
    absent = [name for name in written if not os.path.lexists(location.path(name))]
    manifest = Manifest(location.name, made_by, time.time(), listed, absent)
    with disk.create(os.path.join(temporary, MANIFEST)) as sink:
        sink.write(json.dumps({"version": _VERSION, **asdict(manifest)}).encode())
    for directory in {os.path.dirname(os.path.join(temporary, name)) for name in (*names, MANIFEST)}:
        disk.sync_path(directory)
    disk.rename(temporary, backup := _next_name(location.name))
    try:
        disk.sync_path(os.path.dirname(backup))
    except OSError:
        withdraw(location, backup)
        raise
    return backup


def _without_backup(made_by: str) -> str:
    return "do without the backup: " + (
        phrase("leave out `--backup`") if made_by == "commit" else phrase("add `--no-backup`")
    )


def _checksum(file: storage.File, write: Callable[[Bytes], None] | None = None) -> int:
    crc = 0
    for chunk in file.chunks():
        crc = zlib.crc32(chunk, crc)
        if write:
            write(chunk)
        progress.advance(len(chunk))
    return crc


def withdraw(location: Location, backup: str) -> None:
    """Give a backup a temporary name, for recovery to remove. Half of one must never stand under its own."""
    disk.rename(backup, _temporary(location))


def _temporary(location: Location) -> str:
    return location.path(temporary_prefix(location) + "backup")


def _numbered(checkpoint: str) -> dict[int, str]:
    """The paths that are named like backups of `checkpoint`, by their numbers."""
    directory, name = os.path.split(checkpoint)
    pattern = re.compile(re.escape(name) + r"\.bak([2-9]|[1-9][0-9]{1,8})?")
    matches = filter(None, map(pattern.fullmatch, storage.list_directory(directory)))
    return {int(match[1] or 1): os.path.join(directory, match[0]) for match in matches}


def _next_name(checkpoint: str) -> str:
    """The path for a new backup. Gaps are not filled, so a later backup has a higher number."""
    number = max(_numbered(checkpoint), default=0) + 1
    return f"{checkpoint}.bak{number if number > 1 else ''}"


def read_manifest(backup: str) -> Manifest | None:
    path = os.path.join(backup, MANIFEST)
    if not os.path.lexists(path):
        return None
    try:
        fields = json.loads(storage.read_small(path, _LARGEST_MANIFEST))
        if fields["version"] > _VERSION:
            raise Refused(backup, "a backup of a newer ckptfs", "Upgrade to put it back")
        files = {name: (int(size), int(crc)) for name, (size, crc) in fields["files"].items()}
        absent = [str(name) for name in fields.get("absent", ())]
        if any(
            os.path.isabs(name) or ".." in name.split("/") or b"\0" in os.fsencode(name) for name in (*files, *absent)
        ):
            raise ValueError(path)
        return Manifest(str(fields["checkpoint"]), str(fields["made_by"]), float(fields["time"]), files, absent)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError, FormatError):
        raise Refused(path, "is damaged, so the backup cannot be checked", "To use it unchecked, delete this") from None


def choose_backup(checkpoint: str, named: str | None) -> str:
    """The directory `named`, if it is a backup of `checkpoint`. By default, the one that the last commit made."""
    beside = [path for _, path in sorted(_numbered(checkpoint).items()) if os.path.isdir(path)]
    if named is None:
        return _latest(checkpoint, beside)
    backup = storage.absolute(named)
    if storage.is_remote(backup) or not os.path.isdir(backup):
        raise NotFound(backup, "not a directory", f"A backup is one, such as {checkpoint}.bak")
    if backup not in map(os.path.realpath, beside):
        manifest = read_manifest(backup)
        if manifest is None or manifest.checkpoint != checkpoint:
            whose = f"is a backup of {manifest.checkpoint}, not" if manifest else "nothing shows that it is a backup"
            raise Refused(
                backup,
                f"{whose} of {checkpoint}",
                f"If the two belong together, move it to {_next_name(checkpoint)} and name that",
            )
    return backup


def _latest(checkpoint: str, backups: Sequence[str]) -> str:
    """The latest backup that a commit made. Those of `rollback` are passed over, or a second would undo the first."""
    times = {}
    for backup in backups:
        manifest = read_manifest(backup)
        if manifest is None or manifest.made_by == "commit":
            times[backup] = manifest.time if manifest else os.stat(backup).st_mtime
    if not times:
        raise NotFound(
            checkpoint, phrase("no backup from `commit --backup` is beside it"), "If it is elsewhere, name it"
        )
    last, newest = list(times)[-1], max(reversed(times), key=times.__getitem__)
    if last != newest:
        raise Refused(last, f"has the highest number, but {newest} is newer", "Name the backup that you mean")
    return last


def require_unchanged(backup: str, names: Sequence[str]) -> None:
    """Raises Damaged unless its files are as they were copied. `names` are those that its checkpoint has now."""
    if (manifest := read_manifest(backup)) is None:
        _require_not_written_since(backup, names)
        return
    progress.start("Checking the backup", sum(size for size, _ in manifest.files.values()))
    for name in dict.fromkeys([*names, *manifest.files]):
        file = storage.open_file(os.path.join(backup, name))
        if manifest.files.get(name) != (file.size, _checksum(file)):
            raise Damaged(
                f"{name} is not as it was when the backup was made",
                hint=f"If you changed it yourself, delete {MANIFEST} there",
            )


def _require_not_written_since(backup: str, names: Sequence[str]) -> None:
    made = os.stat(backup).st_mtime
    for name in names:
        status = os.stat(os.path.join(backup, name))
        copying = 0 if status.st_nlink > 1 else 1 + status.st_size / _SLOWEST_COPY
        if made + copying < status.st_mtime <= time.time():
            raise Damaged(
                f"{name} was written after the backup was made, perhaps through a hard link",
                hint=f"If you know that it is right: touch {backup}",
            )
