"""`resize`: grow or cut one axis of a variable."""

from collections.abc import Iterator, Sequence

import click

from ckptfs.commands.render import done, listed, remarks, signature, type_data
from ckptfs.commands.verb import TREE_PATH, Data, dry_run_option, unless_dry_run, verb
from ckptfs.errors import UsageError
from ckptfs.text import counted, format_shape
from ckptfs.workspace import Workspace


def _render(data: Data) -> Iterator[str]:
    if not data["resized"]:
        yield f"Its shape is {format_shape(data['shape'])} already."
        return
    by_change: dict[str, list[str]] = {}
    for row in data["shapes"]:
        change = f"from {format_shape(row['old_shape'])} to {format_shape(row['shape'])}"
        by_change.setdefault(change, []).append(row["path"])
    for change, paths in by_change.items():
        yield f"{done(data, 'Resized', 'resize')} {counted(len(paths), 'tensor')} {change}:"
        yield from listed(zip(paths), in_full=True)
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
@click.argument("path", metavar="PATH...", nargs=-1, required=True, type=TREE_PATH)
@click.option("--axis", type=int, required=True, metavar="N", help="The axis to grow or cut. -1 is the last.")
@click.option("--size", type=click.IntRange(0), required=True, metavar="N", help="Its new length.")
@click.option(
    "--fill",
    type=click.Choice(["zeros", "mean", "normal"]),
    default="zeros",
    help="New rows: zeros (the default), the old rows' mean, or random with the old values' mean and deviation.",
)
@dry_run_option
def resize(
    workspace: Workspace, path: str | Sequence[str], axis: int, size: int, fill: str = "zeros", dry_run: bool = False
) -> Data:
    """Grow or cut a vocabulary or a class head at its end, together with its slots and averages.

    It names the other tensors that have the old size, such as a head's bias.
    """
    from ckptfs.operations import resize as operation

    paths = list(map(workspace.resolve, [path] if isinstance(path, str) else path))
    if not paths:
        raise UsageError("name the tensors to resize")
    old = {path: list(tensor.shape) for path, tensor in workspace.tensors.items()}
    result = operation.resize(workspace, paths, axis, size, fill, dry_run)
    return {
        "resized": list(result.shapes),
        "old_shape": old[paths[0]],
        "shape": list(result.shapes.get(paths[0], old[paths[0]])),
        "shapes": [{"path": path, "old_shape": old[path], "shape": list(new)} for path, new in result.shapes.items()],
        "others": [{"path": other, **type_data(workspace.tensors[other])} for other in result.others],
        "dry_run": dry_run,
        "notes": result.notes,
        "warnings": result.warnings,
    }
