"""Tying a stale stage to its checkpoint again, after checking that the edited tensors are still what they were."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial

from ckptfs.errors import Refused
from ckptfs.messages import phrase
from ckptfs.stage import revert
from ckptfs.stage.inventory import StageSummary
from ckptfs.stage.nodes import Nodes, unedited
from ckptfs.stage.originals import checksum_of, paths_used_by
from ckptfs.stage.stage import Stage
from ckptfs.tensors.paths import SUFFIX
from ckptfs.text import natural_order, some


@dataclass
class _Comparison:
    # By path, how each tensor differs from the one that was edited.
    conflicts: dict[str, str] = field(default_factory=dict)
    unverified: set[str] = field(default_factory=set)
    # Those of the unverified whose values a commit would replace or delete.
    at_risk: set[str] = field(default_factory=set)


def carry_over(
    stage: Stage, identity: dict[str, object], summary: StageSummary, force: bool
) -> tuple[list[str], list[str]]:
    """Returns the edited paths that could not be compared, and warnings. `identity` is as for `Stage.tie_to`."""
    if not stage.stale:
        stage.tie_to(**identity)
        return [], []
    states = [stage.overlay, *map(stage.snapshots.load, stage.snapshots.created)]
    steps = list(stage.history.steps())
    earliest = {name: node for step in reversed(steps) for name, node in step.items()}
    were_absent = {name for name, node in earliest.items() if node is None}
    difference = cache(partial(_difference, stage))
    found = _compare(stage, states, were_absent, difference)
    _require_clear(found, summary, force)
    # Undo must not bring back an edit of a tensor that nobody has compared.
    past = _compare(stage, steps, were_absent, difference)
    keeps_history = not past.conflicts and past.unverified <= found.unverified and past.at_risk <= found.at_risk
    unverified = sorted(found.unverified, key=natural_order)
    warnings = [f"{some(unverified)}: nothing tells whether the value changed after the edit"] if unverified else []
    if not keeps_history:
        warnings.append("the undo history was dropped, as it concerns tensors that may have changed")
        revert.forget_history(stage)
    stage.tie_to(**identity)
    stage.originals.write(
        stage.originals.observe(stage.base, paths_used_by(*states, *(steps if keeps_history else ())))
    )
    return unverified, warnings


def _require_clear(found: _Comparison, summary: StageSummary, force: bool) -> None:
    if conflicts := sorted(found.conflicts, key=natural_order):
        others = f" ({some(conflicts[1:])} too)" if conflicts[1:] else ""
        raise Refused(
            conflicts[0],
            f"{found.conflicts[conflicts[0]]}{others}, so the edits cannot be carried over",
            phrase(
                "They are kept. To copy out the values that you wrote: `ckptfs stages --export {} --to DIR`", summary.id
            ),
        )
    if found.at_risk and not force:
        raise Refused(
            some(sorted(found.at_risk, key=natural_order)),
            "would be replaced or deleted, and nothing tells whether the value changed after the edit, as when an "
            "older ckptfs staged it",
            phrase("If you know that the checkpoint was only touched, copied or moved, add `--force`"),
        )


def _compare(
    stage: Stage, states: Iterable[Nodes], were_absent: set[str], difference_of: Callable[[str], str | None]
) -> _Comparison:
    """`were_absent` are the file names that, by the undo history, the old checkpoint did not have."""
    found = _Comparison()
    for whole in states:
        state = {name: node for name, node in whole.items() if node != unedited(name.removesuffix(SUFFIX))}
        nodes = [node for node in state.values() if node]
        copied = {node.value.stored_path for node in nodes}
        sources = {path for node in nodes for path in (*node.value.paths_read, node.origin)}
        for path in paths_used_by(state):
            name = path + SUFFIX
            original, is_new = stage.originals.get(path), name in were_absent and path not in sources
            if path not in stage.base:
                if original or path in sources or (state.get(name) is None and not is_new):
                    found.conflicts[path] = "is no longer in the checkpoint"
                continue
            if original is None and is_new:
                found.conflicts[path] = "was a new name, and the checkpoint now has such a tensor"
                continue
            if difference := difference_of(path):
                found.conflicts[path] = difference
            elif difference is None:
                found.unverified.add(path)
                if name in state and (state[name] is not None or path not in copied):
                    found.at_risk.add(path)
    return found


def _difference(stage: Stage, path: str) -> str | None:
    """How a tensor differs from the one that was edited: empty if it does not, None if that cannot be known."""
    original, tensor = stage.originals.get(path), stage.base[path]
    if original is None:
        return None
    if original.signature != tensor.describe():
        return f"was {original.signature} when it was edited, and is now {tensor.describe()}"
    checksum = checksum_of(tensor, original.method)
    return None if checksum is None else "" if checksum == original.checksum else "has changed since it was edited"
