"""Mending a run's state file and its indexes of shards, and removing stray shards."""

import posixpath
from collections.abc import Iterator
from typing import Any

from ckptfs import storage
from ckptfs.commit.latest import replace_state
from ckptfs.errors import NotFound, Refused
from ckptfs.formats.discovery.directory import is_directory
from ckptfs.formats.discovery.interface import Mention, RunState
from ckptfs.messages import phrase
from ckptfs.runs.maintenance import maintain, unsettled, write_state
from ckptfs.runs.repair_index import repair_indexes
from ckptfs.runs.run import Run, Step
from ckptfs.storage import disk

# `fix` is "create" or "rewrite" (the file), "rebuild" (an index),
# "relocate" (a path in it), "drop" (a path from it) or "delete" (the file).
Fault = dict[str, Any]


def repair(path: str, apply: bool, step_pattern: str | None = None) -> dict[str, Any]:
    def act(run: Run) -> dict[str, Any]:
        faults = list(state_faults(run))
        mentions = _mended(run, run.state) if run.state and faults else None
        if missing := _missing_state(run):
            faults.append(_fault(missing[0], "is missing, so training would start from scratch", "create"))
            if apply:
                replace_state(run.path(missing[0]), missing[1], None)
        strays = [name for step in run.whole.values() for name in _strays(run, step)]
        faults += (_fault(name, "is left over from another shard count", "delete") for name in strays)
        if apply and mentions:
            write_state(run, mentions)
        if apply and strays:
            for name in strays:
                disk.unlink(run.path(name))
            disk.sync_path(run.directory)
        latest = mentions[-1].step if mentions else run.latest and run.latest.name
        warnings = [warning for step in run.steps if (warning := _beyond_repair(run, step))]
        return {"directory": run.directory, "faults": faults, "latest": latest, "applied": apply, "warnings": warnings}

    directory = storage.absolute(path) if path else path
    is_local = is_directory(directory) and not storage.is_remote(directory)
    # Indexes come first: a step that lacks one is incomplete, and would be dropped from the state file.
    indexes, warnings = repair_indexes(directory, apply) if is_local else ([], [])
    try:
        data = maintain("repair", path, step_pattern, apply, act)
    except NotFound:
        has_index = is_local and any("index" in name for name in storage.list_directory(directory) if ".json" in name)
        if step_pattern or not (indexes or warnings or has_index):
            raise
        data = {"directory": directory, "faults": [], "latest": None, "applied": apply, "warnings": []}
    faults = [_fault(fault.file, fault.problem, "rebuild") for fault in indexes]
    mended = tuple(posixpath.join(directory, fault.file) for fault in indexes)
    warnings += (warning for warning in data["warnings"] if not any(name in warning for name in mended))
    return data | {"faults": [*faults, *data["faults"]], "warnings": warnings}


def _fault(file: str, problem: str, fix: str) -> Fault:
    return {"file": file, "problem": problem, "fix": fix}


def state_faults(run: Run) -> Iterator[Fault]:
    if run.state is None:
        return
    file = posixpath.basename(run.state.file.path)
    if run.state.flaw:
        yield _fault(file, run.state.flaw, "rewrite")
    for mention in run.state.mentions:
        if loss := _loss(run, mention):
            yield _fault(file, f"names {mention.written}, which is {loss}", "drop")
        elif mention.corrected:
            yield _fault(file, f"names {mention.written}, which here is {mention.corrected}", "relocate")


def _missing_state(run: Run) -> tuple[str, bytes] | None:
    """The name and contents of the state file that the run's format keeps, if it is not there."""
    latest = run.latest
    owner = latest.save.format if latest else None
    if latest is None or owner is None or owner.state_name is None or owner.state_name in run.names:
        return None
    earlier = [step.save for step in run.main_series if step is not latest and step.save.format is owner]
    return owner.state_name, owner.new_state([*earlier, latest.save])


def _loss(run: Run, mention: Mention) -> str | None:
    """Why a step that the state file lists cannot be resumed from. None if it can."""
    if mention.step is None:
        return "not here"
    return "incomplete" if mention.step in run.incomplete else None


def _mended(run: Run, state: RunState) -> list[Mention]:
    mentions = [mention for mention in state.mentions if not _loss(run, mention)]
    if not mentions:
        steps = run.main_series or filter(None, [run.latest])
        mentions = [mention for step in steps if (mention := state.mention_of(step.name))]
    if not mentions:
        raise Refused(state.file.path, "there is no whole step for it to name", phrase("Copy one here. See: `steps`"))
    # Two paths may have become one.
    last = {mention.corrected or mention.written: mention for mention in mentions}
    return [mention for mention in mentions if last[mention.corrected or mention.written] is mention]


def _strays(run: Run, step: Step) -> list[str]:
    """The step's shards that nothing reads. There are none while a save or a commit may be about to use them."""
    if unsettled(run, step):
        return []
    return step.save.format.stray_files(step.checkpoint, step.save) if step.save.format else []


def _beyond_repair(run: Run, step: Step) -> str | None:
    if step.problem:
        return f"{step.name} is incomplete and is left as it is: {step.problem}"
    reason = unsettled(run, step)
    advice = "" if step.save.unfinished else phrase(". Finish that with: `commit {}`", step.checkpoint.name)
    return reason and f"{step.name} has an {reason} and is left as it is" + advice
