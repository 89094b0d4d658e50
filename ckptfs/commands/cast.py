"""`cast`: give tensors another dtype."""

from collections.abc import Iterator, Sequence

import click

from ckptfs.commands.options import role_option
from ckptfs.commands.render import done, listed, remarks, signature, type_data
from ckptfs.commands.verb import TREE_PATH, Data, dry_run_option, unless_dry_run, verb
from ckptfs.tensors import dtypes
from ckptfs.tensors.quantized import BLOCK_TYPES
from ckptfs.tensors.tensor import UNQUANTIZED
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
    In GGUF, DTYPE may be a quantized type such as Q8_0.
    """
    from ckptfs.operations import cast as operation
    from ckptfs.operations.quantize import quantize

    blocks = dtype.upper() if dtype.upper() in BLOCK_TYPES.keys() - {UNQUANTIZED} else None
    target, paths = (
        dtypes.named("float32" if blocks else dtype),
        sorted(select(workspace, pattern, roles), key=natural_order),
    )
    if blocks or (workspace.checkpoint.can_quantize and target.name == "float32"):
        result = quantize(workspace, paths, blocks or UNQUANTIZED, dry_run)
    else:
        result = operation.cast(workspace, paths, target, dry_run)
    tensors = result.tensors
    count = sum(tensor.count for tensor in tensors.values())
    return {
        "dtype": blocks or target.name,
        "cast": [
            {"path": path, "old": type_data(tensor), "rounded": result.losses[path].rounded}
            for path, tensor in tensors.items()
        ],
        "skipped": result.skipped,
        "old_bytes": sum(tensor.stored_bytes for tensor in tensors.values()),
        "bytes": BLOCK_TYPES[blocks].bytes_for(count) if blocks else count * target.itemsize,
        "dry_run": dry_run,
        "notes": result.notes,
        "warnings": result.warnings,
    }
