"""`convert`: write the staged tensors as a new checkpoint of any format."""

from collections.abc import Iterator, Sequence

import click

from ckptfs.commands.commit import allow_partial_option, format_option, latest_option, outcome_data, overwrite_option
from ckptfs.commands.options import role_option
from ckptfs.commands.render import done, remarks
from ckptfs.commands.verb import DISK_PATH, TREE_PATH, Data, dry_run_option, verb
from ckptfs.operations import commit
from ckptfs.text import counted, format_size, natural_order, parse_size, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.selection import left_out_by_role, only_roles, select


def _render(data: Data) -> Iterator[str]:
    amount = f"{counted(data['tensors'], 'tensor')}, {format_size(data['bytes'])}"
    yield f"{done(data, 'Wrote', 'write')} {data['checkpoint']} ({amount})"
    yield from remarks(data)


@verb(
    "convert",
    render=_render,
    example="convert runs/bert bert.safetensors --role weight --max-shard-size 5GB",
    writes_tensors=True,
    reports_pieces=True,
)
@click.argument("dest", type=DISK_PATH)
@click.argument("pattern", default=".", type=TREE_PATH)
@role_option
@format_option
@click.option("--max-shard-size", metavar="SIZE", help="Split it into files of at most this size, if its format can.")
@overwrite_option
@latest_option
@allow_partial_option
@dry_run_option
def convert(
    workspace: Workspace,
    dest: str,
    pattern: str | None = None,
    roles: Sequence[str] = (),
    format_name: str | None = None,
    max_shard_size: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    allow_partial: bool = False,
    latest: bool = False,
) -> Data:
    """Write the tensors, or those that PATTERN matches, in another format.

    Paths are kept (enc/w becomes enc.w), and values bit for bit. It neither transposes kernels nor maps one
    framework's layer names to another's. It names all that it leaves out. A DEST that ends in a slash gets a whole
    model, with its configuration and tokenizer.
    """
    paths = select(workspace, pattern, roles)
    only = None if len(paths) == len(workspace.tensors) else paths
    shard_size = None if max_shard_size is None else parse_size(max_shard_size)
    options = commit.CommitOptions(
        to=dest,
        format_name=format_name,
        overwrite=overwrite,
        dry_run=dry_run,
        allow_partial=allow_partial,
        latest=latest,
        only=only,
        max_shard_size=shard_size,
        flat=True,
        training_state=not only_roles(roles) or "optimizer" in roles,
    )
    outcome = commit.commit(workspace, options)
    data = outcome_data(outcome, dry_run) | {"tensors": outcome.tensors}
    data["notes"] += left_out_by_role(workspace, pattern, roles)
    if unmatched := sorted(set(workspace.tensors) - set(select(workspace, pattern)), key=natural_order):
        data["notes"].append(f"left out {counted(len(unmatched), 'tensor')} outside the pattern: {some(unmatched)}")
    return {key: data[key] for key in ("checkpoint", "bytes", "dry_run", "notes", "warnings", "tensors")}
