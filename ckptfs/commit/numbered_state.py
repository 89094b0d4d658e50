"""What becomes of a PyTorch optimizer's numbered state when weights are removed.

A program numbers the parameters that it has, so without one weight every later number means another. The state is
renumbered at commit where that is certain and the format asks for it. Otherwise there is a warning.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any

from ckptfs.commit.sides import SideChange, SidePlan
from ckptfs.commit.swaps import stored_model
from ckptfs.formats.interface import Checkpoint
from ckptfs.formats.state_owners import Entry, Model, StateList, state_lists
from ckptfs.messages import Message, phrase
from ckptfs.regexes import lazy_regex
from ckptfs.stage.net import Net
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import ancestors, is_within, join
from ckptfs.text import natural_order, some

_NUMBERED = lazy_regex(r"(?:^|/)state/[0-9]+/")
_NOTES = ("follows its weight",)


@dataclass
class Renumbering:
    # The plan that was given, with the new lists of parameters.
    sides: SidePlan
    # The changes that were given, with those of the state.
    changes: Sequence[Change]
    warnings: list[str] = field(default_factory=list)


def after_removals(checkpoint: Checkpoint, net: Net, sides: SidePlan, changes: Sequence[Change]) -> Renumbering:
    """`changes` are those of `net`, with any that follow from them."""
    result = Renumbering(sides, changes)
    deleted = {change.path for change in net.changes if change.op == "deleted"}
    if not deleted or not any("state/" in path and _NUMBERED.search(path) for path in checkpoint.tensors):
        return result
    model = stored_model(checkpoint)
    staged = {change.path: change.new for change in sides.changes}
    removed, lists = deleted - set(net.moves.values()), dict[str, Any]()
    for found in (found for found in state_lists(model) if found.groups):
        entries = list(chain(*found.passes))
        has_state = any(is_within(path, found.scope) and path not in deleted for path in model.tensors)
        if not has_state or all(entry.owners - {""} <= removed for entry in entries):
            continue  # nothing is left to be paired wrongly
        if any(f"{group}/params" in staged for group in found.groups):
            weights = _still_listed(model, found, net, deleted, staged)
        else:
            weights = removed & {owner for entry in entries for owner in entry.owners}
            if weights and checkpoint.renumbers_state and _can_follow(model, found, net, removed, staged):
                kept = [[entry for entry in group if not entry.owners <= removed] for group in found.passes]
                others = (change for change in result.changes if not is_within(change.path, found.scope))
                result.changes = sorted(
                    [*others, *_renumbered(model, found, kept)], key=lambda c: natural_order(c.path)
                )
                lists |= _new_lists(model, found, kept)
                continue
        if weights:
            result.warnings.append(
                Message(
                    some(sorted(weights, key=natural_order)),
                    f"{found.scope} is numbered and does not follow this removal, so it will not fit a model "
                    "without these",
                    phrase("To drop whole layers with their state, use `layers`. To remove the state, use: `strip`"),
                )
            )
    if lists:
        result.sides = replace(
            sides,
            checkpoint=sides.checkpoint.with_metadata(lists),
            changes=[*sides.changes, *(SideChange(path, model.metadata[path], new) for path, new in lists.items())],
            inner=[*sides.inner, *lists],
        )
    return result


def _still_listed(model: Model, found: StateList, net: Net, deleted: set[str], staged: Mapping[str, Any]) -> set[str]:
    """The weights that are gone, if the edited lists of parameters have lost fewer, as after `layers` and then `rm`."""
    lost = {*deleted, *net.moves} - set(net.moves.values())
    owners = [entry.owners for entry in chain(*found.passes) if entry.owners <= lost]
    lists = [staged.get(path, model.metadata[path]) for path in (f"{group}/params" for group in found.groups)]
    dropped = sum(map(len, found.passes)) - sum(len(each) for each in lists if isinstance(each, list))
    added = sum(change.op == "added" and not is_within(change.path, found.scope) for change in net.changes)
    fewer = len(deleted & {owner for entry in chain(*found.passes) for owner in entry.owners}) - added
    return set(chain(*owners)) if min(len(owners), fewer) > dropped else set()


def _can_follow(model: Model, found: StateList, net: Net, removed: set[str], staged: Collection[str]) -> bool:
    """Whether it is certain which entries go, and no other edit bears on the numbers."""
    entries = list(chain(*found.passes))
    gone = {entry.path for entry in entries if entry.owners <= removed}
    if any(entry.path not in gone and entry.owners & removed for entry in entries):
        return False
    # The program may or may not keep a group that has no parameters.
    if any(group and gone.issuperset(entry.path for entry in group) for group in found.passes):
        return False
    # An old PyTorch counts each parameter's steps with a plain number, which would stay where it is.
    if any(is_within(path, found.scope) for path in (*model.metadata, *staged)):
        return False
    for group, members in zip(found.groups, found.passes, strict=True):
        names = model.metadata.get(path := f"{group}/param_names", members)
        if path in staged or not isinstance(names, list) or len(names) != len(members):
            return False
    if any(path in model.tensors for path in net.moves):
        return False
    return not any(
        change.op == "added"
        or (
            (is_within(change.path, found.scope) or is_within(change.origin or "", found.scope))
            and (change.op != "deleted" or gone.isdisjoint(ancestors(change.path)))
        )
        for change in net.changes
    )


def _renumbered(model: Model, found: StateList, kept: Sequence[Sequence[Entry]]) -> list[Change]:
    places = {entry.path: join(found.scope, str(number)) for number, entry in enumerate(chain(*kept))}
    old = [path for path in model.tensors if is_within(path, found.scope)]
    sources = {}
    for path in old:
        if scope := next(filter(places.__contains__, ancestors(path)), None):
            sources[places[scope] + path[len(scope) :]] = path
    changes = [Change("deleted", path, path, None, _NOTES) for path in old if path not in sources]
    for path, source in sources.items():
        if path not in model.tensors:
            changes.append(Change("added", path, None, model.tensors[source], _NOTES))
        elif path != source:
            changes.append(Change("modified", path, path, model.tensors[source], _NOTES, source))
    return changes


def _new_lists(model: Model, found: StateList, kept: Sequence[Sequence[Entry]]) -> dict[str, Any]:
    numbers, lists = count(), dict[str, Any]()
    for group, before, after in zip(found.groups, found.passes, kept, strict=True):
        lists[f"{group}/params"] = [next(numbers) for _ in after]
        if names := model.metadata.get(f"{group}/param_names"):
            by_entry = dict(zip(before, names, strict=True))
            lists[f"{group}/param_names"] = [by_entry[entry] for entry in after]
    return {path: value for path, value in lists.items() if value != model.metadata[path]}
