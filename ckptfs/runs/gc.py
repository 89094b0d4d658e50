"""Deleting the steps that no rule keeps, and that are surely older steps of a run that goes on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from ckptfs.errors import NotFound, Refused, UsageError
from ckptfs.messages import Message, phrase
from ckptfs.runs import maintenance
from ckptfs.runs.in_use import Uses
from ckptfs.runs.maintenance import maintain, write_state
from ckptfs.runs.metrics import chosen_metric
from ckptfs.runs.protection import (
    Evidence,
    dropped_steps,
    named_steps,
    needed_by_others,
    reasons_in_use,
    reasons_to_spare,
)
from ckptfs.runs.repair import state_faults
from ckptfs.runs.retention import Rule, goes_by_rank
from ckptfs.runs.run import Run, Step
from ckptfs.text import counted, some

# For each step, why it stays. One with no reason goes.
Verdicts = dict[Step, list[str]]


@dataclass(frozen=True)
class Policy:
    """What the user has asked gc to keep."""

    # Each is under the words that report it.
    rules: Mapping[str, Rule] = field(default_factory=dict)
    globs: Sequence[str] = ()
    best: int | None = None
    metric: str | None = None
    unlisted: bool = False
    force: bool = False

    def __post_init__(self) -> None:
        if self.best is not None and not (isinstance(self.best, int) and self.best >= 1):
            raise UsageError(f"{self.best!r}", phrase("`--keep-best` needs a whole number of at least 1"))
        if self.metric is not None and not self.best:
            raise UsageError(phrase("`--metric` says what `--keep-best` goes by"), hint=phrase("Add `--keep-best N`"))
        if not (self.has_rules or self.unlisted):
            raise UsageError(
                "no rule says what to keep",
                hint=phrase("Add `--keep-last`, `--keep-every`, `--keep-one-per`, `--keep-best` or `--keep`"),
            )

    @property
    def has_rules(self) -> bool:
        return bool(self.rules or self.globs or self.best)


def collect(path: str, policy: Policy, apply: bool, step_pattern: str | None = None) -> dict[str, Any]:
    def act(run: Run) -> dict[str, Any]:
        verdicts, insisting = _judge(run, policy)
        freed = maintenance.bytes_freed(run, _doomed(verdicts))
        stuck = []
        if apply:
            freed -= _carry_out(run, verdicts)
            freed -= maintenance.bytes_of(run, stuck := maintenance.trash(run))
        is_rewritten = apply and _lists_any(run, _doomed(verdicts))
        return {
            "directory": run.directory,
            "steps": [
                {
                    "name": step.name,
                    "step": step.number,
                    "bytes": step.size,
                    "keep": bool(why),
                    "reasons": why,
                    "insist": insisting.get(step),
                }
                for step, why in verdicts.items()
            ],
            "freed": freed,
            "applied": apply,
            "warnings": [
                *_warnings(run, is_rewritten),
                *_ways_to_insist(insisting),
                *(f"{run.path(name)}: you may not delete it. Have its owner do that" for name in stuck),
            ],
        }

    return maintain("gc", path, step_pattern, apply, act)


def _doomed(verdicts: Verdicts) -> list[Step]:
    return [step for step, reasons in verdicts.items() if not reasons]


def _judge(run: Run, policy: Policy) -> tuple[Verdicts, dict[Step, str]]:
    """The reasons to keep each step, and for each that stays only for a doubt, the flag that overrules it."""
    if run.state and not run.state.mentions:
        raise Refused(
            run.state.file.path, f"{run.state.flaw}, so the latest step is unknown", phrase("First run: `repair`")
        )
    if policy.unlisted and not run.state:
        raise UsageError(
            run.directory,
            phrase("has no {} file, which `--unlisted` goes by", "`checkpoint`"),
            phrase("Use `--keep-last N`"),
        )
    dropped = dropped_steps(run)
    # What a restart has left behind, as opposed to a step that is about to be listed.
    abandoned = {
        step
        for series in (run.series if policy.unlisted else ())
        for step in run.set_aside(series)
        if step in dropped and step.written_ns < run.current(series)[-1].written_ns
    }
    verdicts = _by_rules(run, policy, dropped, abandoned)
    uses, half_deleted, named = Uses(run), maintenance.half_deleted(run), named_steps(run)
    for step in run.steps:
        if step not in half_deleted:
            verdicts[step] += reasons_to_spare(run, step, uses.of(step), step in abandoned)
        if step.name in named and step is not run.latest:
            verdicts[step].append(named[step.name])
        if not (verdicts[step] or maintenance.may_delete(run, step)):
            verdicts[step].append("you may not delete it")
    _keep_what_is_needed(run, verdicts)
    if policy.force:
        return verdicts, {}
    # An interrupted gc has itself dropped those that it noted.
    noted = maintenance.noted(run)
    preserved = {step for step in dropped if not (policy.unlisted or noted.issuperset(step.save.files))}
    insisting: dict[Step, str] = {}
    for series, steps in run.series.items():
        evidence = Evidence(run, series)
        for step in (step for step in steps if not verdicts[step]):
            if step in preserved and evidence.is_listed_in_full:
                verdicts[step], insisting[step] = ["the checkpoint file has dropped it"], "--unlisted"
            elif doubt := evidence.doubt(step, step in abandoned):
                verdicts[step], insisting[step] = [doubt], "--force"
    if insisting:
        _keep_what_is_needed(run, verdicts)
    return verdicts, insisting


def _keep_what_is_needed(run: Run, verdicts: Verdicts) -> None:
    for step, reason in needed_by_others(run, set(_doomed(verdicts))).items():
        verdicts[step].append(reason)


def _by_rules(run: Run, policy: Policy, dropped: set[Step], abandoned: set[Step]) -> Verdicts:
    verdicts: Verdicts = {step: [] for step in run.steps}
    for label, rule in policy.rules.items():
        for line in run.lines:
            for step in _kept_by(rule, line):
                if not (step in abandoned and goes_by_rank(rule)):
                    verdicts[step].append(label)
    if policy.best:
        metric = chosen_metric(run, policy.metric)
        for line in run.lines:
            for step in metric.best_first(line)[: policy.best]:
                verdicts[step].append(f"--keep-best {policy.best} ({metric.describe(step)})")
            for step in line:
                if step not in metric.values and not (verdicts[step] or policy.force):
                    verdicts[step].append(f"no {metric.name or 'figure'} is recorded for it")
    for glob in policy.globs:
        for step in _matching(run, glob):
            verdicts[step].append(f"--keep {glob}")
    if not policy.has_rules:
        for step in (step for line in run.lines for step in line if step not in dropped):
            verdicts[step].append("listed" if step.name in run.mentions else "its series is not listed")
    return verdicts


def _kept_by(rule: Rule, line: Sequence[Step]) -> list[Step]:
    if goes_by_rank(rule):
        ranks = {order: rank for rank, order in enumerate(sorted({step.order for step in line}))}
        kept = rule(list(ranks.values()))
        return [step for step in line if ranks[step.order] in kept]
    # Where steps start again in each epoch, their numbers can be compared only within one.
    numbers = [order[-1] for order in sorted({step.order for step in line})]
    is_one_count = numbers == sorted(set(numbers))
    groups: dict[tuple[int, ...], list[Step]] = defaultdict(list)
    for step in line:
        groups[() if is_one_count else step.order[:-1]].append(step)
    staying: list[Step] = []
    for steps in groups.values():
        kept = set(rule(sorted({step.order[-1] for step in steps})))
        staying += (step for step in steps if step.number in kept)
    return staying


def _matching(run: Run, glob: str) -> list[Step]:
    pattern = glob.rstrip("/")
    steps = [
        step
        for step in run.steps
        if any(name == pattern or fnmatchcase(name, pattern) for name in (step.name, *step.save.files))
    ]
    if not steps:
        raise NotFound(glob, "matches no step", f"Their names are: {some(step.name for step in reversed(run.steps))}")
    return steps


def _lists_any(run: Run, steps: Sequence[Step]) -> bool:
    return any(step.name in run.mentions for step in steps)


def _carry_out(run: Run, verdicts: Verdicts) -> int:
    """Delete the steps that have no reason to stay. Returns the bytes of those spared for coming into use meanwhile."""
    doomed, spared = _doomed(verdicts), []
    maintenance.begin(run, doomed)
    if run.state and _lists_any(run, doomed):
        names = {step.name for step in doomed}
        if staying := [mention for mention in run.state.mentions if mention.step not in names]:
            write_state(run, staying)
    uses = Uses(run)
    for step in doomed:
        if step.problem is None:
            verdicts[step] += reasons_in_use(uses.of(step))
        if not maintenance.is_unchanged(run, step):
            verdicts[step].append("saved again just now")
        if verdicts[step]:
            spared.append(step)
        else:
            maintenance.remove(run, step)
    maintenance.finish(run)
    return maintenance.bytes_freed(run, spared) if spared else 0


def _warnings(run: Run, is_rewritten: bool) -> list[str]:
    warnings = [line.remark for line in run.timelines.values() if line.remark]
    if len(run.series) > 1:
        warnings.append(
            Message(
                f"the rules apply to each series by itself: {some(run.series, most=5)}",
                hint=phrase("If they are one run, give `--step-pattern`"),
            )
        )
    faults = [fault for fault in state_faults(run) if not is_rewritten or fault["fix"] == "drop"]
    if run.state and faults:
        warnings.append(Message(f"{run.state.file.path} {faults[0]['problem']}", hint=phrase("See: `repair`")))
    return warnings


def _ways_to_insist(insisting: Mapping[Step, str]) -> list[str]:
    causes = {
        "--unlisted": "the trainer may have set aside to keep for good",
        "--force": "may not be from the same run, or may not be older",
    }
    warnings = []
    for flag, cause in causes.items():
        if names := [step.name for step, needed in insisting.items() if needed == flag]:
            kept = f"{counted(len(names), 'step')} that {cause}: {some(names)}"
            warnings.append(f"keeping {kept}. To delete such steps too, add {flag}")
    return warnings
