"""`reset-optimizer`: give the optimizers the state of new ones."""

import math
from collections.abc import Iterator, Sequence

import click

from ckptfs.commands.render import done, listed, remarks
from ckptfs.commands.verb import Data, dry_run_option, unless_dry_run, verb
from ckptfs.errors import UsageError
from ckptfs.text import counted, some
from ckptfs.workspace import Workspace


def _render(data: Data) -> Iterator[str]:
    rows = [(row["path"], f"from {row['from']}" if row["from"] else f"to {row['value']:g}") for row in data["reset"]]
    rows += ((path, "removed") for path in data["removed"])
    yield f"{done(data, 'Reset', 'reset')} {counted(len(rows), 'tensor')} of optimizer state:"
    yield from listed(rows, data["dry_run"])
    if data["kept"]:
        yield f"Left as they are, being settings: {some(data['kept'])}"
    yield from remarks(data)


def _given(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        if name and math.isfinite(float(value)):
            return name, float(value)
    except ValueError:
        pass
    raise UsageError(text, "is not a kind of state and a number", "Write it like accumulator=0.1")


@verb("reset-optimizer", render=_render, example="reset-optimizer runs/bert", edits=unless_dry_run)
@click.option(
    "--initial",
    metavar="KIND=VALUE",
    multiple=True,
    help="What a kind of state starts at, where the checkpoint does not record it. May be repeated.",
)
@dry_run_option
def reset_optimizer(workspace: Workspace, initial: Sequence[str] = (), dry_run: bool = False) -> Data:
    """Give the optimizers the state of new ones. Weights, the learning rate and the global step stay."""
    from ckptfs.operations.reset_optimizer import reset

    result = reset(workspace, dict(map(_given, initial)), dry_run)
    rows = [{"path": path, "value": value, "from": None} for path, value in result.filled.items()]
    rows += ({"path": path, "value": None, "from": weight} for path, weight in result.averages.items())
    return {
        "reset": rows,
        "removed": result.removed,
        "kept": result.settings,
        "dry_run": dry_run,
        "warnings": result.warnings,
    }
