"""`strip` and `promote-ema`: turn a training checkpoint into one for inference."""

from collections.abc import Iterator

from ckptfs.commands.render import done, listed, remarks
from ckptfs.commands.verb import Data, dry_run_option, unless_dry_run, verb
from ckptfs.text import counted, format_size
from ckptfs.workspace import Workspace


def _render_strip(data: Data) -> Iterator[str]:
    tensors, files = data["removed"], data["side_files"]
    if removed := [*tensors, *files]:
        parts = [f"{counted(len(tensors), 'tensor')} of optimizer state"] if tensors else []
        amount = " and ".join([*parts, f"{counted(len(files), 'file')} of training state"] if files else parts)
        yield f"{done(data, 'Removed', 'remove')} {amount}, which frees {format_size(data['bytes'])} at commit:"
        yield from listed(zip(removed), data["dry_run"])
    else:
        yield "There is no optimizer state to remove."
    yield from remarks(data)


@verb("strip", render=_render_strip, example="strip runs/bert", edits=unless_dry_run)
@dry_run_option
def strip(workspace: Workspace, dry_run: bool = False) -> Data:
    """Remove the optimizers' state, and a Trainer's files. Weights, moving averages and the global step stay."""
    from ckptfs.operations import strip as operation

    result = operation.strip(workspace, dry_run)
    return {
        "removed": result.removed,
        "side_files": result.side_files,
        "bytes": result.size,
        "dry_run": dry_run,
        "warnings": result.warnings,
    }


def _render_promotion(data: Data) -> Iterator[str]:
    yield f"{done(data, 'Replaced', 'replace')} {counted(len(data['promoted']), 'weight')} by the moving average:"
    yield from listed(((row["path"], f"from {row['from']}") for row in data["promoted"]), data["dry_run"])
    if without := data["without_average"]:
        yield f"Left {counted(len(without), 'weight')} with no average:"
        yield from listed(zip(without), in_full=True)
    yield from remarks(data)


@verb("promote-ema", render=_render_promotion, example="promote-ema runs/inception", edits=unless_dry_run)
@dry_run_option
def promote_ema(workspace: Workspace, dry_run: bool = False) -> Data:
    """Give each weight the value of its moving average, and list the weights that have none.

    The averages stay where they are too. To drop them, remove the tensors of role `ema`.
    """
    from ckptfs.operations.promote_ema import promote

    result = promote(workspace, dry_run)
    return {
        "promoted": [{"path": path, "from": average} for path, average in result.averages.items()],
        "without_average": result.without_average,
        "dry_run": dry_run,
        "warnings": result.warnings,
    }
