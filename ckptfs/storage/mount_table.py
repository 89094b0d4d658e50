"""The kernel's table of mounts. Reading it makes no call on any of them, so it cannot hang."""

import re
from contextlib import suppress
from typing import NamedTuple


class MountEntry(NamedTuple):
    number: int
    # As major:minor.
    device: str
    point: str
    # Such as `xfs` or `fuse.rclone`.
    kind: str
    source: str


def mount_table() -> list[MountEntry]:
    """Oldest first. It is empty where the kernel does not show it."""
    try:
        with open("/proc/self/mountinfo", "rb") as table:
            return [_entry(line) for line in table]
    except OSError:
        return []


def kind_of_filesystem(descriptor: int) -> str:
    """That of an open file. It is empty if unknown."""
    # By the mount's number, since that of the device differs for each subvolume of Btrfs.
    with suppress(OSError), open(f"/proc/self/fdinfo/{descriptor}", "rb") as facts:
        mount = [int(number) for number in facts.read().partition(b"mnt_id:")[2].split()[:1]]
        return next((entry.kind for entry in mount_table() if entry.number in mount), "")
    return ""


def _entry(line: bytes) -> MountEntry:
    number, _, device, _, point, *_ = line.split(b" ")
    kind, source, *_ = line.partition(b" - ")[2].split(b" ")
    return MountEntry(int(number), *map(_unescaped, (device, point, kind, source)))


def _unescaped(field: bytes) -> str:
    return re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field).decode("utf-8", "surrogateescape")
