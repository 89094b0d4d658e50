"""Carrying optimizer state and averages along when layers are dropped, reordered or repeated."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count
from typing import Any

from ckptfs.commit.swaps import following_state, stored_model
from ckptfs.errors import Refused
from ckptfs.formats.stacks import StackedLayer
from ckptfs.formats.state_owners import Entry, Model, StateList, named_state, state_lists
from ckptfs.messages import phrase
from ckptfs.operations import layers_config
from ckptfs.stage.net import net_difference, source_of
from ckptfs.tensors.paths import SUFFIX, ancestors, join, leaf, parent
from ckptfs.text import some
from ckptfs.workspace import Workspace
from ckptfs.workspace.roles import Roles

_WITHOUT_STATE = phrase("Training can go on with a new optimizer: first remove the state with `strip`")


class Rearrangement:
    """Tensors leave their paths, and each comes back at any number of paths."""

    def __init__(self) -> None:
        # For each tensor that leaves, where it goes.
        self.vacated: dict[str, list[str]] = {}
        self.metadata: dict[str, Any] = {}

    def vacate(self, paths: Iterable[str]) -> None:
        self.vacated |= {path: [] for path in paths}

    def put(self, source: str, target: str) -> None:
        self.vacated[source].append(target)

    def redirect(self, sources: Mapping[str, str]) -> None:
        """For paths that are to be read as holding the tensors at other paths."""
        self.vacated |= {source: self.vacated.get(path, [path]) for path, source in sources.items()}

    def edits(self) -> tuple[list[str], dict[str, str], dict[str, str]]:
        """The removals, moves and copies of a `Batch`."""
        removals, moves, copies = [], {}, dict[str, str]()
        for source, targets in self.vacated.items():
            if not targets:
                removals.append(source)
                continue
            home = source if source in targets else targets[0]
            if home != source:
                moves[source] = home
            copies |= {target: home for target in targets if target != home}
        return removals, moves, copies


def stored_path(workspace: Workspace, path: str) -> str | None:
    """Where the checkpoint has the tensor that is now at `path`, even one that has taken another's place."""
    node = workspace.stage.node(path + SUFFIX)
    return source_of(workspace.stage, node) if node else None


def staged_model(workspace: Workspace) -> Model:
    roles, stored, implied = Roles(workspace), stored_model(workspace.checkpoint), _implied_moves(workspace)
    holders: dict[str | None, list[str]] = {}
    for path in workspace.tensors:
        holders.setdefault(stored_path(workspace, implied.get(path, path)), []).append(path)
    now = {source: paths[0] for source, paths in holders.items() if len(paths) == 1}
    # The stored order is the model's. A tensor at a new path comes where its value did.
    ranks = {path: rank for rank, path in enumerate(stored.tensors)}
    paths = sorted(
        workspace.tensors, key=lambda p: ranks.get(p, ranks.get(stored_path(workspace, p) or "", len(ranks)))
    )
    return stored._replace(
        tensors=dict(workspace.tensors),
        roles={path: roles.of(path) for path in paths},
        metadata=workspace.sides().values(),
        owners={now[state]: now[weight] for state, weight in stored.owners.items() if state in now and weight in now},
        ties=[[now[path] for path in tie if path in now] for tie in stored.ties],
        layers=[layer.scope for stack in layers_config.stacks(workspace) for layer in stack.layers],
    )


def _implied_moves(workspace: Workspace) -> dict[str, str]:
    """State that a commit will move because weights were swapped, as the path that each is to get its value from."""
    return following_state(workspace.checkpoint, net_difference(workspace.stage, count_losses=False)).sources


def carry_state(
    workspace: Workspace,
    model: Model,
    plan: Rearrangement,
    layers: Sequence[Sequence[str]],
    order: Sequence[StackedLayer],
    first: int,
) -> None:
    """Add to `plan`, which has the layers' own tensors. `layers` has those for each old layer, from number `first`."""
    places = {path: place for place, paths in enumerate(layers) for path in paths}
    affected = {path for path, targets in plan.vacated.items() if targets != [path]}
    lists, indexes = state_lists(model), [layer.number - first for layer in order]
    scopes = {found.scope for found in lists}
    state = [path for path in model.with_role("optimizer", "ema") if path not in places]
    state = [path for path in state if scopes.isdisjoint(ancestors(path))]
    named, shapes = named_state(model, state), {model.tensors[path].shape for path in affected} - {()}
    if lost := [path for path in state if path not in named and model.tensors[path].shape in shapes]:
        raise _unknown(some(lost))
    # The start of the paths in each average of the model, and what they start with in the model.
    averages: set[tuple[str, str]] = set()
    for path, (slot, owners) in named.items():
        if not affected.isdisjoint(owners):
            owner = min(owners)
            outer = owner.removesuffix(slot.variable)
            if len(owners) > 1 or not all(target.startswith(outer) for target in plan.vacated[owner]):
                raise _unknown(path)
            plan.vacate([path])
            for target in plan.vacated[owner]:
                plan.put(path, slot.before + target[len(outer) :] + slot.after)
            if model.roles[path] == "ema" and not slot.after:
                averages.add((slot.before, outer))
    _carry_counters(model, plan, averages, affected)
    for found in lists:
        entries = [entry for entry in chain(*found.passes) if not places.keys().isdisjoint(entry.owners)]
        if any(len({places.get(owner) for owner in entry.owners}) > 1 for entry in entries):
            raise _unknown(found.scope)
        if entries:
            _check_followable(model, found, places, affected)
            passes = [_reordered(found.scope, entries, places, indexes) for entries in found.passes]
            _renumber(model, plan, found, passes)
    plan.redirect(_implied_moves(workspace))


