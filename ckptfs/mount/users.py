"""The programs that keep a mount busy, read from /proc with no call on the mount itself."""

import os
from contextlib import suppress

from ckptfs.tensors.paths import decode


def users_of(point: str) -> list[str]:
    """Such as `python (pid 4711)`: those that have one of its files open or mapped, or work in it, and may be seen."""
    found = []
    for pid in sorted(filter(str.isdigit, os.listdir("/proc")), key=int):
        with suppress(OSError):
            if any((path + "/").startswith(point + "/") for path in _paths_used_by(f"/proc/{pid}")):
                with open(f"/proc/{pid}/comm", "rb") as name:
                    found.append(f"{decode(name.read()).strip()} (pid {pid})")
    return found


def _paths_used_by(process: str) -> set[str]:
    paths = set()
    for link in ("cwd", *(f"fd/{number}" for number in os.listdir(f"{process}/fd"))):
        with suppress(OSError):
            paths.add(os.readlink(f"{process}/{link}"))
    with open(f"{process}/maps", "rb") as maps:
        return paths | {decode(line.rstrip(b"\n").split(maxsplit=5)[-1]) for line in maps}
