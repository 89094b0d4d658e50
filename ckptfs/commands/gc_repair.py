"""`gc` and `repair`: delete a run's old steps, and mend its directory."""

from collections.abc import Callable, Iterator, Sequence

import click

from ckptfs.commands.render import columns
from ckptfs.commands.steps import directory_argument, number_cell, step_pattern_option
from ckptfs.commands.verb import Data, verb
from ckptfs.runs import retention
from ckptfs.text import counted, format_size

_apply_option = click.option("--apply", is_flag=True, help="Do it. Without this, nothing is changed.")


def _render_gc(data: Data) -> Iterator[str]:
    delete, free = ("deleted", "freeing") if data["applied"] else ("delete", "to free")
    rows = [
        (
            "keep" if row["keep"] else delete,
            number_cell(row),
            row["name"],
            format_size(row["bytes"]),
            ", ".join(row["reasons"]),
        )
        for row in data["steps"]
    ]
    yield from columns(rows, right={1, 3})
    going = sum(not row["keep"] for row in data["steps"])
    amount = f"{going:,} of {counted(len(rows), 'step')}, {free} {format_size(data['freed'])}"
    if not (going or data["freed"]):
        yield "Nothing to delete."
    else:
        yield f"Deleted {amount}." if data["applied"] else f"Would delete {amount}. To do it, add --apply"
    yield from (f"warning: {warning}" for warning in data["warnings"])


def _count_option(name: str, help: str) -> Callable[[Callable[..., Data]], Callable[..., Data]]:
    return click.option(name, type=click.IntRange(min=1), metavar="N", multiple=True, help=help)


@verb("gc", render=_render_gc, example="gc runs/bert --keep-last 3 --keep-every 10000 --apply", takes_target=False)
@directory_argument
@_count_option("--keep-last", "Keep the N latest steps.")
@_count_option("--keep-every", "Keep the steps that are multiples of N.")
@_count_option("--keep-one-per", "Keep the highest step in each of [0, N], (N, 2N], ...")
@click.option("--keep-best", type=click.IntRange(min=1), metavar="N", help="Keep the N steps with the best metric.")
@click.option("--metric", metavar="NAME[:min|:max]", help="What --keep-best goes by, if not the trainer's choice.")
@click.option("--keep", metavar="GLOB", multiple=True, help="Keep the steps whose names match.")
@click.option("--unlisted", is_flag=True, help="Delete steps that the `checkpoint` file has dropped, too.")
@click.option("--force", is_flag=True, help="Delete steps that may not be older steps of the same run, too.")
@step_pattern_option
@_apply_option
def gc(
    directory: str,
    keep_last: Sequence[int] = (),
    keep_every: Sequence[int] = (),
    keep_one_per: Sequence[int] = (),
    keep_best: int | None = None,
    metric: str | None = None,
    keep: Sequence[str] = (),
    unlisted: bool = False,
    force: bool = False,
    step_pattern: str | None = None,
    apply: bool = False,
) -> Data:
    """Delete the steps that no rule keeps.

    It deletes only what is surely an older step of the same run, and says why it keeps the rest. It always keeps the
    latest step, the recorded best, those with no number, those that are half-written, linked to, mounted or staged
    upon, and every file that is not part of a step.
    """
    from ckptfs.runs.gc import Policy, collect

    rules = {
        **{f"--keep-last {n}": retention.largest(n) for n in keep_last},
        **{f"--keep-every {n}": retention.multiples_of(n) for n in keep_every},
        **{f"--keep-one-per {n}": retention.one_per(n) for n in keep_one_per},
    }
    return collect(directory, Policy(rules, keep, keep_best, metric, unlisted, force), apply, step_pattern)


def _render_repair(data: Data) -> Iterator[str]:
    faults = data["faults"]
    yield from columns((fault["fix"], f"{fault['file']} {fault['problem']}") for fault in faults)
    tense = "is" if data["applied"] or not faults else "would be"
    latest = f" The latest step {tense} {data['latest']}." if data["latest"] else ""
    if not faults:
        yield f"Nothing to repair.{latest}"
    elif data["applied"]:
        yield f"Repaired {counted(len(faults), 'fault')}.{latest}"
    else:
        yield f"Would repair {counted(len(faults), 'fault')}.{latest} To do it, add --apply"
    yield from (f"warning: {warning}" for warning in data["warnings"])


@verb("repair", render=_render_repair, example="repair runs/bert --apply", takes_target=False)
@directory_argument
@step_pattern_option
@_apply_option
def repair(directory: str, step_pattern: str | None = None, apply: bool = False) -> Data:
    """Mend or create a run's `checkpoint` file or a model's index of shards, and remove stray shards.

    Paths into another directory or machine become relative, and those of missing steps are dropped.
    """
    from ckptfs.runs import repair

    return repair.repair(directory, apply, step_pattern)
