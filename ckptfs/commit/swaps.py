"""When weights exchange places, the optimizer state that was left behind does the same at commit.

Numbered state cannot stay as it is when a layer is removed and the later ones move up, so that blocks the commit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from ckptfs.formats import metadata
from ckptfs.formats.interface import Checkpoint, Review
from ckptfs.formats.role_names import averaged_model, is_plain_average, is_plain_slot, role_by_name
from ckptfs.formats.roles import Role
from ckptfs.formats.state_owners import Model, named_state, state_lists
from ckptfs.messages import Message, phrase
from ckptfs.stage.net import Net
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import ancestors, leaf, parent, scopes_of
from ckptfs.text import natural_order, some


@dataclass
class FollowingState:
    # For each tensor of state, the one whose value it gets.
    sources: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)

    def changes(self, checkpoint: Checkpoint) -> list[Change]:
        return [
            Change("modified", path, path, checkpoint.tensors[source], ("follows its weight",), source)
            for path, source in self.sources.items()
        ]


def review(checkpoint: Checkpoint, net: Net, changes: Sequence[Change]) -> Review:
    """The format's review of `changes`, which are those of `net`, with the changes of state that must follow."""
    state = following_state(checkpoint, net)
    following = state.changes(checkpoint)
    found = checkpoint.review(
        sorted([*changes, *following], key=lambda c: natural_order(c.path)) if following else changes
    )
    warnings = [*found.warnings, *state.warnings, *_parted(checkpoint, net)]
    return replace(found, warnings=warnings, refusals=[*found.refusals, *state.refusals])


def _parted(checkpoint: Checkpoint, net: Net) -> list[str]:
    """A warning if named state has moved one way and its weight another, as after `layers` and then a swap by hand."""
    tensors = checkpoint.tensors
    moved = {path: old for path, old in net.moves.items() if path in tensors and _role(checkpoint, path) == "optimizer"}
    if not moved:
        return []
    model = stored_model(checkpoint)
    lists = {found.scope for found in state_lists(model)}
    named = named_state(model, (path for path in {*moved, *moved.values()} if lists.isdisjoint(ancestors(path))))
    owner = {path: min(owners) for path, (_, owners) in named.items() if len(owners) == 1}
    pairs = ((owner[path], owner[old]) for path, old in moved.items() if path in owner and old in owner)
    gone = {change.origin for change in net.changes if change.op != "modified"}
    parted = {weight for weight, old in pairs if weight not in gone and net.moves.get(weight, weight) != old}
    if not parted:
        return []
    cause = "the optimizer state has moved in another way, so these would resume with other weights' state"
    hint = phrase("Move the state as the weights moved, or remove it with: `strip`")
    return [Message(some(sorted(parted, key=natural_order)), cause, hint)]


def stored_model(checkpoint: Checkpoint) -> Model:
    structure, values = checkpoint.structure, checkpoint.metadata()
    layers = [layer for layer in structure.layers() if layer.within == "layers"]
    return Model(
        checkpoint.tensors,
        {path: _role(checkpoint, path) for path in checkpoint.tensors},
        dict(chain.from_iterable(metadata.flatten(path, value) for path, value in values.items())),
        structure.owners(),
        [*structure.ties(), *(paths for paths, is_certain in checkpoint.copies() if is_certain)],
        [layer.scope for layer in layers] if all(layer.number is not None for layer in layers) else (),
    )


def _role(checkpoint: Checkpoint, path: str) -> Role:
    if role := checkpoint.structure.role(path):
        return role
    if averaged_model(path) or (parent(path) in checkpoint.tensors and is_plain_average(leaf(path))):
        return "ema"
    if parent(path) in checkpoint.tensors and is_plain_slot(leaf(path)):
        return "optimizer"
    return role_by_name(path, checkpoint.tensors[path], checkpoint.structure.is_in_model(path))


