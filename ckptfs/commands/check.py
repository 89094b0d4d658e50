"""`check`: look for damage in a checkpoint's files and values."""

import os
from collections.abc import Iterator
from dataclasses import asdict

import click

from ckptfs import storage
from ckptfs.commands.render import columns, listed
from ckptfs.commands.verb import Data, verb
from ckptfs.errors import NotFound, UsageError
from ckptfs.formats.discovery.pieces import piece_of
from ckptfs.text import counted, format_size
from ckptfs.workspace import Workspace


def _render_steps(data: Data) -> Iterator[str]:
    steps, first = data["steps"], data["first_bad"]
    if first is None:
        yield f"No findings in {counted(len(steps), 'step')} ({format_size(data['bytes'])})."
        return
    yield from columns((row["name"], counted(row["findings"], "finding") if row["findings"] else "ok") for row in steps)
    yield f"The first bad step is {first['name']}" + (f", at {first['path']}:" if first["path"] else ":")
    own = (finding for finding in data["findings"] if finding["name"] == first["name"])
    yield from listed(((finding["kind"], finding["message"]) for finding in own), in_full=False)


def _render(data: Data) -> Iterator[str]:
    if "steps" in data:
        yield from _render_steps(data)
        return
    yield from columns((finding["kind"], finding["message"]) for finding in data["findings"])
    verdict = counted(len(data["findings"]), "finding") if data["findings"] else "No findings"
    if data["tensors"] is None:
        yield f"{verdict}. The checkpoint cannot be opened, so no tensor was checked."
    else:
        amount = f"{counted(data['tensors'], 'tensor')} ({format_size(data['bytes'])})"
        yield f"{verdict} in {amount}{', as staged' if data['staged'] else ''}."
    if data["part_of"] and not any(finding["kind"] == "piece" for finding in data["findings"]):
        yield f"Only this file was checked. It is a part of {data['part_of']}."


def _unopenable(message: str) -> Data:
    from ckptfs.commands.check_steps import unreadable

    return {"findings": [unreadable(message)], "tensors": None, "bytes": None, "staged": False, "part_of": None}


def _of_run(target: str, tensorflow: bool = False, all_steps: bool = False) -> Data:
    """Without opening the latest step first, which may be the one that cannot be opened."""
    if not (all_steps and (storage.is_remote(target) or os.path.isdir(target))):
        return None
    from ckptfs.commands.check_steps import check_steps
    from ckptfs.runs.discovery import find_run

    try:
        run = find_run(target)
    except (NotFound, UsageError):  # it may name one step
        return None
    is_run = len(run.steps) > 1 or any(step.number is not None for step in run.steps)
    return check_steps(run, tensorflow) if is_run else None


@verb(
    "check",
    render=_render,
    reports_pieces=True,
    example="check runs/bert\ncheck runs/bert --all-steps",
    of_run=_of_run,
    is_finding=lambda data: bool(data["findings"]),
    report_damage=_unopenable,
)
@click.option("--tensorflow", is_flag=True, help="Also have TensorFlow's own reader read all that is stored.")
@click.option("--all-steps", is_flag=True, help="Check every step of the run as stored, and name the first bad one.")
def check(workspace: Workspace, tensorflow: bool = False, all_steps: bool = False) -> Data:
    """Look for bad checksums, missing or unexplained bytes, NaN and Inf, an inconsistent object graph and stray files.

    Values are checked as they are staged. The exit status is 1 if anything is found.
    """
    from ckptfs.operations.check import examine

    if all_steps:
        from ckptfs.commands.check_steps import check_steps, run_of

        return check_steps(run_of(workspace.location), tensorflow)
    findings = examine(workspace, tensorflow)
    sizes = [tensor.nbytes for tensor in workspace.tensors.values()]
    return {
        "findings": [asdict(finding) for finding in findings],
        "tensors": len(sizes),
        "bytes": sum(sizes),
        "staged": workspace.has_edits(),
        "part_of": piece.whole if (piece := piece_of(workspace.checkpoint)) else None,
    }
