"""The stages of all checkpoints."""

import os
from collections.abc import Iterator
from contextlib import suppress

import click

from ckptfs import storage
from ckptfs.commands.render import columns
from ckptfs.commands.verb import DISK_PATH, Data, verb
from ckptfs.errors import AlreadyExists, Busy, NotFound, Refused, UsageError
from ckptfs.stage import home, inventory
from ckptfs.stage.inventory import StageSummary
from ckptfs.stage.journal import DamagedStage
from ckptfs.storage import disk
from ckptfs.text import counted, format_size
from ckptfs.workspace import is_staged_upon


def _render(data: Data) -> Iterator[str]:
    if isinstance(data, dict):
        if data["to"]:
            yield f"Wrote {counted(len(data['files']), 'staged file')} to {data['to']}"
        else:
            yield f"Dropped the stage {data['id']}, freeing {format_size(data['bytes'])}"
    elif not data:
        yield "There are no stages."
    else:
        rows = [(row["id"], format_size(row["bytes"]), row["checkpoint"] or "", _remark(row)) for row in data]
        yield from columns([("ID", "SIZE", "CHECKPOINT"), *rows], right={1})


def _remark(row: Data) -> str:
    if row["mounted_at"]:
        return f"mounted at {row['mounted_at']}"
    return row["problem"] or (f"the checkpoint is gone: ckptfs stages --drop {row['id']}" if row["gone"] else "")


@verb(
    "stages",
    render=_render,
    example="stages\nstages --export 3f2a91c07be4d815 --to rescued\nstages --drop 3f2a91c07be4d815",
    takes_target=False,
)
@click.option("--drop", metavar="ID", help="Delete a stage that has no edits, is damaged, or whose checkpoint is gone.")
@click.option("--export", metavar="ID", help="Copy the values and scratch files that were written to a stage.")
@click.option("--to", type=DISK_PATH, metavar="DIR", help="The new directory for --export.")
def stages(drop: str | None = None, export: str | None = None, to: str | None = None) -> Data:
    """List the stages, each with its checkpoint and size.

    ID may also be the checkpoint's path.
    """
    if (export is None) != (to is None) or (drop and export):
        raise UsageError("use either --drop ID, or --export ID --to DIR")
    if export and to:
        return _export(_find(export), to)
    if drop:
        return _drop(_find(drop))
    return [
        {
            "id": summary.id,
            "checkpoint": summary.checkpoint,
            "bytes": summary.size(),
            "gone": _is_gone(summary),
            "mounted_at": home.mounted_at(summary.directory),
            "problem": summary.problem,
        }
        for summary in inventory.summaries()
    ]


def _is_gone(summary: StageSummary) -> bool:
    return summary.anchor is not None and not storage.is_remote(summary.anchor) and not os.path.exists(summary.anchor)


def _find(name: str) -> StageSummary:
    for summary in inventory.summaries():
        if name == summary.id or storage.absolute(name) == summary.checkpoint:
            return summary
    raise NotFound(f"{name}: no such stage. List them with: ckptfs stages")


def _drop(summary: StageSummary) -> Data:
    name, size = summary.checkpoint, summary.size()
    if summary.is_newer:
        raise Refused(f"{summary.problem}, or lose them by deleting {summary.directory}")
    with suppress(DamagedStage):
        if name and summary.entries and not (_is_gone(summary) or storage.is_remote(name)) and is_staged_upon(name):
            raise Refused(f"{name}: is still there, and has staged edits. Commit or discard them first")
    hold = home.Hold.exclusive(summary.directory, name or summary.id)
    try:
        if inventory.summarise(summary.directory) != summary:
            raise Busy(f"{name or summary.id}: its stage has just changed. Look at it again")
        hold.remove_stage()
    finally:
        hold.release()
    return {"id": summary.id, "bytes": size, "to": None}


def _export(summary: StageSummary, directory: str) -> Data:
    if os.path.lexists(directory) and not (os.path.isdir(directory) and not os.listdir(directory)):
        raise AlreadyExists(f"{directory}: already exists. Name a new directory")
    files = inventory.written_files(summary.directory)
    disk.make_directories(directory)
    for name, file in files.items():
        path = os.path.join(directory, name)
        disk.make_directories(os.path.dirname(path))
        with disk.replace(path) as sink:
            sink.copy(file)
    return {"id": summary.id, "to": directory, "files": sorted(files)}
