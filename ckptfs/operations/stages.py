"""Stages that no workspace has open: finding one, dropping it, and rescuing its values."""

import os
from collections.abc import Collection
from contextlib import suppress

from ckptfs import formats, storage
from ckptfs.errors import AlreadyExists, Busy, CkptfsError, NotFound, Refused
from ckptfs.formats.interface import Options
from ckptfs.messages import phrase
from ckptfs.stage import home, inventory
from ckptfs.stage.inventory import StageSummary
from ckptfs.stage.journal import DamagedStage
from ckptfs.stage.nodes import Nodes
from ckptfs.stage.stage import Stage
from ckptfs.storage import disk
from ckptfs.tensors.paths import SUFFIX, is_tensor_file
from ckptfs.text import natural_order
from ckptfs.workspace import is_staged_upon


def find(name: str) -> StageSummary:
    for summary in inventory.summaries():
        if name == summary.id or storage.absolute(name) == summary.checkpoint:
            return summary
    with suppress(CkptfsError):
        if os.path.isdir(directory := home.stage_directory(formats.locate(name).name)):
            return inventory.summarise(directory)
    raise NotFound(name, "no such stage", phrase("List them with: `ckptfs stages`"))


def usage(summary: StageSummary) -> dict[str, int] | None:
    """The bytes that a stage holds, by what holds them. None for a stage that cannot be read."""
    with suppress(CkptfsError), inventory.looking_at(summary.directory) as stage:
        return inventory.usage(stage)
    return None


def drop(summary: StageSummary) -> int:
    """Delete a stage, and return the bytes that were freed."""
    name, size = summary.checkpoint, summary.size()
    if summary.is_newer:
        raise Refused(f"{summary.problem}, or lose them by deleting {summary.directory}")
    with suppress(DamagedStage):
        if name and summary.entries and not (summary.is_gone() or storage.is_remote(name)) and is_staged_upon(name):
            raise Refused(name, "is still there, and has staged edits", "Commit or discard them first")
    hold = home.Hold.exclusive(summary.directory, name or summary.id)
    try:
        if inventory.summarise(summary.directory) != summary:
            raise Busy(name or summary.id, "its stage has just changed", "Look at it again")
        hold.remove_stage()
    finally:
        hold.release()
    return size


def export(summary: StageSummary, directory: str) -> tuple[list[str], list[str]]:
    """Returns the names of the files that were written, and the edits that no file can show."""
    if os.path.lexists(directory) and not (os.path.isdir(directory) and not os.listdir(directory)):
        raise AlreadyExists(directory, "already exists", "Name a new directory")
    with inventory.looking_at(summary.directory) as stage:
        _attach_if_unchanged(stage, summary)
        files = inventory.written_files(stage)
    disk.make_directories(directory)
    for name, file in files.items():
        path = os.path.join(directory, name)
        disk.make_directories(os.path.dirname(path))
        with disk.replace(path) as sink:
            sink.copy(file)
    return sorted(files), _edits_without_values(stage.copy_edits(), files)


def _attach_if_unchanged(stage: Stage, summary: StageSummary) -> None:
    """Recipes over the checkpoint's own tensors can be worked out only while it is as it was."""
    nodes = filter(None, stage.copy_edits().values())
    if summary.checkpoint and any(node.value.paths_read and node.value.stored_path is None for node in nodes):
        with suppress(CkptfsError):
            options = Options(raw=bool(stage.setting("raw")))
            checkpoint = formats.open_checkpoint(formats.locate_directly(summary.checkpoint), options)
            if checkpoint.fingerprint == summary.fingerprint:
                stage.attach(checkpoint.tensors, checkpoint.naming)
                stage.ask_about_extra_state(checkpoint.has_extra_state)


def _edits_without_values(overlay: Nodes, exported: Collection[str]) -> list[str]:
    nodes = {name.removesuffix(SUFFIX): node for name, node in overlay.items() if is_tensor_file(name)}
    origins = {node.origin for node in nodes.values() if node}
    edits = []
    for path in sorted(nodes, key=natural_order):
        if (node := nodes[path]) is None:
            if path not in origins:
                edits.append(f"deleted {path}")
        elif (source := node.value.stored_path) is not None:
            edits.append(f"{'renamed' if source == node.origin else 'copied'} {source} -> {path}")
        elif path + SUFFIX not in exported:
            edits.append(f"computed {path} ({', '.join(node.value.labels) or 'from values that are gone'})")
    return edits
