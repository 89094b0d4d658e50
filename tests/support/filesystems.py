"""Real filesystems of other kinds, mounted for one test."""

import fcntl
import os
import shutil
import struct
import subprocess
import sys
import time
from contextlib import contextmanager

from tests.conftest import skip_unless_ci


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        skip_unless_ci(f"needs {missing[0]}")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def mounted(point, *arguments):
    """What `mount ARGUMENTS POINT` gives."""
    point.mkdir()
    result = subprocess.run(["mount", *map(str, arguments), point], capture_output=True, text=True, timeout=60)
    if result.returncode:
        skip_unless_ci(f"cannot mount: {result.stderr}")
    try:
        yield point
    finally:
        subprocess.run(["umount", "-l", point], check=True, timeout=60)


@contextmanager
def rclone(store, cache_mode):
    """The directory `store`, through rclone."""
    require("rclone", "fusermount3")
    if not os.access("/dev/fuse", os.W_OK):
        skip_unless_ci("needs /dev/fuse")
    (point := store.with_name("rclone")).mkdir()
    flags = ["--config=/dev/null", f"--cache-dir={point}-cache", f"--vfs-cache-mode={cache_mode}"]
    with subprocess.Popen(["rclone", "mount", store, point, "--vfs-write-back=300ms", *flags]) as process:
        try:
            eventually(point.is_mount)
            yield point
        finally:
            subprocess.run(["fusermount3", "-uz", point], check=False, timeout=60)
            process.kill()


@contextmanager
def exfat(point):
    require("mkfs.exfat", "mount.exfat-fuse")
    with open(image := point.with_suffix(".img"), "wb") as file:
        file.truncate(16 << 20)
    subprocess.run(["mkfs.exfat", image], check=True, capture_output=True, timeout=60)
    with mounted(point, "-t", "exfat-fuse", "-o", "loop", image):
        yield point


@contextmanager
def xfs(point, size=300 << 20, options=()):
    """It has reflinks. 300 MiB is the least that mkfs takes."""
    require("mkfs.xfs")
    with open(image := point.with_suffix(".img"), "wb") as file:
        file.truncate(size)
    subprocess.run(["mkfs.xfs", "-q", *options, image], check=True, capture_output=True, timeout=60)
    try:
        with mounted(point, "-o", "loop", image):
            yield point
    finally:
        image.unlink()


def blocks_of(paths):
    """The numbers of the 4 KiB blocks of the disk that hold these files, by FIEMAP."""
    blocks, most = set(), 1024
    for path in paths:
        request = bytearray(struct.pack("QQIIII", 0, os.path.getsize(path) or 1, 1, 0, most, 0) + bytes(56 * most))
        with open(path, "rb") as file:
            fcntl.ioctl(file, 0xC020660B, request)
        (count,) = struct.unpack_from("I", request, 20)
        assert count < most
        for offset, start, size in struct.iter_unpack("QQQ32x", request[32 : 32 + 56 * count]):
            used = min(size, os.path.getsize(path) - offset)  # XFS sets blocks aside past the end of a growing file
            blocks.update(range(start >> 12, (start + used + 4095) >> 12))
    return blocks


def ckptfs(*words, before=(), **variables):
    """Run the program in a process of its own, under the command `before`."""
    command = [*before, sys.executable, "-m", "ckptfs", *words]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, timeout=120)


def without_privileges():
    """A command under which permissions hold, for root too."""
    return ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
