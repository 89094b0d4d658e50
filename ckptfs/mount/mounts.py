"""The machine's mounts, read from the kernel's table: asking a stuck filesystem would hang."""

import errno
import os
import re
from typing import NamedTuple

from ckptfs.errors import Busy, Unavailable
from ckptfs.storage.mount_table import mount_table
from ckptfs.tensors.paths import decode, encode
from ckptfs.text import some

SUBTYPE = "ckptfs"


class Mount(NamedTuple):
    point: str
    # For a mount of ours, the directory with its socket. It travels as the mount's source.
    home: str | None
    # As major:minor.
    device: str = ""

    def is_dead(self) -> bool:
        try:
            os.statvfs(self.point)
        except OSError as error:
            return error.errno in (errno.ENOTCONN, errno.ECONNABORTED)
        return False


def source_for(home: str) -> str:
    """A stage's directory as a mount's source, with every character escaped that mount options would misread."""
    return re.sub(rb"[^\w/.-]", lambda match: b"%%%02X" % match[0][0], encode(home)).decode()


def _home_in(source: str) -> str:
    return decode(re.sub(rb"%([0-9A-F]{2})", lambda match: bytes([int(match[1], 16)]), encode(source)))


def mounts() -> list[Mount]:
    return [
        Mount(entry.point, _home_in(entry.source) if entry.kind == f"fuse.{SUBTYPE}" else None, entry.device)
        for entry in mount_table()
    ]


def mount_at(path: str) -> Mount | None:
    table = {mount.point: mount for mount in mounts()}
    return table.get(os.path.abspath(path)) or table.get(os.path.realpath(path))


def device_at(point: str) -> str | None:
    """Of our mount at this real path. It makes no call on the mount, so the daemon may ask."""
    return next((mount.device for mount in mounts() if mount.point == point and mount.home), None)


def helper_program() -> str | None:
    import shutil

    return shutil.which("fusermount3") or shutil.which("fusermount")


def detach(point: str, lazily: bool = False) -> None:
    import subprocess

    if os.geteuid() == 0:
        command = ["umount", "-l", point] if lazily else ["umount", point]
    elif helper := helper_program():
        command = [helper, "-uz" if lazily else "-u", point]
    else:
        raise Unavailable(point, "unmounting needs fusermount3", "Install the fuse3 package")
    result = subprocess.run(command, capture_output=True, env={**os.environ, "LC_ALL": "C"}, check=False)
    if result.returncode:
        if b"busy" in result.stderr:
            from ckptfs.mount.users import users_of

            problem = f"is in use by {some(users)}" if (users := users_of(point)) else "is in use"
            raise Busy(point, problem, "Close its files and leave its directories, then try again")
        raise Unavailable(point, f"cannot be unmounted ({decode(result.stderr).strip()})")
