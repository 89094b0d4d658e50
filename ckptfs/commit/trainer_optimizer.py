"""Having the `optimizer.pt` of a transformers Trainer follow the staged weights, or saying why it cannot.

That file only numbers its parameters: first those that decay, then biases and norms, each group in the model's own
order, which safetensors does not record. So state is matched to weights by shape, and a doubt blocks the commit.
Nothing is staged: the new file is worked out from the net difference, so `undo` and plain `mv` need no care.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Any

from ckptfs import formats
from ckptfs.commit.model_config import layer_order
from ckptfs.commit.sides import SideChange, SidePlan, Sides
from ckptfs.errors import CkptfsError, Refused
from ckptfs.formats.discovery.side_files import is_model_directory
from ckptfs.formats.interface import Checkpoint
from ckptfs.formats.stacks import Stack, find_stacks, outermost
from ckptfs.messages import Message, phrase
from ckptfs.regexes import lazy_regex
from ckptfs.stage.computed import Computed
from ckptfs.stage.nodes import Node
from ckptfs.stage.stage import Stage
from ckptfs.stage.values import StagedTensors, as_given, stored_sources
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import SUFFIX, leaf, parent
from ckptfs.tensors.tensor import Shape, Tensor
from ckptfs.text import some

_NAMES = ("optimizer.pt", "optimizer.bin")
_NO_DECAY = lazy_regex(r"bias|norm|(^|[/_])ln([/_]|\d)", re.IGNORECASE)
# In these models the embeddings come before the layers, and every other weight after them.
_EMBEDDINGS_FIRST = lazy_regex(
    r"llama|mistral|mixtral|qwen[23]|gemma2?|gemma3_text|phi3?|olmo[23]?|smollm3|granite|cohere2?|glm4?"
    r"|gpt2|gptj|gpt_neox?|gpt_bigcode|mpt|bert|roberta|distilbert|modernbert|vit"
)
_EMBEDDING = lazy_regex(r"(^|/)(embed_tokens|embed_in|wte|wpe|embeddings)/")

# The state of one parameter, by kind, such as `exp_avg`.
State = dict[str, Tensor]


def with_optimizer(plan: SidePlan, checkpoint: Checkpoint, stage: Stage) -> SidePlan:
    """`plan`, with the new optimizer file among its `following`, or the reason in `stale`."""
    if not is_model_directory(checkpoint.location):
        return plan
    sides = Sides(checkpoint, stage)
    name = next((name for name in _NAMES if name in sides.stored_names and name not in sides.file_edits), None)
    if name is None:
        return plan
    try:
        weights = _Weights(checkpoint, stage, sides)
        if not (weights.resized or weights.orders):
            return plan
        optimizer = formats.open_checkpoint(formats.locate_directly(checkpoint.location.path(name)))
        changed, changes = _followed(optimizer, weights)
        if refusals := [*changed.review(changes).refusals, *optimizer.unaccounted(), *optimizer.damage]:
            raise Refused(refusals[0])
        [output] = changed.write(changes, None, False).outputs
    except CkptfsError as error:
        way_out = phrase("Training can go on with a new optimizer: remove the training state with `strip`")
        return replace(plan, stale=[Message(name, f"cannot follow these edits ({error})", way_out)])
    shown = SideChange(name, optimizer.files[0].size, output.size, is_file=True)
    return replace(plan, changes=[*plan.changes, shown], following=[output])


class _Weights:
    """The stored parameters, and how the staged ones differ in number, order or shape."""

    def __init__(self, checkpoint: Checkpoint, stage: Stage, sides: Sides) -> None:
        repeats = {path for tie in checkpoint.structure.ties() for path in tie[1:]}
        stored, staged, sources = checkpoint.tensors, StagedTensors(stage), stored_sources(stage)
        self.shapes = {path: t.shape for path, t in stored.items() if t.dtype.kind == "float" and path not in repeats}
        self._sides = sides
        # A new value under an old name is the same parameter.
        sources = {path: source or (path if path in stored else None) for path, source in sources.items()}
        self.orders: list[tuple[Stack, list[int]]] = []
        rest, before = dict(sources), dict(stored)
        for stack in outermost(find_stacks(stored)):
            order = layer_order(stack, sources) if stack.prefix.endswith("/") else None
            if order and order != list(range(len(stack.layers))):
                wanted = Counter(path for number in order for path in _under(stored, stack.scope_at(number)))
                if wanted == Counter(sources[path] for path in _under(staged, stack.scope)):
                    self.orders.append((stack, order))
                    rest = {path: source for path, source in rest.items() if not path.startswith(stack.prefix)}
                    before = {path: t for path, t in before.items() if not path.startswith(stack.prefix)}
        # So is one that got a copy of another weight.
        uses = Counter(rest.values())
        copied = {path: path for path in rest if path in stored and not uses[path] and uses[rest[path]] > 1}
        rest, sources = rest | copied, sources | copied
        uses = Counter(rest.values())
        new = [path for path, source in rest.items() if not source or (source != path and uses[source] > 1)]
        odd = [path for path in before if path in self.shapes and not uses[path]]
        odd += [path for path in new if staged[path].dtype.kind == "float"]
        odd += [path for path, source in rest.items() if source != path and path in stored]
        if odd:
            raise Refused(f"{some(odd)} would be added, removed or exchanged")
        # By stored path: the part of it that is kept, and its new shape.
        self.resized: dict[str, tuple[Shape, Shape]] = {}
        for path, source in sources.items():
            if source in self.shapes and staged[path].shape != self.shapes[source]:
                self.resized[source] = _kept(stage, path, self.shapes[source]), staged[path].shape

    def knows_order(self) -> bool:
        kind = self._sides.value("config.json/model_type")
        return isinstance(kind, str) and bool(_EMBEDDINGS_FIRST.fullmatch(kind))

    def groups(self, number: int) -> list[list[str]]:
        """The parameters as the Trainer divides them, each group in no known order."""
        if number == 1:
            return [list(self.shapes)]
        still = [p for p, shape in self.shapes.items() if "bias" in p or (len(shape) < 2 and _NO_DECAY.search(p))]
        return [[path for path in self.shapes if path not in still], still]


def _under(tensors: Mapping[str, object], scope: str) -> list[str]:
    return [path for path in tensors if path.startswith(scope + "/")]


def _kept(stage: Stage, path: str, stored: Shape) -> Shape:
    """The corner of a stored tensor that `resize` has left in place."""
    node, shapes = stage.node(path + SUFFIX), [stored]
    value = node.value if node else None
    while isinstance(value, Computed) and value.inputs and value.label in ("resized", "cast"):
        shapes.append(value.shape)
        value = value.inputs[0]
    start = as_given(stage, Node(value)).shape if value else None
    if start != stored:
        raise Refused(f"{path} got another shape, and not by resize")
    return tuple(map(min, zip(*shapes, strict=True)))


def _followed(optimizer: Checkpoint, weights: _Weights) -> tuple[Checkpoint, list[Change]]:
    """The optimizer with its new lists of parameters, and the changes to its tensors."""
    values = optimizer.metadata()
    numbers: list[list[int]] = []
    while isinstance(group := values.get(f"param_groups/{len(numbers)}/params"), list):
        numbers.append(group)
    by_scope: dict[str, State] = {}
    for path, tensor in optimizer.tensors.items():
        by_scope.setdefault(parent(path), {})[leaf(path)] = tensor
    scopes = {f"state/{number}" for number in chain(*numbers)}
    has_extras = any(path.startswith("state/") or path.endswith("/param_names") for path in values)
    if not numbers or has_extras or not scopes.issuperset(by_scope):
        raise Refused("its state is not laid out as AdamW's is")
    groups = [[by_scope.get(f"state/{number}", {}) for number in group] for group in numbers]
    order: Sequence[Sequence[int]] = [range(len(group)) for group in groups]
    if len(weights.orders) > 1:
        raise Refused("it is not known where each stack's state lies")
    if weights.orders:
        members = weights.groups(len(groups))
        if len(members) != len(groups):
            raise Refused("its groups are not the Trainer's")
        order = [_reordered(group, paths, weights) for group, paths in zip(groups, members, strict=True)]
    groups = _resized(groups, weights)
    fresh = count()
    new: dict[str, Tensor] = {}
    lists: dict[str, Any] = {}
    for index, (states, places) in enumerate(zip(groups, order, strict=True)):
        lists[f"param_groups/{index}/params"] = own = [next(fresh) for _ in places]
        for number, place in zip(own, places, strict=True):
            new |= {f"state/{number}/{kind}": tensor for kind, tensor in states[place].items()}
    # A repeated layer's state must not share memory, or each step would update it twice.
    seen: set[Tensor] = set()
    for path, tensor in new.items():
        new[path] = replace(tensor, key=None) if tensor in seen else tensor
        seen.add(tensor)
    old = optimizer.tensors
    changes = [Change("deleted", path, path, None) for path in old if path not in new]
    changes += [
        Change("modified", path, path, tensor) if path in old else Change("added", path, None, tensor)
        for path, tensor in new.items()
        if old.get(path) is not tensor
    ]
    return optimizer.with_metadata(lists), changes


def _shape(state: State) -> Shape | None:
    """That of its parameter. None for one that never had a gradient."""
    shapes = {tensor.shape for tensor in state.values()} - {()}
    if len(shapes) > 1:
        raise Refused("its state does not have the shapes of the weights")
    return min(shapes, default=() if state else None)


def _reordered(group: Sequence[State], paths: Sequence[str], weights: _Weights) -> list[int]:
    """The places in one group of the states that it is to have."""
    [(stack, order)] = weights.orders
    shapes = list(map(_shape, group))

    def fits(start: int, wanted: Sequence[str]) -> bool:
        found = Counter(shape for shape in shapes[start : start + len(wanted)] if shape is not None)
        return not found - Counter(weights.shapes[path] for path in wanted)

    if len(paths) != len(group) or not fits(0, paths):
        raise Refused("its parameters are not those of the checkpoint, as when some were frozen")
    layers = [_under(dict.fromkeys(paths), layer.scope) for layer in stack.layers]
    offsets = [sum(map(len, layers[:number])) for number in range(len(layers) + 1)]
    if not offsets[-1]:
        return list(range(len(group)))
    starts: Sequence[int] = range(len(group) - offsets[-1] + 1)
    if weights.knows_order():
        starts = [sum(bool(_EMBEDDING.search(path)) for path in paths if not path.startswith(stack.prefix))]
    starts = [s for s in starts if all(fits(s + offset, layer) for offset, layer in zip(offsets, layers, strict=False))]
    if len(starts) != 1:
        raise Refused(f"it is not known which state is that of {stack.scope}")
    [start] = starts
    inner = (start + place for number in order for place in range(offsets[number], offsets[number + 1]))
    return [*range(start), *inner, *range(start + offsets[-1], len(group))]


def _resized(groups: list[list[State]], weights: _Weights) -> list[list[State]]:
    """All the weights of a shape must change alike, since their states cannot be told apart."""
    from ckptfs.recipes.elements import Constant
    from ckptfs.recipes.rearranging import Concat, Slice, with_length

    def resized(tensor: Tensor, kept: Shape, shape: Shape) -> Tensor:
        tensor = Slice.of([range(length) for length in kept]).tensor([tensor])
        for axis, length in enumerate(shape):
            if length > kept[axis]:
                zeros = Constant(tensor.dtype.name, with_length(tensor.shape, axis, length - kept[axis])).tensor([])
                tensor = Concat(axis).tensor([tensor, zeros])
        return tensor

    ends = {weights.shapes[path]: end for path, end in weights.resized.items()}
    found = Counter(map(_shape, chain(*groups)))
    for shape, end in ends.items():
        alike = [path for path in weights.shapes if weights.shapes[path] == shape]
        if others := [path for path in alike if weights.resized.get(path) != end]:
            raise Refused(f"the resized weight's state cannot be told from that of {some(others)}")
        if not 0 < found[shape] <= len(alike):
            raise Refused(f"no state is known to be that of {some(alike)}")
    return [
        [{kind: resized(t, *ends[t.shape]) if t.shape in ends else t for kind, t in state.items()} for state in group]
        for group in groups
    ]
