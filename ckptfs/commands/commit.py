"""`commit`: write the staged edits, in place or as a new checkpoint."""

from collections.abc import Iterator
from typing import Any

import click

from ckptfs.commands.render import columns, done, remarks
from ckptfs.commands.status import change_data, change_rows, side_rows, sides_data
from ckptfs.commands.verb import DISK_PATH, Arguments, Data, Rows, dry_run_option, verb
from ckptfs.formats import registry
from ckptfs.operations import commit as operation
from ckptfs.text import counted, format_size, some
from ckptfs.workspace import Workspace

_CONVERSION_CAVEAT = (
    "only tensors are carried over, bit for bit and under the same paths: no kernel is transposed, and no layer "
    "gets the name that another framework would give it"
)

format_option = click.option(
    "--format",
    "format_name",
    metavar="NAME",
    help=f"{', '.join(registry.NAMES[:-1])} or {registry.NAMES[-1]}, where the new path's extension does not say.",
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace a checkpoint that is at the new path.")
latest_option = click.option(
    "--latest", is_flag=True, help="Make the new checkpoint the step that TensorFlow resumes from in its directory."
)
allow_partial_option = click.option(
    "--allow-partial", is_flag=True, help="Write the new checkpoint even if ckptfs sees only a part of this one."
)


def _notes(outcome: operation.CommitResult) -> list[str]:
    if patches := outcome.publication.patches if outcome.publication else ():
        grown = [
            f"{patch.name} grows by {format_size(patch.growth)}, for its header" for patch in patches if patch.growth
        ]
        return [*grown, f"a program that has {some(patch.name for patch in patches)} open or mapped sees the change"]
    if files := outcome.side_files:
        return [f"with {counted(len(files), 'side file')}: {some(files)}"]
    return [_CONVERSION_CAVEAT] if outcome.is_conversion else []


def outcome_data(outcome: operation.CommitResult, dry_run: bool) -> Data:
    publication = outcome.publication
    return {
        "checkpoint": outcome.checkpoint,
        "changes": Rows(outcome.changes, change_data),
        **sides_data(outcome.side_changes),
        "method": publication and publication.method,
        "bytes": publication.size if publication else 0,
        "dry_run": dry_run,
        "backup": outcome.backup,
        "dropped_snapshots": outcome.dropped_snapshots,
        "notes": _notes(outcome) + outcome.notes,
        "warnings": [*(() if outcome.is_conversion else outcome.warnings), *outcome.omissions],
    }


def _render(data: Data) -> Iterator[str]:
    if data["method"] is None:
        yield "Nothing to commit."
        return
    count = len(data["changes"]) + len(data["metadata"]) + len(data["side_files"])
    changes, size = counted(count, "change"), format_size(data["bytes"])
    if data["dry_run"]:
        yield from columns((op.ljust(8), *rest) for op, *rest in (*change_rows(data["changes"]), *side_rows(data)))
    if data["in_place"]:
        yield f"{done(data, 'Committed', 'commit')} {changes} to {data['checkpoint']} ({data['method']}, {size})"
    else:
        yield f"{done(data, 'Wrote', 'write')} {data['checkpoint']} ({size}) with {changes}"
        if count and not data["dry_run"]:
            yield f"The original is unchanged{', and its edits are still staged' if data['staged'] else ''}."
    if data["backup"]:
        yield f"The old checkpoint is in {data['backup']}"
    if dropped := data["dropped_snapshots"]:
        yield f"{done(data, 'Dropped', 'drop')} {counted(len(dropped), 'snapshot')}: {some(dropped)}"
    yield from remarks(data)


def _edits(arguments: Arguments) -> bool:
    return not (arguments.get("dry_run") or arguments.get("to"))


def _hide_snapshot(data: Data, name: str) -> Data:
    return data | {"dropped_snapshots": [dropped for dropped in data["dropped_snapshots"] if dropped != name]}


@verb(
    "commit",
    render=_render,
    example="commit runs/bert\ncommit runs/bert --to edited/model.ckpt",
    edits=_edits,
    commits=True,
    replaces_files=True,
    writes_tensors=True,
    reports_pieces=True,
    hide_snapshot=_hide_snapshot,
)
@click.option(
    "--to",
    type=DISK_PATH,
    metavar="PATH",
    help="Write a new checkpoint, or with DIR/ a whole model, and leave this one and its edits.",
)
@format_option
@overwrite_option
@latest_option
@allow_partial_option
@dry_run_option
@click.option("--backup", is_flag=True, help="Keep the old checkpoint beside it, in the directory NAME.bak.")
@click.option("--compact", is_flag=True, help="Leave no dead bytes, overwritten values included.")
@click.option(
    "--patch",
    is_flag=True,
    help="Write only what changed, within a safetensors or GGUF file. A program that has it mapped sees that.",
)
@click.option("--repair", is_flag=True, help="Also collapse repeated slashes in keys.")
@click.option("--update-meta", is_flag=True, help="Carry renames and deletions into the saver of a TF1 .meta file.")
@click.option("--keep-dtypes", is_flag=True, help="Convert values that were written in another dtype back.")
@click.option("--new-dtypes", is_flag=True, help="Store values that were written in another dtype as they are.")
def commit(workspace: Workspace, **flags: Any) -> Data:
    """Write the staged edits to the checkpoint, all or none.

    With nothing staged, it finishes a commit that was interrupted.
    """
    options = operation.CommitOptions(**flags)
    data = outcome_data(operation.commit(workspace, options), options.dry_run)
    if options.dry_run or options.to is not None:
        data["changes"] = list(data["changes"])  # these have values, which would keep files open
    return data | {"in_place": options.to is None, "staged": workspace.has_edits()}
