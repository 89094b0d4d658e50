"""`stages`: list the stages of all checkpoints, and drop, export or rebase one."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict

import click

from ckptfs.commands.render import columns, remarks
from ckptfs.commands.verb import DISK_PATH, Data, verb
from ckptfs.errors import UsageError
from ckptfs.messages import phrase
from ckptfs.operations import stages as operation
from ckptfs.operations import stages_rebase
from ckptfs.stage import home, inventory
from ckptfs.text import counted, format_size, some


def _render(data: Data) -> Iterator[str]:
    if isinstance(data, list):
        yield from _render_list(data)
    elif "to" in data:
        yield f"Wrote {counted(len(data['files']), 'staged file')} to {data['to']}"
        if data["left_out"]:
            yield f"Left out, as they hold no values of their own: {some(data['left_out'], 10)}"
    elif "checkpoint" in data:
        yield f"The edits are now staged on {data['checkpoint']}. See: status"
        yield from remarks(data)
    else:
        yield f"Dropped the stage {data['id']}, freeing {format_size(data['bytes'])}"


def _render_list(stages: Data) -> Iterator[str]:
    if not stages:
        yield "There are no stages."
        return
    rows = [
        (row["id"], format_size(row["bytes"]), _holders(row), row["checkpoint"] or "", _remark(row)) for row in stages
    ]
    yield from columns([("ID", "SIZE", "HELD BY", "CHECKPOINT"), *rows], right={1})
    for row in stages:
        if row["held_by"] and row["held_by"]["undo"] and not row["gone"]:
            size = format_size(row["held_by"]["undo"])
            yield f"To free the {size} that undo holds: ckptfs undo {shlex.quote(row['checkpoint'])} --forget"


def _holders(row: Data) -> str:
    return ", ".join(f"{holder} {format_size(size)}" for holder, size in (row["held_by"] or {}).items() if size) or "-"


def _remark(row: Data) -> str:
    if row["mounted_at"]:
        return f"mounted at {row['mounted_at']}"
    return row["problem"] or ("the checkpoint is gone: use --rebase, --export or --drop" if row["gone"] else "")


@verb(
    "stages",
    render=_render,
    example="stages\nstages --rebase model.safetensors\nstages --rebase 3f2a91c07be4d815 --to moved/model.safetensors\n"
    "stages --export 3f2a91c07be4d815 --to rescued\nstages --drop 3f2a91c07be4d815",
    takes_target=False,
)
@click.option("--drop", metavar="ID", help="Delete a stage that has no edits, is damaged, or whose checkpoint is gone.")
@click.option("--export", metavar="ID", help="Copy the values and scratch files that were written to a stage.")
@click.option("--rebase", metavar="ID", help="Carry the edits over to a checkpoint that was touched, copied or moved.")
@click.option("--to", type=DISK_PATH, metavar="PATH", help="The new directory for --export, or where --rebase looks.")
@click.option("--force", is_flag=True, help="With --rebase: go on where nothing tells whether a tensor has changed.")
def stages(
    drop: str | None = None,
    export: str | None = None,
    to: str | None = None,
    rebase: str | None = None,
    force: bool = False,
) -> Data:
    """List the stages, each with its checkpoint, its size and what takes that space.

    ID may also be the checkpoint's path.
    """
    chosen = [name for name in (drop, export, rebase) if name is not None]
    if len(chosen) > 1 or "" in chosen or (not rebase and (force or (export is None) != (to is None))):
        raise UsageError(
            phrase(
                "use either `--drop ID`, or `--export ID` `--to DIR`, or `--rebase ID` [`--to CHECKPOINT`] [`--force`]"
            )
        )
    if rebase:
        return asdict(stages_rebase.rebase(operation.find(rebase), to, force))
    if export and to:
        found = operation.find(export)
        files, left_out = operation.export(found, to)
        return {"id": found.id, "to": to, "files": files, "left_out": left_out}
    if drop:
        found = operation.find(drop)
        return {"id": found.id, "bytes": operation.drop(found)}
    return [
        {
            "id": summary.id,
            "checkpoint": summary.checkpoint,
            "bytes": summary.size(),
            "held_by": operation.usage(summary),
            "gone": summary.is_gone(),
            "mounted_at": home.mounted_at(summary.directory),
            "problem": summary.problem,
        }
        for summary in inventory.summaries()
    ]
