"""Finding out whether this machine can mount, and if not, what to install or change."""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from ckptfs.errors import Unavailable
from ckptfs.mount import wire
from ckptfs.mount.mounts import helper_program
from ckptfs.stage import home

DEVICE = "/dev/fuse"
_CAP_SYS_ADMIN = 21
_CONTAINER_ADVICE = "In a container, start it with: --device /dev/fuse --cap-add SYS_ADMIN"


class Finding(NamedTuple):
    subject: str
    ok: bool
    detail: str


def check_device() -> str:
    if sys.platform != "linux":
        raise Unavailable("mounting needs Linux", hint="Every other command works here")
    if not os.path.exists(DEVICE):
        raise Unavailable(f"{DEVICE} is missing", hint=f"Run: sudo modprobe fuse. {_CONTAINER_ADVICE}")
    try:
        os.close(os.open(DEVICE, os.O_RDWR))
    except OSError as error:
        raise Unavailable(
            f"{DEVICE} cannot be opened ({error.strerror})", hint=f"Run: sudo chmod 666 {DEVICE}. {_CONTAINER_ADVICE}"
        ) from None
    return f"{DEVICE} can be opened"


def check_privilege() -> str:
    with open("/proc/self/status") as status:
        masks = {line[:6]: int(line.split()[1], 16) for line in status if line.startswith("Cap")}
    if masks["CapEff"] >> _CAP_SYS_ADMIN & 1:
        return "this process may mount"
    if not masks["CapBnd"] >> _CAP_SYS_ADMIN & 1:
        raise Unavailable("no process here may mount", hint=_CONTAINER_ADVICE)
    if helper := helper_program():
        return f"{helper} mounts for ordinary users"
    raise Unavailable("fusermount3 is missing, and only root can mount without it", hint="Install the fuse3 package")


def _check_library() -> str:
    from ckptfs.mount.binding import Fuse

    return Fuse().describe()


def _check_stages() -> str:
    import socket
    import tempfile

    root = existing = home.state_directory()
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    try:
        with tempfile.TemporaryDirectory(dir=existing) as probe, socket.socket(socket.AF_UNIX) as listener:
            wire.bind(listener, probe)
    except OSError as error:
        raise Unavailable(root, f"cannot be written ({error.strerror})", home.CHOOSE_ANOTHER) from None
    return f"{root} can hold them"


def examine() -> list[Finding]:
    checks: dict[str, Callable[[], str]] = {"device": check_device}
    if sys.platform == "linux":
        checks |= {"library": _check_library, "privilege": check_privilege, "stages": _check_stages}
    findings = []
    for subject, check in checks.items():
        try:
            findings.append(Finding(subject, True, check()))
        except Unavailable as error:
            findings.append(Finding(subject, False, str(error)))
    return findings