def _carry_counters(model: Model, plan: Rearrangement, averages: set[tuple[str, str]], affected: set[str]) -> None:
    """An average of a whole state dict has copies of the layers' counters too, such as `num_batches_tracked`."""
    for path in model.with_role("counter"):
        for before, outer in sorted(averages):
            original = outer + path[len(before) :]
            if path.startswith(before) and original in affected and path not in plan.vacated:
                plan.vacate([path])
                for target in plan.vacated[original]:
                    plan.put(path, before + target[len(outer) :])


def _unknown(subject: str) -> Refused:
    return Refused(subject, "cannot tell which layers this optimizer state is for", _WITHOUT_STATE)


def _check_followable(model: Model, found: StateList, places: Mapping[str, int], affected: set[str]) -> None:
    if tied := [tie for tie in model.ties if affected & {*tie} and len({*map(places.get, tie)}) > 1]:
        raise Refused(some(tied[0]), "these are one weight, with one optimizer state", _WITHOUT_STATE)
    owned = {entry.owner for entry in chain(*found.passes)}
    scalars = [path for path in affected if model.roles[path] == "weight" and not model.tensors[path].shape]
    if not found.groups and not owned.issuperset(scalars):  # their state looks like a count of steps
        raise _unknown(found.scope)


def _reordered(scope: str, entries: list[Entry], places: Mapping[str, int], order: list[int]) -> list[Entry]:
    """One pass over the weights, once the layers are in `order`."""
    at = [places.get(min(entry.owners, default="")) for entry in entries]
    inside = [index for index, place in enumerate(at) if place is not None]
    if not inside or order == sorted(set(order)):
        return [entry for entry, place in zip(entries, at, strict=True) if place is None or place in order]
    segments: dict[int, list[Entry]] = {}
    for entry, place in zip(entries, at, strict=True):
        if place is not None:
            segments.setdefault(place, []).append(entry)
    sequence = [place for place in at if place is not None]
    if sequence != sorted(sequence):
        raise _unknown(scope)
    if len(inside) == inside[-1] + 1 - inside[0]:
        new = [entry for place in order for entry in segments.get(place, ())]
        return [*entries[: inside[0]], *new, *entries[inside[-1] + 1 :]]
    # Other layers lie between these, so only an exchange of places has one meaning.
    if sorted(order) != list(segments):
        raise _unknown(scope)
    result = []
    for entry, place in zip(entries, at, strict=True):
        result += [entry] if place is None else segments[order[place]] if entry is segments[place][0] else []
    return result


def _renumber(model: Model, plan: Rearrangement, found: StateList, passes: list[list[Entry]]) -> None:
    old = [entry.path for entry in chain(*found.passes)]
    tensors: dict[str, list[str]] = {path: [] for path in old}
    for path in model.tensors:
        if entry := next((scope for scope in (path, *ancestors(path)) if scope in tensors), None):
            tensors[entry].append(path)
    plan.vacate(chain(*tensors.values()))
    start = 0 if found.groups else int(leaf(old[0]))
    if not found.groups and int(leaf(old[-1])) - start + 1 != len(old):
        raise _unknown(found.scope)
    numbers = count(start)
    numbered = [[(entry, next(numbers)) for entry in entries] for entries in passes]
    for kept, number in chain(*numbered):
        for path in tensors[kept.path]:
            plan.put(path, join(found.scope, str(number)) + path[len(kept.path) :])
    for group, before, after in zip(found.groups, found.passes, numbered, strict=False):
        plan.metadata[f"{group}/params"] = [number for _, number in after]
        if names := model.metadata.get(f"{group}/param_names"):
            plan.metadata[f"{group}/param_names"] = _new_names(plan, dict(zip(before, names, strict=False)), after)
    # An old PyTorch counts each parameter's steps with a plain number, which stays where it is.
    plain = {(leaf(path), repr(value)) for path, value in model.metadata.items() if parent(parent(path)) == found.scope}
    is_same = len(dict(plain)) == len(plain) and all(tensors.values()) and sum(map(len, passes)) <= len(old)
    if plain and not is_same:
        raise Refused(found.scope, "has values that are not tensors, and they cannot follow", _WITHOUT_STATE)


def _new_names(plan: Rearrangement, names: Mapping[Entry, str], entries: Sequence[tuple[Entry, int]]) -> list[str]:
    """The dotted names of parameters, each of which is the end of its weight's path."""
    targets = {entry: iter(plan.vacated.get(entry.owner or "", ())) for entry in names}
    new = []
    for entry, _ in entries:
        target = next(targets[entry], None)
        new.append(".".join(target.split("/")[-names[entry].count(".") - 1 :]) if target else names[entry])
    return new
