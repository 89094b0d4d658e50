"""`extract`: keep one scope alone."""

from collections.abc import Iterator

import click

from ckptfs.commands.render import done, listed, remarks
from ckptfs.commands.verb import TREE_PATH, Data, dry_run_option, unless_dry_run, verb
from ckptfs.text import counted, format_size, some
from ckptfs.workspace import Workspace


def _render(data: Data) -> Iterator[str]:
    yield f"{done(data, 'Moved', 'move')} {counted(len(data['kept']), 'tensor')} from {data['scope']} to the root:"
    yield from listed(((row["path"],) for row in data["kept"]), data["dry_run"])
    if removed := data["removed"]:
        amount = f"{counted(len(removed), 'other')} ({format_size(data['bytes'])})"
        yield f"{done(data, 'Removed', 'remove')} {amount}: {some(removed)}"
    yield from remarks(data)


@verb("extract", render=_render, example="extract last.ckpt state_dict/model", edits=unless_dry_run)
@click.argument("scope", type=TREE_PATH)
@dry_run_option
def extract(workspace: Workspace, scope: str, dry_run: bool = False) -> Data:
    """Keep one scope alone, at the root.

    A PyTorch file becomes a flat state dict, without its other values.
    """
    from ckptfs.operations import extract as operation

    result = operation.extract(workspace, scope, dry_run)
    return {
        "scope": result.scope,
        "kept": [{"path": new, "from": old} for old, new in result.moves.items()],
        "removed": result.removed,
        "bytes": result.size,
        "dry_run": dry_run,
        "warnings": result.warnings,
    }
