"""`check --all-steps`: where in a run the trouble began."""

import posixpath
from contextlib import suppress
from dataclasses import asdict

from ckptfs.commands.verb import Data
from ckptfs.errors import CkptfsError, Damaged, FormatError, NotFound
from ckptfs.formats.interface import Location
from ckptfs.operations.check import Finding, examine
from ckptfs.runs.discovery import find_run
from ckptfs.runs.run import Run, Step
from ckptfs.workspace import Workspace


def run_of(location: Location) -> Run:
    """The run that has this checkpoint as a step, which may be a directory of its own."""
    directory, found = location.directory, []
    for _ in range(3):
        with suppress(CkptfsError):
            run = find_run(directory)
            own = [step for step in run.steps if step.location and step.location.name == location.name]
            if own and own[0].number is not None:
                return run
            found += [run] if own else []
        directory = posixpath.dirname(directory)
    if not found:
        raise NotFound(location.name, "is not a step of a run", "Name the run's directory")
    return found[0]


def check_steps(run: Run, with_tensorflow: bool) -> Data:
    """Check each step as it is stored, in order. The fields of a single check are those of all steps together."""
    rows, findings, first_bad, sizes = [], [], None, []
    for step in run.steps:
        found, own_sizes = _examine(step, with_tensorflow)
        which = {"step": step.number, "name": step.name}
        rows.append(which | {"findings": len(found)})
        findings += [finding | which for finding in found]
        sizes += own_sizes
        if found and first_bad is None:
            first_bad = which | {"path": next((path for finding in found for path in finding["paths"]), None)}
    totals = {"tensors": len(sizes), "bytes": sum(sizes), "staged": False, "part_of": None}
    return {"findings": findings, **totals, "steps": rows, "first_bad": first_bad}


def _examine(step: Step, with_tensorflow: bool) -> tuple[list[Data], list[int]]:
    """The step's findings, and the sizes of its tensors."""
    incomplete = [Finding("damage", f"is incomplete: {step.problem}")] if step.problem else []
    if step.location is None:
        return list(map(asdict, incomplete)), []
    try:
        with Workspace(step.location, "private") as workspace:
            found, sizes = examine(workspace, with_tensorflow), [tensor.nbytes for tensor in workspace.tensors.values()]
    except (Damaged, FormatError, NotFound) as error:
        return [unreadable(str(error))], []
    return list(map(asdict, found or incomplete)), sizes


def unreadable(message: str) -> Data:
    """The finding for a checkpoint that cannot be opened."""
    return {"kind": "unreadable", "message": message, "paths": [], "count": None, "first": None}
