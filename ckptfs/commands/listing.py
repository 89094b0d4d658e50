"""Verbs that list tensors."""

from collections.abc import Iterator, Sequence

import click

from ckptfs.analysis.roles import Roles, select
from ckptfs.commands.selection import role_option
from ckptfs.commands.verb import TREE_PATH, Data, Line, verb
from ckptfs.text import format_shape, natural_order
from ckptfs.workspace import Workspace


def _render_tensors(rows: Data) -> Iterator[Line]:
    for row in rows:
        yield row["path"], row["dtype"], format_shape(row["shape"]), str(row["bytes"])


@verb("tensors", render=_render_tensors, example="tensors runs/bert '**/kernel'")
@click.argument("pattern", required=False, type=TREE_PATH)
@role_option
def tensors(workspace: Workspace, pattern: str | None = None, roles: Sequence[str] = ()) -> Data:
    """List tensors: path, dtype, shape and bytes, separated by tabs."""
    rows, role_of = [], Roles(workspace).of
    for path in sorted(select(workspace, pattern, roles), key=natural_order):
        tensor = workspace.tensors[path]
        key, dtype, shape = workspace.key_of(path), tensor.dtype.name, list(tensor.shape)
        row = {"path": path, "key": key, "dtype": dtype, "shape": shape, "bytes": tensor.nbytes}
        rows.append(row | {"role": role_of(path)})
    return rows
