"""`rollback`: put back the backup that a commit kept."""

from collections.abc import Iterator

import click

from ckptfs import storage
from ckptfs.commands.render import done, remarks
from ckptfs.commands.verb import DISK_PATH, Data, dry_run_option, unless_dry_run, verb
from ckptfs.commit.backup import read_manifest
from ckptfs.commit.rollback import Rollback, locate_by_backup, roll_back
from ckptfs.operations import rollback as operation
from ckptfs.text import format_size
from ckptfs.workspace import Workspace


def _data(outcome: Rollback, dry_run: bool) -> Data:
    publication, warnings = outcome.publication, []
    if (manifest := read_manifest(outcome.source)) is None:
        warnings.append(f"{outcome.source}: has no manifest, so only the format's own checksums, if any, were checked")
    elif manifest.checkpoint != outcome.checkpoint:
        warnings.append(f"{outcome.source}: was made of {manifest.checkpoint}, which is taken to have moved here")
    size = publication.size if publication else None
    return _result(outcome.checkpoint, outcome.source, size, outcome.kept, dry_run, warnings)


def _result(
    checkpoint: str, source: str, size: int | None, kept: str | None, dry_run: bool, warnings: list[str]
) -> Data:
    return {
        "checkpoint": checkpoint,
        "from": source,
        "changed": size is not None,
        "bytes": size or 0,
        "backup": kept,
        "dry_run": dry_run,
        "notes": [],
        "warnings": warnings,
    }


def _render(data: Data) -> Iterator[str]:
    if not data["changed"]:
        yield f"Nothing to roll back: {data['checkpoint']} is the same as {data['from']}"
        return
    size = format_size(data["bytes"])
    yield f"{done(data, 'Rolled', 'roll')} {data['checkpoint']} back to {data['from']} ({size})"
    if data["backup"]:
        yield f"What it replaced is in {data['backup']}"
    yield from remarks(data)


def _without_checkpoint(target: str, backup: str | None, no_backup: bool, dry_run: bool) -> Data:
    """Roll back a checkpoint that cannot be opened. Its stage is left alone, so any edits in it are kept."""
    if storage.is_remote(target):
        return None if backup else _undo_overwrite(storage.absolute(target), dry_run)
    location = locate_by_backup(target, backup)
    return location and _data(roll_back(location, backup, not no_backup, dry_run), dry_run)


def _undo_overwrite(url: str, dry_run: bool) -> Data:
    from ckptfs.storage.remote.overwrite import unsettled

    if not (found := unsettled(url)):
        return None
    size = found.size()
    return _result(found.checkpoint, found.copies, size, None, dry_run, []) if dry_run or found.settle() else None


@verb(
    "rollback",
    render=_render,
    example="rollback runs/bert\nrollback model.pt model.pt.bak2",
    edits=unless_dry_run,
    replaces_files=True,
    without_checkpoint=_without_checkpoint,
)
@click.argument("backup", required=False, type=DISK_PATH)
@click.option("--no-backup", is_flag=True, help="Do not keep what is replaced.")
@dry_run_option
def rollback(workspace: Workspace, backup: str | None = None, no_backup: bool = False, dry_run: bool = False) -> Data:
    """Put back what `commit --backup` kept, all or none.

    BACKUP is a directory such as NAME.bak, by default the latest. It is checked first, and stays as it is. What it
    replaces becomes another backup. On a URL, it puts back what an interrupted `--overwrite` was replacing.
    """
    return _data(operation.rollback(workspace, backup, not no_backup, dry_run), dry_run)
