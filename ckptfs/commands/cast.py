"""`cast`: give tensors another dtype."""

from collections.abc import Iterator, Sequence

import click

from ckptfs.commands.options import role_option
from ckptfs.commands.render import done, listed, remarks, signature, type_data
from ckptfs.commands.verb import TREE_PATH, Data, dry_run_option, unless_dry_run, verb
from ckptfs.tensors import dtypes
from ckptfs.text import counted, format_size, natural_order, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.selection import select


def _render(data: Data) -> Iterator[str]:
    if rows := data["cast"]:
        sizes = f"{format_size(data['old_bytes'])} -> {format_size(data['bytes'])}"
        yield f"{done(data, 'Cast', 'cast')} {counted(len(rows), 'tensor')} to {data['dtype']} ({sizes}):"
        cells = ((row["path"], f"from {signature(row['old'])}", f"{row['rounded']:,} rounded") for row in rows)
        yield from listed(cells, data["dry_run"])
    else:
        yield f"Nothing to cast to {data['dtype']}."
    if skipped := data["skipped"]:
        yield f"Left alone, as {data['dtype']} is not for their kind of value: {some(skipped)}"
    yield from remarks(data)


def _dtype_names(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    names = [*dtypes.ALIASES, *(name for name, dtype in dtypes.DTYPES.items() if dtype.itemsize)]
    return sorted(name for name in names if name.startswith(typed))


@verb("cast", render=_render, example="cast runs/bert '**' bfloat16 --role weight", edits=unless_dry_run)
@click.argument("pattern", type=TREE_PATH)
@click.argument("dtype", shell_complete=_dtype_names)
@role_option
@dry_run_option
def cast(workspace: Workspace, pattern: str, dtype: str, roles: Sequence[str] = (), dry_run: bool = False) -> Data:
    """Give tensors another dtype, rounding to nearest even.

    If any value would overflow, nothing is cast. A cast to a float leaves integers alone, and a cast to an
    integer takes only values that it holds exactly. It warns of values so small that they become zero.
    """
    from ckptfs.operations import cast as operation

    target, paths = dtypes.named(dtype), sorted(select(workspace, pattern, roles), key=natural_order)
    result = operation.cast(workspace, paths, target, dry_run)
    tensors = result.tensors
    return {
        "dtype": target.name,
        "cast": [
            {"path": path, "old": type_data(tensor), "rounded": result.losses[path].rounded}
            for path, tensor in tensors.items()
        ],
        "skipped": result.skipped,
        "old_bytes": sum(tensor.nbytes for tensor in tensors.values()),
        "bytes": sum(tensor.count * target.itemsize for tensor in tensors.values()),
        "dry_run": dry_run,
        "notes": result.notes,
        "warnings": result.warnings,
    }
