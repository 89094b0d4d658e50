"""`resize`: grow or cut one axis of a variable."""

from collections.abc import Iterator

import click

from ckptfs.commands.render import done, listed, remarks, signature, type_data
from ckptfs.commands.verb import TREE_PATH, Data, dry_run_option, unless_dry_run, verb
from ckptfs.text import counted, format_shape
from ckptfs.workspace import Workspace


def _render(data: Data) -> Iterator[str]:
    if not data["resized"]:
        yield f"Its shape is {format_shape(data['shape'])} already."
        return
    shapes = f"from {format_shape(data['old_shape'])} to {format_shape(data['shape'])}"
    yield f"{done(data, 'Resized', 'resize')} {counted(len(data['resized']), 'tensor')} {shapes}:"
    yield from listed(zip(data["resized"]), in_full=True)
    if others := data["others"]:
        yield "These have an axis of the old size too, and may need the same:"
        yield from listed(((row["path"], signature(row)) for row in others), data["dry_run"])
    yield from remarks(data)


@verb(
    "resize",
    render=_render,
    example="resize runs/bert bert/embeddings/word_embeddings --axis 0 --size 32000 --fill mean",
    edits=unless_dry_run,
)
@click.argument("path", type=TREE_PATH)
@click.option("--axis", type=int, required=True, metavar="N", help="The axis to grow or cut. -1 is the last.")
@click.option("--size", type=click.IntRange(0), required=True, metavar="N", help="Its new length.")
@click.option(
    "--fill",
    type=click.Choice(["zeros", "mean", "normal"]),
    default="zeros",
    help="New rows: zeros (the default), the old rows' mean, or random with the old values' mean and deviation.",
)
@dry_run_option
def resize(workspace: Workspace, path: str, axis: int, size: int, fill: str = "zeros", dry_run: bool = False) -> Data:
    """Grow or cut a vocabulary or a class head at its end, together with its slots and averages.

    It names the other tensors that have the old size, such as a head's bias.
    """
    from ckptfs.operations import resize as operation

    path = workspace.resolve(path)
    old_shape = workspace.tensors[path].shape
    result = operation.resize(workspace, path, axis, size, fill, dry_run)
    return {
        "resized": list(result.tensors),
        "old_shape": list(old_shape),
        "shape": list(result.shape),
        "others": [{"path": other, **type_data(workspace.tensors[other])} for other in result.others],
        "dry_run": dry_run,
        "warnings": result.warnings,
    }
