"""Verbs that list tensors."""

from collections.abc import Iterator

import click

from ckptfs.commands.verb import TREE_PATH, Data, Line, verb
from ckptfs.text import format_shape, natural_order
from ckptfs.workspace import Workspace


def _render_tensors(rows: Data) -> Iterator[Line]:
    for row in rows:
        yield row["path"], row["dtype"], format_shape(row["shape"]), str(row["bytes"])


@verb("tensors", render=_render_tensors, example="tensors runs/bert '**/kernel'")
@click.argument("pattern", required=False, type=TREE_PATH)
def tensors(workspace: Workspace, pattern: str | None = None) -> Data:
    """List tensors: path, dtype, shape and bytes, separated by tabs."""
    rows = []
    for path in sorted(workspace.select(pattern), key=natural_order):
        tensor = workspace.tensors[path]
        key, dtype, shape = workspace.key_of(path), tensor.dtype.name, list(tensor.shape)
        rows.append({"path": path, "key": key, "dtype": dtype, "shape": shape, "bytes": tensor.nbytes})
    return rows
