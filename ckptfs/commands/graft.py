"""`graft`: take tensors from another checkpoint."""

from collections.abc import Iterator, Sequence

import click

from ckptfs.commands.options import role_option
from ckptfs.commands.render import done, listed, remarks
from ckptfs.commands.verb import DISK_PATH, TREE_PATH, Data, dry_run_option, unless_dry_run, verb
from ckptfs.commit.wholeness import besides_tensors
from ckptfs.errors import UsageError
from ckptfs.messages import phrase
from ckptfs.operations import graft as operation
from ckptfs.text import counted, format_size, natural_order
from ckptfs.workspace import Workspace
from ckptfs.workspace.second_checkpoint import open_second, select_in
from ckptfs.workspace.selection import left_out_by_role


def _render(data: Data) -> Iterator[str]:
    amount = f"{counted(len(data['grafted']), 'tensor')} ({format_size(data['bytes'])})"
    yield f"{done(data, 'Took', 'take')} {amount} from {data['source']}:"
    rows = (("replaced" if row["replaced"] else "added", row["path"]) for row in data["grafted"])
    yield from listed(rows, data["dry_run"])
    yield from remarks(data)


@verb("graft", render=_render, example="graft runs/tagger runs/bert bert --overwrite", edits=unless_dry_run)
@click.argument("source", type=DISK_PATH)
@click.argument("pattern", required=False)
@role_option
@click.option("--prefix", type=TREE_PATH, metavar="SCOPE", help="Put them under this scope.")
@click.option(
    "--as", "as_", type=TREE_PATH, metavar="SCOPE", help="Put them here, in place of the scope PATTERN names."
)
@click.option("--overwrite", is_flag=True, help="Replace tensors that have the same paths.")
@click.option("--link", is_flag=True, help="Copy nothing now. SOURCE must then stay as it is until commit.")
@dry_run_option
def graft(
    workspace: Workspace,
    source: str,
    pattern: str | None = None,
    roles: Sequence[str] = (),
    prefix: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    link: bool = False,
    as_: str | None = None,
) -> Data:
    """Take the tensors of SOURCE, or those of them that PATTERN matches.

    SOURCE may be of any format, and is read as it is stored. The stage keeps its own copy of the values,
    unless --link is given.
    """
    if as_ is not None and prefix is not None:
        raise UsageError(phrase("give either `--as` or `--prefix`"))
    with open_second(source, workspace.options.raw) as (other, notes):
        paths = sorted(select_in(other, pattern, roles), key=natural_order)
        root = "" if as_ is None else operation.root_of(other, pattern, paths)
        place = workspace.as_path(as_) if as_ else prefix or ""
        result = operation.graft(workspace, other, paths, place, overwrite, dry_run, link, root)
        notes += left_out_by_role(other, pattern, roles)
        notes += besides_tensors(other.checkpoint) if pattern is None else []
        size = sum(other.tensors[path].nbytes for path in paths)
    return {
        "source": other.location.name,
        "grafted": [
            {"path": path, "from": origin, "replaced": path in result.replaced}
            for path, origin in result.sources.items()
        ],
        "bytes": size,
        "dry_run": dry_run,
        "notes": notes,
        "warnings": result.warnings,
    }