def following_state(checkpoint: Checkpoint, net: Net) -> FollowingState:
    tensors, following = checkpoint.tensors, FollowingState()
    moves = {
        path: source
        for path, source in _by_places(checkpoint, net.moves).items()
        if path in tensors and _role(checkpoint, path) == _role(checkpoint, source) == "weight"
    }
    if not moves:
        return following
    model = stored_model(checkpoint)
    changed = {change.origin: change for change in net.changes}
    # Layers may close a gap that had no weights, such as a dropout's. Then none is lost.
    deleted = (change.path for change in net.changes if change.op == "deleted")
    lost = {*moves, *deleted} - set(net.moves.values()) if moves.keys() - set(chain(*_cycles(moves))) else set()
    following.refusals += _left_behind(model, lost, {*changed, *net.moves})
    moves = {path: source for path, source in moves.items() if tensors[path].shape == tensors[source].shape}
    cycles = _cycles(moves)
    state, unsure = state_by_weight(model, moves)
    for cycle in cycles:
        own = [path for weight in cycle for path in state.get(weight, ())]
        paths = [*own, *(path for weight in cycle for path in unsure.get(weight, ()))]
        edits = [changed[path] for path in paths if path in changed]
        if any(edit.op != "modified" for edit in edits) or not net.moves.keys().isdisjoint(paths):
            continue  # the user has seen to it
        kinds = {tuple(tensors[path].describe() for path in state.get(weight, ())) for weight in cycle}
        if edits:
            following.warnings.append(
                f"{some(sorted(cycle))} exchange places. Their optimizer state has new values, and so does not follow"
            )
        elif len(paths) > len(own) or len(kinds) > 1:
            following.refusals.append(
                Message(
                    some(sorted(cycle)),
                    "these exchange places, and ckptfs cannot tell how their optimizer state must follow",
                    phrase("Move the state too, or remove it with: `strip`"),
                )
            )
        else:
            for weight in cycle:
                following.sources |= zip(state.get(weight, ()), state.get(moves[weight], ()), strict=True)
    del following.refusals[1:], following.warnings[1:]
    return following


def _by_places(checkpoint: Checkpoint, moves: Mapping[str, str]) -> Mapping[str, str]:
    """`moves`, where a weight that has gone to another layer of a legacy .h5 file has the path of the one that left.

    Such a file repeats a layer's name inside it, and is loaded by position, whatever the names inside are.
    """
    tensors = checkpoint.tensors
    if not (arrivals := [path for path in moves if path.startswith("model_weights/") and path not in tensors]):
        return moves
    found = dict(moves)

    def place(path: str) -> tuple[str, ...]:
        names = path.split("/")
        return (*names[:2], *(name for name in names[2:] if f"model_weights/{name}" not in layers))

    layers = {layer.scope for layer in checkpoint.structure.layers()}
    left = {place(source): source for source in moves.values()}
    for path in arrivals:
        if (old := left.get(place(path), moves[path])) != moves[path]:
            found[old] = found.pop(path)
    return found


def _left_behind(model: Model, lost: set[str], edited: set[str | None]) -> list[str]:
    """A refusal if the weights at `lost` gave way to others, and a list that has their state is as it was."""
    if not lost:
        return []
    touched, filled = scopes_of(filter(None, edited)), {*model.tensors, *scopes_of(model.tensors)}
    for found in state_lists(model):
        owners = {owner for entry in chain(*found.passes) if entry.path in filled for owner in entry.owners}
        if found.scope not in touched and (paths := sorted(lost & owners, key=natural_order)):
            return [
                Message(
                    some(paths),
                    f"these give way to other weights, but {found.scope} is numbered and still has their state",
                    phrase("Use `discard` and then `layers`, which moves the state too, or remove it with: `strip`"),
                )
            ]
    return []


def _cycles(moves: Mapping[str, str]) -> list[list[str]]:
    cycles, seen = [], set()
    for start in moves:
        path, trail = start, []
        while path in moves and path not in seen:
            seen.add(path)
            trail.append(path)
            path = moves[path]
        if path in trail:
            cycles.append(trail[trail.index(path) :])
    return cycles


def state_by_weight(model: Model, moves: Mapping[str, str]) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """For weights that move, the tensors of state that are theirs, kind by kind, and those that may be."""
    state: dict[str, list[str]] = {}
    unsure: dict[str, list[str]] = {}
    paths = sorted(model.with_role("optimizer", "ema"), key=natural_order)
    within: dict[str, list[str]] = {}
    for path in paths:
        for scope in (path, *ancestors(path)):
            within.setdefault(scope, []).append(path)

    def note(found: Sequence[str], owners: frozenset[str], is_exact: bool = True) -> None:
        for weight in moves.keys() & owners:
            is_known = len(owners) == 1 and (is_exact or _moves_with_its_layer(weight, moves[weight]))
            shape = model.tensors[weight].shape
            if is_known or any(model.tensors[path].shape == shape for path in found):
                (state if is_known else unsure).setdefault(weight, []).extend(found)

    listed: set[str] = set()
    for found in state_lists(model):
        listed.update(within.get(found.scope, ()))
        for entry in chain(*found.passes):
            note(within.get(entry.path, ()), entry.owners, found.is_exact)
    if unlisted := [path for path in paths if path not in listed]:  # to look takes much memory for each weight
        for path, (_, owners) in named_state(model, unlisted).items():
            note([path], owners)
    return state, unsure


def _moves_with_its_layer(new: str, old: str) -> bool:
    """Whether two paths differ in just one scope, and there only by its number."""
    differing = [pair for pair in zip(new.split("/"), old.split("/"), strict=False) if pair[0] != pair[1]]
    stems = {name.rstrip("0123456789").rstrip("_-") for name in chain(*differing)}
    return len(differing) == len(stems) == 1 and leaf(new) == leaf(old)
