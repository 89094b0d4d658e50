"""Stages that no workspace has open: finding one, dropping it, and rescuing its values."""

import os
from contextlib import suppress

from ckptfs import storage
from ckptfs.errors import AlreadyExists, Busy, NotFound, Refused
from ckptfs.stage import home, inventory
from ckptfs.stage.inventory import StageSummary
from ckptfs.stage.journal import DamagedStage
from ckptfs.storage import disk
from ckptfs.workspace import is_staged_upon


def is_gone(summary: StageSummary) -> bool:
    return summary.anchor is not None and not storage.is_remote(summary.anchor) and not os.path.exists(summary.anchor)


def find(name: str) -> StageSummary:
    for summary in inventory.summaries():
        if name == summary.id or storage.absolute(name) == summary.checkpoint:
            return summary
    raise NotFound(f"{name}: no such stage. List them with: ckptfs stages")


def drop(summary: StageSummary) -> int:
    """Returns the bytes that were freed."""
    name, size = summary.checkpoint, summary.size()
    if summary.is_newer:
        raise Refused(f"{summary.problem}, or lose them by deleting {summary.directory}")
    with suppress(DamagedStage):
        if name and summary.entries and not (is_gone(summary) or storage.is_remote(name)) and is_staged_upon(name):
            raise Refused(f"{name}: is still there, and has staged edits. Commit or discard them first")
    hold = home.Hold.exclusive(summary.directory, name or summary.id)
    try:
        if inventory.summarise(summary.directory) != summary:
            raise Busy(f"{name or summary.id}: its stage has just changed. Look at it again")
        hold.remove_stage()
    finally:
        hold.release()
    return size


def export(summary: StageSummary, directory: str) -> list[str]:
    """Returns the names of the files that were written."""
    if os.path.lexists(directory) and not (os.path.isdir(directory) and not os.listdir(directory)):
        raise AlreadyExists(f"{directory}: already exists. Name a new directory")
    files = inventory.written_files(summary.directory)
    disk.make_directories(directory)
    for name, file in files.items():
        path = os.path.join(directory, name)
        disk.make_directories(os.path.dirname(path))
        with disk.replace(path) as sink:
            sink.copy(file)
    return sorted(files)
