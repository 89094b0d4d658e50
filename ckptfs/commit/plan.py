"""What a commit would do, and why it could not. Status shows this; commit acts on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckptfs import storage
from ckptfs.commit import swaps
from ckptfs.commit.copies import with_copies
from ckptfs.commit.model_config import disagreements
from ckptfs.commit.numbered_state import after_removals
from ckptfs.commit.sides import SidePlan, plan_sides, stale_graph_warnings
from ckptfs.commit.trainer_optimizer import with_optimizer
from ckptfs.commit.wholeness import refusals_in_place
from ckptfs.errors import Refused
from ckptfs.formats.interface import Checkpoint, Review
from ckptfs.messages import Message, phrase
from ckptfs.stage.net import DtypeChoice, Net, net_difference
from ckptfs.stage.stage import Stage
from ckptfs.tensors.changes import Change
from ckptfs.text import natural_order


@dataclass(frozen=True)
class Plan:
    # The staged changes, and those that the format says must follow.
    changes: Sequence[Change]
    net: Net
    warnings: Sequence[str]
    blockers: Sequence[str]
    blockers_in_place: Sequence[str]
    sides: SidePlan
    # Those of `warnings` that are about a graph beside the checkpoint.
    stale_graphs: Sequence[str] = ()
    # Those that are about config.json, which hold in any format.
    of_config: Sequence[str] = ()

    def require_clear(self, in_place: bool) -> None:
        drafts = [
            Message(path, f"is a draft ({reason})", f"Save it in full, or: discard {path}")
            for path, reason in self.net.drafts.items()
        ]
        if problems := [*drafts, *self.blockers, *(self.blockers_in_place if in_place else ())]:
            more = phrase(" ({} more in: `status`)", f"{len(problems) - 1:,}") if len(problems) > 1 else ""
            raise Refused(problems[0] + more)


def make_plan(checkpoint: Checkpoint, stage: Stage, dtypes: DtypeChoice = None, form: Checkpoint | None = None) -> Plan:
    """`form` judges the changes of tensors in the checkpoint's stead."""
    net, sides = net_difference(stage, dtypes), plan_sides(checkpoint, stage)
    changes = _in_order(net.changes)
    if stage.stale:
        return Plan(changes, net, [], [stage.stale], [], sides)
    of_config = disagreements(checkpoint, stage) if changes or sides.changes else []
    sides = with_optimizer(sides, checkpoint, stage) if changes else sides
    numbered = after_removals(checkpoint, net, sides, changes)
    sides = numbered.sides
    checkpoint = form or sides.checkpoint
    copies = with_copies(checkpoint, numbered.changes)
    review = swaps.review(checkpoint, net, copies.changes) if changes or sides.inner else Review([])
    frozen = [
        Message(change.origin, f"is frozen, and would be {change.op} along with its variable", "Thaw it first")
        for change in (set(review.changes) - set(changes) if stage.frozen else ())
        if change.origin in stage.frozen and stage.in_base(f"{change.origin}.npy") == stage.node(f"{change.origin}.npy")
    ]
    in_place = [*review.refusals_in_place, *sides.stale]
    if (changes or sides.changes) and (reason := why_not_in_place(checkpoint)):
        in_place = [reason]
    elif changes or sides.inner:
        in_place += refusals_in_place(checkpoint, review.changes)
    if review.changes != changes:
        review = replace(review, changes=_in_order(review.changes))
    blockers = [*net.blockers, *sides.blockers, *copies.refusals, *review.refusals, *frozen]
    stale = [] if blockers else stale_graph_warnings(checkpoint, review.changes, sides)
    warnings = [*copies.warnings, *review.warnings, *numbered.warnings, *of_config, *stale]
    return Plan(review.changes, net, warnings, blockers, in_place, sides, stale, of_config)


def _in_order(changes: Sequence[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: natural_order(change.path))


def why_not_in_place(checkpoint: Checkpoint) -> str | None:
    location = checkpoint.location
    if storage.is_remote(location.directory):
        return Message(
            location.name, "a URL is never changed in place", phrase("Write a new checkpoint with: `commit --to PATH`")
        )
    if not location.format.commits_in_place:
        return Message(
            location.name, f"this format ({checkpoint.kind}) is only read", phrase("Use: `commit --to PATH`")
        )
    return None
