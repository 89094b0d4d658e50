"""`transpose`, `split` and `concat`: rearrange the elements of tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import click

from ckptfs.commands.options import role_option
from ckptfs.commands.render import done, listed, remarks, signature, type_data
from ckptfs.commands.verb import TREE_PATH, Data, dry_run_option, unless_dry_run, verb
from ckptfs.text import counted, natural_order, some
from ckptfs.workspace import Workspace, selection

if TYPE_CHECKING:
    from ckptfs.operations.transpose_split_concat import Rearrangement


def _integers(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter("write whole numbers with commas between them") from None


def _data(result: "Rearrangement", dry_run: bool) -> Data:
    return {
        "tensors": [{"path": path, **type_data(tensor)} for path, tensor in result.tensors.items()],
        "removed": result.removed,
        "skipped": result.skipped,
        "dry_run": dry_run,
        "warnings": result.warnings,
    }


def _render(past: str, present: str) -> Callable[[Data], Iterator[str]]:
    def render(data: Data) -> Iterator[str]:
        yield f"{done(data, past, present)} {counted(len(data['tensors']), 'tensor')}:"
        yield from listed(((row["path"], signature(row)) for row in data["tensors"]), data["dry_run"])
        if data["removed"]:
            yield f"{done(data, 'Removed', 'remove')} {some(data['removed'])}"
        if data["skipped"]:
            yield f"Left alone, for their dtype or number of axes: {some(data['skipped'])}"
        yield from remarks(data)

    return render


_axis_option = click.option("--axis", type=int, required=True, metavar="N", help="Along this axis. -1 is the last.")
_keep_option = click.option("--keep", is_flag=True, help="Do not remove PATH.")


@verb(
    "transpose",
    render=_render("Transposed", "transpose"),
    example="transpose runs/bert '**/kernel'\ntranspose runs/resnet conv1/kernel --axes 3,2,0,1",
    edits=unless_dry_run,
)
@click.argument("pattern", type=TREE_PATH)
@click.option("--axes", callback=_integers, metavar="N,...", help="The old axes in their new order. Default: reversed.")
@role_option
@dry_run_option
def transpose(
    workspace: Workspace,
    pattern: str,
    axes: Sequence[int] | None = None,
    roles: Sequence[str] = (),
    dry_run: bool = False,
) -> Data:
    """Reorder the axes of tensors, and of their slots."""
    from ckptfs.operations import transpose_split_concat as operation

    paths = sorted(selection.tensor_or_matches(workspace, pattern, roles), key=natural_order)
    return _data(operation.transpose(workspace, paths, axes, dry_run), dry_run)


@verb(
    "split",
    render=_render("Split into", "split into"),
    example="split runs/gpt qkv q k v --axis 0",
    edits=unless_dry_run,
)
@click.argument("path", type=TREE_PATH)
@click.argument("names", metavar="NAME...", nargs=-1, required=True, type=TREE_PATH)
@_axis_option
@click.option("--sizes", callback=_integers, metavar="N,...", help="The length of each part. Default: equal.")
@_keep_option
@dry_run_option
def split(
    workspace: Workspace,
    path: str,
    names: Sequence[str],
    axis: int,
    sizes: Sequence[int] | None = None,
    keep: bool = False,
    dry_run: bool = False,
) -> Data:
    """Replace a tensor by its parts along an axis."""
    from ckptfs.operations import transpose_split_concat as operation

    parts = [selection.path_for(workspace, name) for name in names]
    return _data(operation.split(workspace, workspace.resolve(path), parts, axis, sizes, keep, dry_run), dry_run)


@verb(
    "concat",
    render=_render("Joined into", "join into"),
    example="concat runs/gpt q k v --to qkv --axis 0",
    edits=unless_dry_run,
)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=TREE_PATH)
@click.option("--to", type=TREE_PATH, required=True, metavar="PATH", help="The tensor that they become.")
@_axis_option
@_keep_option
@dry_run_option
def concat(
    workspace: Workspace, paths: Sequence[str], to: str, axis: int, keep: bool = False, dry_run: bool = False
) -> Data:
    """Replace tensors by one that joins them along an axis."""
    from ckptfs.operations import transpose_split_concat as operation

    parts, whole = [workspace.resolve(path) for path in paths], selection.path_for(workspace, to)
    return _data(operation.concat(workspace, parts, whole, axis, keep, dry_run), dry_run)
