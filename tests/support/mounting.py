"""Real mounts for tests."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from ckptfs.errors import Busy
from ckptfs.mount import launch, mounts
from tests.support import cli


@cache
def why_unavailable():
    doctor = subprocess.run([sys.executable, "-m", "ckptfs", "doctor"], capture_output=True, text=True, check=False)
    return doctor.stdout + doctor.stderr if doctor.returncode else None


class Mounts:
    def __init__(self, directory):
        self._directory, self._points = directory, []

    def __call__(self, checkpoint, *flags, at=None):
        point = Path(at or self._directory / f"mnt{len(self._points) or ''}")
        self._points.append(point)
        self.said = cli.ok("mount", checkpoint, point, *flags)
        return point

    def __enter__(self):
        return self

    def __exit__(self, *_):
        logs = []
        for point in self._points:
            if found := mounts.mount_at(str(point)):
                log = Path(found.home, "daemon.log")
                logs.append(log.read_text() if log.exists() else "")
                try:
                    launch.stop(str(point))
                except Busy:
                    mounts.detach(found.point, lazily=True)
        assert not any("Traceback" in log for log in logs), logs


def control(point, command):
    """Run a command through the control file, and return its reply."""
    descriptor = os.open(point / ".ckptfs/control", os.O_RDWR)
    try:
        os.write(descriptor, command.encode() + b"\n")
        return os.read(descriptor, 1 << 20).decode()
    finally:
        os.close(descriptor)


def daemon_pid(point):
    """The process that serves the mount at `point`."""
    import socket
    import struct

    from ckptfs.mount import wire

    with socket.socket(socket.AF_UNIX) as connection, wire.address(mounts.mount_at(str(point)).home) as address:
        connection.connect(address)
        return struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
