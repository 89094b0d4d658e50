"""Real mounts for tests."""

import json
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from ckptfs.errors import Busy
from ckptfs.mount import launch, mounts, wire
from ckptfs.stage import home
from tests.support import cli


@cache
def why_unavailable(binding):
    doctor = subprocess.run([sys.executable, "-m", "ckptfs", "doctor"], capture_output=True, text=True, check=False)
    wanted = {"mfusepy": "libfuse 3", "fusepy": "libfuse 2"}[binding]
    if doctor.returncode or wanted not in doctor.stdout:
        return f"needs {wanted} through {binding}: {doctor.stdout}{doctor.stderr}"
    return None


def reads_directly(environment=None):
    """Whether the kernel, and the libfuse that ckptfs finds with these variables, are new enough for direct reads."""

    def version(text):
        return tuple(map(int, re.search(r"(\d+)\.(\d+)", text).groups()))

    doctor = subprocess.check_output([sys.executable, "-m", "ckptfs", "doctor"], env=os.environ | (environment or {}))
    return version(doctor.decode().partition("libfuse")[2]) >= (3, 16) and version(os.uname().release) >= (6, 6)


class Mounts:
    def __init__(self, directory):
        self._directory, self._points = directory, []

    def __call__(self, checkpoint, *flags, at=None):
        point = Path(at or self._directory / f"mnt{len(self._points) or ''}")
        self._points.append(point)
        self.said = cli.ok("mount", checkpoint, point, *flags)
        return point

    def adopt(self, *points):
        """Clear up these too, which something else will mount."""
        self._points += points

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
    with socket.socket(socket.AF_UNIX) as connection, wire.address(mounts.mount_at(str(point)).home) as address:
        connection.connect(address)
        return struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def kill_daemon(point, pid=None):
    os.kill(pid or daemon_pid(point), signal.SIGKILL)
    dead = mounts.mount_at(str(point))
    wait_until(lambda: dead.is_dead() and not home.mounted_at(dead.home))


def wait_until(condition):
    while not condition():
        time.sleep(0.001)


@contextmanager
def refused(number):
    with pytest.raises(OSError) as caught:
        yield
    assert caught.value.errno == number, caught.value


def status(point):
    return json.loads((point / ".ckptfs/status.json").read_text())


def shell(script, cwd):
    """What a script that must succeed, and print no complaint, prints."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    result = subprocess.run(
        ["bash", "-ec", script], cwd=cwd, env={**os.environ, "PATH": path}, capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def arrays_in(directory):
    return {str(path.relative_to(directory))[:-4]: np.load(path) for path in directory.rglob("*.npy")}
