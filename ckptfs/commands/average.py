"""`average`: write the average of several checkpoints as a new one."""

from collections.abc import Iterator, Sequence

import click

from ckptfs.commands.commit import format_option, latest_option, overwrite_option
from ckptfs.commands.options import role_option
from ckptfs.commands.render import columns, remarks
from ckptfs.commands.steps import step_pattern_option
from ckptfs.commands.verb import DISK_PATH, TREE_PATH, Data, verb
from ckptfs.errors import UsageError
from ckptfs.text import counted, format_size


def _render(data: Data) -> Iterator[str]:
    yield from columns(
        (f"{row['weight']:.4g}", row["checkpoint"], "newest" if row["newest"] else "") for row in data["inputs"]
    )
    copied = f", {data['copied']:,} copied from the newest" if data["copied"] else ""
    averaged = f"{counted(data['averaged'], 'tensor')} averaged"
    yield f"Wrote {data['checkpoint']} ({format_size(data['bytes'])}): {averaged}{copied}"
    yield from remarks(data)


@verb(
    "average",
    render=_render,
    example="average runs/bert --last 5 --to averaged/model.ckpt\naverage a.pt b.pt --weights 1,3 --to soup.pt",
    takes_target=False,
)
@click.argument("checkpoints", metavar="CHECKPOINT...", nargs=-1, required=True, type=DISK_PATH)
@click.option("--to", type=DISK_PATH, metavar="PATH", required=True, help="The new checkpoint.")
@click.option("--last", type=click.IntRange(min=1), metavar="N", help="Take the N latest steps of one directory.")
@click.option("--weights", metavar="W,W,...", help="One for each checkpoint, in order; with --last, oldest first.")
@click.option("--only", type=TREE_PATH, metavar="PATTERN", help="Average only what matches. The rest is the newest's.")
@role_option
@step_pattern_option
@format_option
@overwrite_option
@latest_option
def average(
    checkpoints: Sequence[str],
    to: str,
    last: int | None = None,
    weights: str | None = None,
    step_pattern: str | None = None,
    format_name: str | None = None,
    overwrite: bool = False,
    latest: bool = False,
    only: str | None = None,
    roles: Sequence[str] = (),
) -> Data:
    """Write the average of several checkpoints, or of a directory's last steps.

    Floats are averaged in float64 and keep their dtype. Everything else comes from the newest checkpoint.
    """
    from ckptfs.runs import average

    try:
        shares = None if weights is None else [float(weight) for weight in weights.split(",")]
    except ValueError:
        raise UsageError(weights, "not a list of weights", "Write it like 1,2,3") from None
    return average.average(checkpoints, to, last, shares, step_pattern, format_name, overwrite, latest, only, roles)
