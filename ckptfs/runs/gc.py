"""Deleting the steps that no rule keeps."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from ckptfs.errors import NotFound, Refused, UsageError
from ckptfs.runs import removal
from ckptfs.runs.model import Run, Step
from ckptfs.runs.protection import needed_by_others, reasons_in_use, reasons_to_spare
from ckptfs.runs.repair import state_faults
from ckptfs.runs.retention import Rule
from ckptfs.runs.upkeep import maintain, write_state
from ckptfs.runs.use import Uses
from ckptfs.text import some

# For each step, why it stays. One with no reason goes.
Verdicts = dict[Step, list[str]]


def collect(
    path: str, rules: Mapping[str, Rule], globs: Sequence[str], apply: bool, step_pattern: str | None = None
) -> dict[str, Any]:
    """Each rule is under the words that report it."""
    if not (rules or globs):
        raise UsageError("no rule says what to keep. Add --keep-last, --keep-every, --keep-one-per or --keep")

    def act(run: Run) -> dict[str, Any]:
        verdicts = _judge(run, rules, globs)
        freed = removal.bytes_freed(run, _doomed(verdicts))
        if apply:
            freed -= _carry_out(run, verdicts)
        return {
            "directory": run.directory,
            "steps": [
                {"name": step.name, "step": step.number, "bytes": step.size, "keep": bool(why), "reasons": why}
                for step, why in verdicts.items()
            ],
            "freed": freed,
            "applied": apply,
            "warnings": _warnings(run, is_rewritten=apply and _lists_any(run, _doomed(verdicts))),
        }

    return maintain("gc", path, step_pattern, apply, act)


def _doomed(verdicts: Verdicts) -> list[Step]:
    return [step for step, reasons in verdicts.items() if not reasons]


def _judge(run: Run, rules: Mapping[str, Rule], globs: Sequence[str]) -> Verdicts:
    if run.state and not run.state.mentions:
        raise Refused(f"{run.state.file.path}: {run.state.flaw}, so the latest step is unknown. First run: repair")
    verdicts: Verdicts = {step: [] for step in run.steps}
    for steps in run.series.values():
        for label, rule in rules.items():
            kept = set(rule(sorted({step.number or 0 for step in steps})))
            for step in steps:
                verdicts[step] += [label] * (step.number in kept)
    for glob in globs:
        for step in _matching(run, glob):
            verdicts[step].append(f"--keep {glob}")
    uses, half_deleted = Uses(run), removal.half_deleted(run)
    for step in run.steps:
        if step not in half_deleted:
            verdicts[step] += reasons_to_spare(run, step, uses.of(step))
    for step, reason in needed_by_others(run, set(_doomed(verdicts))).items():
        verdicts[step].append(reason)
    return verdicts


def _matching(run: Run, glob: str) -> list[Step]:
    pattern = glob.rstrip("/")
    steps = [
        step
        for step in run.steps
        if any(name == pattern or fnmatchcase(name, pattern) for name in (step.name, *step.save.files))
    ]
    if not steps:
        raise NotFound(f"{glob}: matches no step. Their names are: {some(step.name for step in reversed(run.steps))}")
    return steps


def _lists_any(run: Run, steps: Sequence[Step]) -> bool:
    return any(step.name in run.mentions for step in steps)


def _carry_out(run: Run, verdicts: Verdicts) -> int:
    """A step that comes into use meanwhile gets a reason after all. Returns the bytes that are not freed for that."""
    doomed, spared = _doomed(verdicts), []
    if run.state and _lists_any(run, doomed):
        names = {step.name for step in doomed}
        if staying := [mention for mention in run.state.mentions if mention.step not in names]:
            write_state(run, staying)
    removal.begin(run, doomed)
    uses = Uses(run)
    for step in doomed:
        if step.problem is None:
            verdicts[step] += reasons_in_use(uses.of(step))
        if not removal.is_unchanged(run, step):
            verdicts[step].append("saved again just now")
        if verdicts[step]:
            spared.append(step)
        else:
            removal.remove(run, step)
    removal.finish(run)
    return removal.bytes_freed(run, spared) if spared else 0


def _warnings(run: Run, is_rewritten: bool) -> list[str]:
    warnings = []
    if len(run.series) > 1:
        warnings.append(f"the rules apply to each series by itself: {some(run.series, most=5)}")
    faults = [fault for fault in state_faults(run) if not is_rewritten or fault["fix"] == "drop"]
    if run.state and faults:
        warnings.append(f"{run.state.file.path} {faults[0]['problem']}. See: repair")
    return warnings
