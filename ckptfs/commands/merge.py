"""`merge`: merge other models into this one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import click

from ckptfs.commands.options import role_option
from ckptfs.commands.render import done, listed, remarks
from ckptfs.commands.verb import DISK_PATH, TREE_PATH, Data, dry_run_option, unless_dry_run, verb
from ckptfs.text import counted, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.second_checkpoint import open_second


def _numbers(ctx: click.Context, param: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.split(",")]
    except ValueError:
        raise click.BadParameter("write numbers with commas between them") from None


def _render(data: Data) -> Iterator[str]:
    amount = counted(len(data["merged"]), "tensor")
    yield f"{done(data, 'Merged', 'merge')} {amount} with {some(data['others'])} ({data['recipe']}):"
    yield from listed(([path] for path in data["merged"]), data["dry_run"])
    if data["skipped"]:
        yield f"Left alone, as not weights or not floats: {some(data['skipped'])}"
    yield from remarks(data)


@verb(
    "merge",
    render=_render,
    example="merge ft-a ft-b --method slerp --weights 0.7,0.3\nmerge ft-a ft-b ft-c --method ties --base base",
    edits=unless_dry_run,
)
@click.argument("others", metavar="OTHER...", nargs=-1, required=True, type=DISK_PATH)
@click.option(
    "--method",
    type=click.Choice(["linear", "task", "slerp", "ties", "dare"]),
    default="linear",
    help="Default: linear, the weighted mean.",
)
@click.option("--base", type=DISK_PATH, metavar="BASE", help="For task, ties and dare: what all were tuned from.")
@click.option("--weights", callback=_numbers, metavar="W,...", help="One for each model, TARGET first. Default: all 1.")
@click.option("--density", type=float, metavar="D", help="For ties and dare: the share that is kept. Default: 0.5.")
@click.option("--seed", type=int, metavar="N", help="For dare. Default: 0.")
@click.option("--only", type=TREE_PATH, metavar="GLOB", help="Only the tensors that match.")
@role_option
@dry_run_option
def merge(
    workspace: Workspace,
    others: Sequence[str],
    method: str = "linear",
    base: str | None = None,
    weights: Sequence[float] | None = None,
    density: float | None = None,
    seed: int | None = None,
    only: str | None = None,
    roles: Sequence[str] = (),
    dry_run: bool = False,
) -> Data:
    """Merge the weights of other models into this one.

    OTHER and BASE may be of any format, and are read as they are stored. Nothing is copied, so they must stay
    as they are until commit.
    """
    from ckptfs.operations import merge as operation

    how = operation.choose_method(method, 1 + len(others), base is not None, weights, density, seed)
    with ExitStack() as stack:
        paths = dict.fromkeys(filter(None, (*others, base)))
        opened = {path: stack.enter_context(open_second(path, workspace.options.raw)) for path in paths}
        models, origin = [opened[path][0] for path in others], opened[base][0] if base else None
        result = operation.merge(workspace, models, origin, how, only, roles, dry_run)
    return {
        "others": [model.location.name for model in models],
        "base": origin and origin.location.name,
        "method": method,
        "weights": list(how.weights),
        "recipe": how.words,
        "merged": result.merged,
        "skipped": result.skipped,
        "missing": result.missing,
        "extra": result.extra,
        "dry_run": dry_run,
        "notes": [note for _, notes in opened.values() for note in notes],
        "warnings": result.warnings,
    }
