"""`load` and `save`: copy values between the stage and .npy or .npz files."""

from collections.abc import Iterator, Sequence

import click

from ckptfs.commands.options import role_option
from ckptfs.commands.render import remarks, tensors_named
from ckptfs.commands.verb import DISK_PATH, TREE_PATH, Data, unless_dry_run, verb
from ckptfs.stage.values import kept_dtype
from ckptfs.text import counted, natural_order, some
from ckptfs.workspace import Workspace, selection
from ckptfs.workspace.batch import warnings_between
from ckptfs.workspace.selection import left_out_by_role


def _render_load(data: Data) -> Iterator[str]:
    yield f"Loaded {tensors_named(data['paths'])}"
    yield from remarks(data)


@verb("load", render=_render_load, example="load runs/bert bert/pooler/bias bias.npy", edits=unless_dry_run)
@click.argument("path", type=TREE_PATH)
@click.argument("file", type=DISK_PATH)
def load(workspace: Workspace, path: str, file: str) -> Data:
    """Give a tensor, which may be new, the value in a .npy file.

    A directory or an .npz, as `save` writes them, is loaded into the scope PATH.
    """
    from ckptfs.operations import load_save

    before = workspace.stage.fork()
    paths = sorted(load_save.load(workspace, path, file), key=natural_order)
    retyped = [path for path in paths if workspace.tensors[path].dtype is not kept_dtype(workspace.stage, path)]
    choice = "another dtype than before, so commit will need --keep-dtypes or --new-dtypes"
    warnings = [f"{some(retyped)}: {choice}"] if retyped else []
    return {"paths": paths, "warnings": warnings + warnings_between(workspace, before)}


@verb(
    "save",
    render=lambda data: [f"Saved {counted(len(data['paths']), 'tensor')} to {data['file']}", *remarks(data)],
    example="save runs/bert bert/pooler/bias bias.npy\nsave runs/bert bert/pooler pooler.npz",
    writes_tensors=True,
)
@click.argument("path", type=TREE_PATH)
@click.argument("file", type=DISK_PATH)
@role_option
@click.option("--overwrite", is_flag=True, help="Replace a file that is not a .npy file, such as an .npz.")
def save(workspace: Workspace, path: str, file: str, roles: Sequence[str] = (), overwrite: bool = False) -> Data:
    """Write a tensor to a .npy file, or a scope to a directory or an .npz."""
    from ckptfs.operations import load_save

    paths = sorted(load_save.save(workspace, path, file, roles, overwrite), key=natural_order)
    warnings = load_save.not_saved(workspace, paths, is_whole=not selection.scope_named(workspace, path))
    return {"paths": paths, "file": file, "notes": left_out_by_role(workspace, path, roles), "warnings": warnings}
