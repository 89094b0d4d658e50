"""The steps that gc keeps whatever its rules say."""

import os
from collections import defaultdict
from collections.abc import Iterator, Set

from ckptfs.formats.folders import BACKUP
from ckptfs.runs.model import Run, Step
from ckptfs.runs.upkeep import unsettled
from ckptfs.runs.use import Use
from ckptfs.text import some

_MOST_LINKS = 40


def reasons_to_spare(run: Run, step: Step, use: Use) -> Iterator[str]:
    if step is run.latest:
        yield "latest"
    elif step.number is None:
        yield "no step number"
    elif step.problem is None and step.number == run.series[step.series][-1].number:
        # A trainer lists a step only after it has saved it.
        yield "highest of its series"
    if step.problem:
        yield "incomplete"
    elif reason := unsettled(run, step):
        yield reason
    if run.state and step.name in run.state.named_elsewhere:
        yield f"named in {run.state.named_elsewhere[step.name]}"
    yield from reasons_in_use(use)
    if step.is_directory:
        yield from _of_directory(run, step)


def reasons_in_use(use: Use) -> Iterator[str]:
    if use.mounted_at:
        yield f"mounted at {use.mounted_at}"
    if use.is_staged_upon:
        yield "staged edits"


def _of_directory(run: Run, step: Step) -> Iterator[str]:
    inner = [name for name, status in step.files.items() if status.is_directory]
    if any(map(BACKUP.search, inner)):
        yield "holds a backup"
    if any(os.path.ismount(run.path(name)) for name in inner):
        yield "holds a mount point"
    # A whole model does not show that the optimizer's state beside it has been written.
    *earlier, last = run.series.get(step.series) or [step]
    if earlier and step is earlier[-1] and (lacking := _members(step) - _members(last)):
        yield f"{last.name} has no {some(sorted(lacking), most=1)} yet"


def _members(step: Step) -> set[str]:
    names = {name.split("/")[1] for name in step.files if "/" in name}
    return {name for name in names if not (name.startswith(".") or BACKUP.search(name))}


def needed_by_others(run: Run, doomed: Set[Step]) -> dict[Step, str]:
    """Those of `doomed` that something that stays links to, or shares a file with."""
    owners: dict[str, list[Step]] = defaultdict(list)
    for step in run.steps:
        for name in step.save.files:
            owners[name].append(step)
    needed: dict[Step, str] = {}
    staying = [(name, name) for name in run.names if name not in owners]
    staying += ((step.name, name) for step in run.steps if step not in doomed for name in step.files)
    while staying:
        user, name = staying.pop()
        for entry in _entries_reached(run, name):
            for step in owners.get(entry, ()):
                if step in doomed and step not in needed:
                    needed[step] = f"needed by {user}"
                    staying += ((step.name, file) for file in step.files)
    return needed


def _entries_reached(run: Run, name: str) -> Iterator[str]:
    """The names in the run's directory that `name` is, lies under, or leads to link by link."""
    path, root = run.path(name), run.path("")
    for _ in range(_MOST_LINKS):
        if path.startswith(root):
            yield path[len(root) :].partition("/")[0]
        if not os.path.islink(path):
            return
        parent, leaf = os.path.split(os.path.join(os.path.dirname(path), os.readlink(path)).rstrip("/"))
        path = os.path.normpath(os.path.join(os.path.realpath(parent), leaf))
