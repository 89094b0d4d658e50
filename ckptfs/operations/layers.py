"""Dropping, reordering and repeating a model's layers, with their optimizer state and the model's configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckptfs.errors import NoSuchTensor, Refused, UsageError
from ckptfs.formats.stacks import Stack, StackedLayer, find_stacks, outermost
from ckptfs.formats.state_owners import Model
from ckptfs.messages import phrase
from ckptfs.operations import layers_config
from ckptfs.operations.layers_state import Rearrangement, carry_state, staged_model, stored_path
from ckptfs.regexes import lazy_regex
from ckptfs.stage.net import net_difference
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import ancestors, is_within, leaf, scopes_of
from ckptfs.text import natural_order, some
from ckptfs.workspace import Workspace, selection
from ckptfs.workspace.batch import Batch

_RANGE = lazy_regex(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_MOST_LAYERS = 10_000


@dataclass(frozen=True)
class Restacking:
    stack: Stack
    # The old layers in their new order.
    order: Sequence[StackedLayer]
    # Whether any optimizer state or average went along.
    has_state: bool
    notes: Sequence[str]
    warnings: Sequence[str]


def stacks_of(workspace: Workspace, model: Model, scope: str | None) -> list[Stack]:
    """The stack that `scope` names, or else the outermost ones within it."""
    weights = model.with_role("weight")
    filled = scopes_of(weights)
    wanted = selection.scope_named(workspace, scope or "")
    described = layers_config.stacks(workspace)
    inside = {layer.scope for stack in described for layer in stack.layers}
    found = [stack for stack in find_stacks(weights) if inside.isdisjoint(layer.scope for layer in stack.layers)]
    stacks = [*described, *(_with_names(workspace, model, stack) for stack in found)]
    if named := [stack for stack in stacks if wanted and wanted in (stack.scope, stack.prefix)]:
        return named
    within = [stack for stack in stacks if is_within(stack.scope, wanted)]
    several = [stack for stack in within if stack in described or sum(x.scope in filled for x in stack.layers) > 1]
    if not (stacks := outermost(several or within)):
        raise NoSuchTensor(
            wanted or workspace.location.name,
            "has no numbered layers, such as layers/0 or layer_0",
            phrase("Other layers are moved and removed with `mv` and `rm`"),
        )
    return stacks


def _with_names(workspace: Workspace, model: Model, stack: Stack) -> Stack:
    """With the names that the checkpoint has for the layers, wherever staged edits have put those."""
    stored = {layer.scope: layer for layer in workspace.checkpoint.structure.layers()}
    scopes, named = {layer.scope for layer in stack.layers}, {}
    for path in model.with_role("weight") if stored else ():
        if scope := next(filter(scopes.__contains__, ancestors(path)), None):
            named[scope] = stored.get((stored_path(workspace, path) or "").removesuffix(path[len(scope) :]))
    layers = [
        layer._replace(name=told.name, class_name=told.class_name) if (told := named.get(layer.scope)) else layer
        for layer in stack.layers
    ]
    return stack._replace(layers=layers)


def members(tensors: Mapping[str, object], stack: Stack) -> dict[str, list[str]]:
    """The tensors of each layer, by its scope."""
    found: dict[str, list[str]] = {layer.scope: [] for layer in stack.layers}
    for path in tensors:
        if scope := next(filter(found.__contains__, ancestors(path)), None):
            found[scope].append(path)
    return found


def restack(workspace: Workspace, scope: str | None, drop: str | None, keep: str | None, dry_run: bool) -> Restacking:
    if drop is not None and keep is not None:
        raise UsageError(phrase("give either `--drop` or `--keep`"))
    model, which = staged_model(workspace), keep if drop is None else drop
    words = [word.strip() for word in (which or "").split(",")]
    stack = _choose(workspace, stacks_of(workspace, model, scope), words)
    chosen = _parse(stack, words)
    order = chosen if drop is None else [layer for layer in stack.layers if layer not in chosen]
    if not order:
        raise Refused(stack.scope or "/", "no layer would be left", phrase("To remove them all, use: `rm` with -r"))
    if order == list(stack.layers):
        return Restacking(stack, order, False, [], [])
    config = layers_config.follow(workspace, stack, order)
    moving = {path: tensor for path, tensor in model.tensors.items() if path not in config.staying}
    first, tensors = stack.layers[0].number, members(moving, stack)
    scopes = config.scopes or [stack.scope_at(first + place) for place in range(len(order))]
    plan = Rearrangement()
    for layer in stack.layers:
        plan.vacate(tensors[layer.scope])
    for layer, new in zip(order, scopes, strict=True):
        for path in tensors[layer.scope]:
            plan.put(path, new + path[len(layer.scope) :])
    carry_state(workspace, model, plan, [tensors[layer.scope] for layer in stack.layers], order, first)
    is_described = config.scopes or config.tells_layers_apart
    warnings = config.warnings if is_described else [*config.warnings, *_unlike(model, stack, order, tensors)]
    removals, moves, copies = plan.edits()
    batch = Batch(
        workspace, removals, moves, copies, side_files=config.side_files, metadata={**plan.metadata, **config.metadata}
    )
    review = batch.review()
    if review.refusals:
        raise Refused(review.refusals[0])
    sources = {new: layer.scope for layer, new in zip(order, scopes, strict=True)}
    _require_extra_state_to_follow(workspace, stack, sources, review.changes)
    warnings = [*warnings, *batch.stage(dry_run, review)]
    has_state = any(
        model.roles[path] in ("optimizer", "ema")
        for path in (*removals, *moves, *copies.values())
        if path in model.roles
    )
    return Restacking(stack, order, has_state, config.notes, warnings)


def _require_extra_state_to_follow(
    workspace: Workspace, stack: Stack, sources: Mapping[str, str], changes: Sequence[Change]
) -> None:
    """`changes` must give each layer the extra state of the one that `sources` has for it.

    A format tells where a layer went by its tensors, and an activation has none. In a JAX tree only a rename counts.
    """
    checkpoint = workspace.checkpoint
    if not (stored := checkpoint.extra_state(())):
        return
    scopes = {*sources, *(layer.scope for layer in stack.layers)}

    def by_layer(edits: Sequence[Change]) -> dict[str, dict[str, object]]:
        found: dict[str, dict[str, object]] = {scope: {} for scope in scopes}
        for path, state in (checkpoint.extra_state(edits) if edits else stored).items():
            if scope := next(filter(scopes.__contains__, ancestors(path)), None):
                found[scope][path[len(scope) :]] = state
        return found

    before, after = by_layer(net_difference(workspace.stage, count_losses=False).changes), by_layer(changes)
    wrong = [scope for scope in scopes if after[scope] != (before[sources[scope]] if scope in sources else {})]
    if wrong:
        cause = "would have the wrong extra state, as its values that are not tensors cannot follow this edit"
        raise Refused(some(sorted(wrong, key=natural_order)), cause, "Make it in the model's own framework")


def _choose(workspace: Workspace, stacks: Sequence[Stack], words: Sequence[str]) -> Stack:
    having = [stack for stack in stacks if any(_named(stack, word) for word in words if not _RANGE.fullmatch(word))]
    if len(stacks := having or stacks) > 1:
        raise UsageError(
            workspace.location.name,
            f"has {len(stacks)} stacks of layers: {some((stack.scope for stack in stacks), most=8)}",
            "Name one of them as SCOPE",
        )
    return stacks[0]


def _named(stack: Stack, word: str) -> list[StackedLayer]:
    """The program's names come first: after an edit, Keras's layer `dense_2` may be stored as `dense_1`."""
    named = [layer for layer in stack.layers if layer.name == word]
    return named or [layer for layer in stack.layers if word in (layer.scope, leaf(layer.scope))]


def _parse(stack: Stack, words: Sequence[str]) -> list[StackedLayer]:
    by_number, chosen = {layer.number: layer for layer in stack.layers}, []
    known = f"They are numbered {min(by_number)}-{max(by_number)}. "
    for word in words:
        if match := _RANGE.fullmatch(word):
            start, end = int(match[1]), int(match[2] or match[1])
            step = 1 if start <= end else -1
            found = [by_number[n] for n in range(start, end + step, step)] if {start, end} <= {*by_number} else []
        elif len(found := _named(stack, word)) > 1:
            raise UsageError(word, "several layers have this name", "Give the number")
        if not found:
            raise NoSuchTensor(word or "''", "no such layer", known + phrase("List them with: `layers`"))
        chosen += found
        if len(chosen) > _MOST_LAYERS:
            raise UsageError(f"a stack can have at most {_MOST_LAYERS:,} layers")
    return chosen


def _unlike(model: Model, stack: Stack, order: Sequence[StackedLayer], tensors: Mapping[str, list[str]]) -> list[str]:
    """A warning if the layers that end up somewhere else are not all of one kind."""

    def kind(layer: StackedLayer) -> set[tuple[str, tuple[int, ...]]]:
        weights = (path for path in tensors[layer.scope] if model.roles[path] == "weight")
        return {(path[len(layer.scope) :], model.tensors[path].shape) for path in weights}

    places = [str(old.number) for old, new in zip(stack.layers, order, strict=False) if kind(old) != kind(new)]
    if not places:
        return []
    return [
        f"the layers are not all alike, and number {some(places)} will have other tensors or shapes than before. "
        "Make the same change in the model's code"
    ]
