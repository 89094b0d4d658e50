"""Starting a mount's daemon, and ending it."""

import json
import os
import sys
import time
from typing import NamedTuple

from ckptfs import storage
from ckptfs.errors import NotFound, Unavailable
from ckptfs.mount import mounts, wire
from ckptfs.tensors.paths import decode

# A new interpreter, because forking is unsafe once there are threads. It must import this very package.
_START = """
import sys
sys.path[0] = sys.argv[1]
import ckptfs
del sys.path[0]
from ckptfs.mount.process import tune_process
tune_process()
from ckptfs.mount import daemon
daemon.main()
"""
# A URL's secrets go this way, because every user can read a command line.
CHECKPOINT_VARIABLE = "_CKPTFS_CHECKPOINT"
_DYING_SECONDS = 5.0
# The daemon's working directory is /.
_PATH_VARIABLES = (
    "CKPTFS_STATE_DIR",
    "AWS_CA_BUNDLE",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "FSSPEC_CONFIG_DIR",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "HF_HOME",
    "NETRC",
    "SSL_CERT_FILE",
)


class MountSettings(NamedTuple):
    """What to mount, where and how. Paths are absolute."""

    checkpoint: str
    mount_point: str
    read_only: bool = False
    raw: bool = False
    verify: bool = True
    cache_size: int | None = None
    # Then `checkpoint` is a directory of steps.
    all_steps: bool = False
    step_pattern: str | None = None
    # The format of a view to show in place of the tree. It needs `read_only`.
    view_format: str | None = None


def _for_daemon(settings: MountSettings) -> str:
    """The checkpoint's path. Only from this working directory can it be told that `org/name` means a cached model."""
    path = settings.checkpoint
    if settings.all_steps or os.path.lexists(path) or os.path.lexists(path + ".index"):
        return path
    from ckptfs import formats
    from ckptfs.formats.discovery.hub_cache import snapshot_of

    return formats.locate(path).name if snapshot_of(path) else path


def start(settings: MountSettings) -> wire.Message:
    """Mount in the background. Returns, once the mount is ready, the daemon's account of it."""
    import subprocess

    settings = settings._replace(checkpoint=_for_daemon(settings))
    environment = dict(os.environ)
    for variable in filter(environment.get, _PATH_VARIABLES):
        environment[variable] = os.path.abspath(os.path.expanduser(environment[variable]))
    environment[CHECKPOINT_VARIABLE] = storage.with_secrets(settings.checkpoint)
    package_parent = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    reader, writer = os.pipe()
    with open(reader, "rb") as news:
        try:
            # The shell ends at once, which leaves the daemon no parent to wait for it.
            subprocess.run(
                [
                    "/bin/sh",
                    "-c",
                    '"$@" &',
                    "sh",
                    sys.executable,
                    "-c",
                    _START,
                    package_parent,
                    json.dumps(settings._asdict()),
                ],
                stdin=subprocess.DEVNULL,
                stdout=writer,
                stderr=writer,
                cwd="/",
                env=environment,
                start_new_session=True,
                check=True,
            )
        finally:
            os.close(writer)
        line = b""
        for line in news:
            if line.startswith(b'{"'):
                return wire.unpack(line)
    raise Unavailable(f"the mount's process ended while starting ({decode(line).strip()})", hint="Try: ckptfs doctor")


def stop(directory: str) -> wire.Message:
    """Unmount, and wait for the daemon. Returns its account of what is still staged."""
    from ckptfs.mount import client

    mount = mounts.mount_at(directory)
    if mount is None or mount.home is None:
        raise NotFound(directory, "no ckptfs mount is there", "List them with: findmnt -t fuse.ckptfs")
    if mount.is_dead():
        mounts.detach(mount.point, lazily=True)
        _await_release(mount.home)
        return {"was_dead": True}
    with client.connected(mount.home) as stream:
        if stream:
            client.send(stream)
            client.receive(stream)
        mounts.detach(mount.point)
        return {"was_dead": False, **(client.receive(stream) if stream else {})}


def _await_release(directory: str) -> None:
    """A killed daemon's connection ends before its lock is free, and until then its stage looks mounted."""
    from ckptfs.stage import home

    deadline = time.monotonic() + _DYING_SECONDS
    while home.mounted_at(directory) and time.monotonic() < deadline:
        time.sleep(0.01)
