"""The stages of all checkpoints."""

from collections.abc import Iterator

import click

from ckptfs.commands.render import columns
from ckptfs.commands.verb import DISK_PATH, Data, verb
from ckptfs.errors import UsageError
from ckptfs.stage import home, inventory
from ckptfs.surgery import stages as kept
from ckptfs.text import counted, format_size


def _render(data: Data) -> Iterator[str]:
    if isinstance(data, dict):
        if "to" in data:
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
    if (export is None) != (to is None) or (drop and export) or "" in (drop, export):
        raise UsageError("use either --drop ID, or --export ID --to DIR")
    if export and to:
        found = kept.find(export)
        return {"id": found.id, "to": to, "files": kept.export(found, to)}
    if drop:
        found = kept.find(drop)
        return {"id": found.id, "bytes": kept.drop(found)}
    return [
        {
            "id": summary.id,
            "checkpoint": summary.checkpoint,
            "bytes": summary.size(),
            "gone": kept.is_gone(summary),
            "mounted_at": home.mounted_at(summary.directory),
            "problem": summary.problem,
        }
        for summary in inventory.summaries()
    ]
