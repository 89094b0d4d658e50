"""`plot`: draw a tensor to an image file."""

import click

from ckptfs.commands.verb import DISK_PATH, TREE_PATH, Data, verb
from ckptfs.workspace import Workspace


@verb("plot", render=lambda data: [f"Wrote {data['file']}"], example="plot runs/bert bert/pooler/kernel -o kernel.png")
@click.argument("path", type=TREE_PATH)
@click.option("--output", "-o", type=DISK_PATH, required=True, help="The .png, .svg or .pdf file to write or replace.")
def plot(workspace: Workspace, path: str, output: str) -> Data:
    """Draw a tensor's heat map and histogram.

    More than two axes are flattened to the squarest matrix. It needs matplotlib, which is the `plot` extra.
    """
    from ckptfs.analysis import plot

    path = workspace.resolve(path)
    plot.plot(path, workspace.tensors[path], output)
    return {"path": path, "file": output}
