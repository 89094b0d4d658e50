"""The process that serves a mount."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ckptfs import storage
from ckptfs.commit import wholeness
from ckptfs.errors import Busy, Damaged, Refused, StorageError, Unavailable
from ckptfs.formats.discovery.hub_cache import cache_warnings
from ckptfs.messages import Message, phrase
from ckptfs.mount import doctor, mounts, wire
from ckptfs.mount.binding import Fuse
from ckptfs.mount.launch import CHECKPOINT_VARIABLE, MountSettings
from ckptfs.mount.process import share_one_heap, tune_for
from ckptfs.mount.server import Server
from ckptfs.stage import home
from ckptfs.storage import cache
from ckptfs.vfs.interface import Filesystem
from ckptfs.vfs.mounted import MountedCheckpoint
from ckptfs.workspace import Workspace, locate

LOG_NAME = "daemon.log"

Announce = Callable[[wire.Message], None]


def main() -> None:
    """In the background: one line on standard output tells the launcher how mounting went."""
    with open(os.dup(1), "wb", buffering=0) as launcher:

        def announce(account: wire.Message) -> None:
            with suppress(OSError):
                launcher.write(b"\n" + wire.pack(**account))

        try:
            storage.name_of(os.environ.pop(CHECKPOINT_VARIABLE))  # which keeps a URL's secrets
            serve(MountSettings(**json.loads(sys.argv[2])), announce, keep_log=True)
        except Exception as error:
            with suppress(OSError):
                launcher.write(b"\n" + wire.pack_error(StorageError.of(error) if isinstance(error, OSError) else error))


def serve(settings: MountSettings, announce: Announce, keep_log: bool = False) -> None:
    """Mount, and serve until unmounted."""
    doctor.check_device()
    fuse = Fuse()
    doctor.check_privilege()
    share_one_heap()
    if settings.cache_size is not None:
        cache.resize(settings.cache_size)
    (_serve_run if settings.all_steps else _serve_checkpoint)(fuse, settings, announce, keep_log)


def _serve_run(fuse: Fuse, settings: MountSettings, announce: Announce, keep_log: bool) -> None:
    from ckptfs.mount.all_steps import AllStepsMount

    mounted = AllStepsMount(settings, fuse)
    point = _usable_mount_point(settings.mount_point, [mounted.run.directory, home.state_directory()])
    with ExitStack() as at_the_end, mounted.held(point) as filesystem:
        server = Server(mounted.directory, mounted.refuse)
        at_the_end.callback(server.announce_end, wire.pack())
        try:
            log = _start_log(mounted.directory) if keep_log else None
            _mount(fuse, filesystem, point, mounted.directory, settings, lambda: announce(mounted.account()), log)
        finally:
            server.stop()


def _serve_checkpoint(fuse: Fuse, settings: MountSettings, announce: Announce, keep_log: bool) -> None:
    location = locate(settings.checkpoint)
    point = _usable_mount_point(settings.mount_point, [location.path(location.anchor), home.state_directory()])
    server, ending = None, b""
    try:
        with Workspace(location, "edit", settings.verify, settings.raw, recover=not settings.read_only) as workspace:
            tune_for(len(workspace.checkpoint.tensors))
            filesystem = _filesystem(workspace, settings, fuse, point)
            account = _account(workspace)
            server = Server(workspace.directory, filesystem.runner.run)
            try:
                log = _start_log(workspace.directory) if keep_log else None
                _mount(fuse, filesystem, point, workspace.directory, settings, lambda: announce(account), log)
            finally:
                server.stop()
            filesystem.stage_open_files()
            is_stale = bool(workspace.stage.stale) or not workspace.is_current()
            ending = wire.pack(checkpoint=location.name, staged=_staged(workspace), stale=is_stale)
    except Exception as error:
        ending = wire.pack_error(error)
        raise
    finally:
        if server:
            server.announce_end(ending)


def _filesystem(workspace: Workspace, settings: MountSettings, fuse: Fuse, point: str) -> MountedCheckpoint:
    if workspace.checkpoint.is_wrecked and not settings.read_only:
        raise Damaged(
            workspace.checkpoint.damage[0], hint=phrase("To look at what is left, mount it with `--read-only`")
        )
    if settings.read_only:
        flag = phrase("`--as`") if settings.view_format else phrase("`--read-only`")
        workspace.stage.forbid_edits(
            Message(point, "is mounted read-only", phrase("To edit, mount it without {}", flag))
        )
    assert workspace.hold
    workspace.hold.name_mount_point(point)
    filesystem = MountedCheckpoint(workspace, fuse, point, settings.view_format)
    if settings.view_format:
        filesystem.listing("")  # a refusal is better heard now
    return filesystem


def _staged(workspace: Workspace) -> int:
    if workspace.stage.is_empty():
        return 0
    plan = workspace.plan()
    return len({*(change.path for change in plan.changes), *plan.net.drafts, *plan.net.parked}) + len(
        plan.sides.changes
    )


def _account(workspace: Workspace) -> wire.Message:
    checkpoint = workspace.checkpoint
    notices = [workspace.location.remark, *checkpoint.damage, *wholeness.notices(checkpoint), workspace.stage.stale]
    notices += workspace.orphan_notices()
    notices += () if workspace.stage.read_only else cache_warnings(workspace.location)
    if workspace.recovered:
        notices.append(f"An interrupted commit was {workspace.recovered}.")
        workspace.recovered = None
    return {
        "checkpoint": workspace.location.name,
        "tensors": len(checkpoint.tensors),
        "bytes": sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
        "staged": _staged(workspace),
        "notices": [notice for notice in notices if notice],
    }


def _usable_mount_point(path: str, needed: list[str]) -> str:
    mount = mounts.mount_at(path)
    if mount and mount.home and mount.is_dead():
        mounts.detach(mount.point, lazily=True)
        mount = mounts.mount_at(path)
    point = os.path.realpath(path)
    for other in needed:
        if not storage.is_remote(other) and os.path.commonpath([point, os.path.realpath(other)]) == point:
            raise Refused(path, f"mounting here would hide {other}", "Choose another directory")
    if mount:
        advice = f"Run: ckptfs umount {path}" if mount.home else "Choose another directory"
        raise Busy(path, "something is already mounted here", advice)
    if os.path.lexists(point) and not (os.path.isdir(point) and not os.listdir(point)):
        raise Refused(path, "is not an empty directory", "Choose an empty or a new one")
    return point


def _start_log(directory: str) -> str:
    """In the background, what libfuse and we print goes to a file in the stage."""
    path = os.path.join(directory, LOG_NAME)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.close(descriptor)
    return path


def _mount(
    fuse: Fuse,
    filesystem: Filesystem,
    point: str,
    directory: str,
    settings: MountSettings,
    on_ready: Callable[[], None],
    log: str | None,
) -> None:
    with ExitStack() as on_failure:
        if not os.path.isdir(point):
            os.makedirs(point)
            on_failure.callback(os.rmdir, point)

        def ready() -> None:
            on_failure.pop_all()
            on_ready()

        options = {"fsname": mounts.source_for(directory), "subtype": mounts.SUBTYPE, "ro": settings.read_only}
        try:
            fuse.serve(filesystem, point, directory, ready, **options)
        except RuntimeError:
            if fuse.was_mounted:  # libfuse takes a signal for a failure
                return
            said = storage.read_small(log, 1 << 20).decode(errors="replace").strip() if log else "see above"
            raise Unavailable(point, f"mounting failed ({said})", "Try: ckptfs doctor") from None
