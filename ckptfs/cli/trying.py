"""`ckptfs try`: running another program on a view of the staged model."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ckptfs.cli import terminal
from ckptfs.cli.target import find_target, run_at
from ckptfs.commands.request import Request
from ckptfs.commands.table import find_verb
from ckptfs.errors import Busy, NotFound, Refused, StorageError, UsageError
from ckptfs.mount import launch, mounts
from ckptfs.stage import home
from ckptfs.tensors.paths import CONTROL_DIRECTORY
from ckptfs.vfs.views import view_directory


def run_on_view(target: str, command: Sequence[str], view_format: str | None) -> int:
    """The command's exit status, as a shell would give it."""
    if not any("{}" in word for word in command):
        raise UsageError("the command has no {}", hint="Put {} where it takes the model's directory")
    with _mounted(target) as mount:
        view = os.path.join(mount.point, CONTROL_DIRECTORY, view_directory(view_format))
        try:
            os.listdir(view)
        except OSError as error:
            refused = run_at(mount, Request(find_verb("status"), {})).data["refused"]
            raise Refused(refused["reason"]) if refused else StorageError.of(error, view) from None
        return _run([word.replace("{}", view) for word in command])


@contextmanager
def _mounted(target: str) -> Iterator[mounts.Mount]:
    place = find_target(target)
    if isinstance(place, mounts.Mount):
        yield place
        return
    directory = home.stage_directory(place.name)
    if mount := next((mount for mount in mounts.mounts() if mount.home == directory and not mount.is_dead()), None):
        yield mount
        return
    point = os.path.realpath(tempfile.mkdtemp(prefix="ckptfs-"))
    try:
        launch.start(launch.MountSettings(place.name, point, read_only=True))
        yield mounts.Mount(point, directory)
    finally:
        try:
            with suppress(NotFound):
                launch.stop(point)
        except Busy as error:
            mounts.detach(point, lazily=True)
            terminal.notify(f"{str(error).partition('. ')[0]}, so the mount will end when that does")
        with suppress(OSError):  # never recursively: it may still be a mount
            os.rmdir(point)


def _run(command: Sequence[str]) -> int:
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        terminal.complain(f"{command[0]}: cannot be run ({error.strerror})")
        return 127 if isinstance(error, FileNotFoundError) else 126
    # The command must end before its mount does. A terminal sends Ctrl-C to it too.
    before = {signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN)}
    for number in (signal.SIGTERM, signal.SIGHUP):
        before[number] = signal.signal(number, lambda received, _: child.send_signal(received))
    try:
        status = child.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status
