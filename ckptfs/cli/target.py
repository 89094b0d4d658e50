"""Running a request where its target's stage is held: in a mount, or else here."""

import os

from ckptfs import storage
from ckptfs.cli import terminal
from ckptfs.commands.request import Reply, Request, execute
from ckptfs.errors import Damaged, FormatError, NotFound, Unavailable, UsageError
from ckptfs.formats.interface import Location
from ckptfs.mount import mounts
from ckptfs.mount.process import tune_for
from ckptfs.stage import home
from ckptfs.tensors.paths import CONTROL_DIRECTORY
from ckptfs.workspace import Workspace, locate

Target = mounts.Mount | Location


def find_target(target: str) -> Target:
    """The mount or checkpoint that TARGET names. If it had to choose one, it says which on standard error."""
    target = storage.name_of(target)
    if ours := [mount for mount in mounts.mounts() if mount.home]:
        path = os.path.realpath(target)
        for mount in ours:
            if path == mount.point:
                return mount
            inner = path.removeprefix(f"{mount.point}/{CONTROL_DIRECTORY}/")
            if path.startswith(mount.point + "/") and not inner.startswith(
                ("preview", "as/")
            ):  # a view is a checkpoint
                raise UsageError(target, "is inside a mount", f"Name {mount.point}, and then a path in it")
    location = locate(target)
    if location.picked_from is not None:
        terminal.notify(f"Using {terminal.short(location.name)}")
    if location.remark:
        terminal.notify(location.remark)
    return location


def run_at(place: Target, request: Request) -> Reply:
    directory = home.stage_directory(place.name) if isinstance(place, Location) else place.home
    if directory and (not isinstance(place, Location) or home.mounted_at(directory)):
        from ckptfs.mount import client

        if reply := client.ask(directory, request):
            return reply
    if not isinstance(place, Location):
        raise Unavailable(
            place.point, "its process has ended", f"Staged edits are kept. Run: ckptfs umount {place.point}"
        )
    with Workspace(place, "edit" if request.edits else "look") as workspace:
        workspace.is_for_one_command = True
        tune_for(len(workspace.checkpoint.tensors))
        return execute(request, workspace)


def run_watched(place: Target, request: Request) -> Reply:
    """Run a request for someone at a terminal: with a progress bar, and with their editor if the verb uses one."""
    if request.verb.uses_editor:
        from ckptfs.cli.editor import edit_text

        return edit_text(request, lambda step: run_at(place, step))
    with terminal.showing_progress():
        return run_at(place, request)


def run_on(target: str | None, request: Request) -> Reply:
    if target is None:
        with terminal.showing_progress():
            return execute(request, None)
    if request.verb.of_run and not mounts.mount_at(os.path.realpath(target)):
        with terminal.showing_progress():
            if data := request.verb.of_run(target, **request.arguments):
                return Reply(data)
    place = None
    try:
        return run_watched(place := find_target(target), request)
    except (Damaged, FormatError, NotFound) as error:
        if request.verb.without_checkpoint and not isinstance(place, mounts.Mount):
            with terminal.showing_progress():
                if data := request.verb.without_checkpoint(place.name if place else target, **request.arguments):
                    return Reply(data)
        if request.verb.report_damage is None or isinstance(error, NotFound):
            raise
        return Reply(request.verb.report_damage(str(error)))
