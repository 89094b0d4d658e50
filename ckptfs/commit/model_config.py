"""Whether a model's `config.json` fits its tensors as they are staged, and the commands that mend it."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ckptfs.commit.sides import Sides
from ckptfs.errors import CkptfsError, Unreachable
from ckptfs.formats.discovery.side_files import model_name
from ckptfs.formats.interface import Checkpoint
from ckptfs.formats.stacks import Stack
from ckptfs.formats.transformers_config import OF_THE_STACK, Changes, Configuration, Size, per_layer_lists, set_size
from ckptfs.messages import Message, phrase
from ckptfs.regexes import lazy_regex
from ckptfs.stage.stage import Stage
from ckptfs.stage.values import StagedTensors, stored_sources
from ckptfs.tensors.paths import is_within, join, leaf, parent
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, natural_order, some

# A loader may do without these: it ties the head, and works out the frequencies.
_SPARE = lazy_regex(r"(.*/)?(lm_head/weight|inv_freq)")


def _configuration_files(sides: Sides) -> list[str]:
    """The model's own, or those of a pipeline's components. An adapter's neighbour describes the base model."""
    name = model_name(sides.checkpoint.location.anchor)
    if sides.members or sides.checkpoint.naming.separator != "." or (name and name.stem.startswith("adapter")):
        return []
    try:
        return [file for file in sides.names() if leaf(file) == "config.json"]
    except Unreachable:  # status must answer while a server is down
        return []


def configurations(sides: Sides, tensors: Mapping[str, Tensor]) -> Iterator[Configuration]:
    """Each valid `config.json` that speaks of some of these tensors."""
    for file in _configuration_files(sides):
        scope = parent(file)
        shapes = {path: tensor.shape for path, tensor in tensors.items() if not scope or is_within(path, scope)}
        document = None
        with suppress(CkptfsError):  # status tells of an invalid or blocked file
            document = sides.document(file)
        if shapes and isinstance(document, dict):
            yield Configuration(file, document, shapes)


def layer_order(stack: Stack, sources: Mapping[str, str | None]) -> list[int] | None:
    """The stored number of each layer that is now in `stack`. None if there is a gap, or a layer is new or mixed."""
    found: dict[str, set[str]] = {}
    prefix, layer, old_layer = stack.prefix, "\0", "\0"
    for path, source in sources.items():
        # Most are in the same layers as the one before them.
        if path.startswith(prefix) and not (source and path.startswith(layer) and source.startswith(old_layer)):
            number = path.removeprefix(prefix).partition("/")[0]
            old = source.removeprefix(prefix).partition("/")[0] if source and source.startswith(prefix) else ""
            found.setdefault(number, set()).add(old)
            layer, old_layer = f"{prefix}{number}/", f"{prefix}{old}/"
    olds = [found.get(str(number), set()) for number in range(len(found))]
    if not olds or not all(len(old) == 1 and min(old).isdecimal() for old in olds):
        return None
    return [int(min(old)) for old in olds]


def disagreements(checkpoint: Checkpoint, stage: Stage) -> list[str]:
    """What a loader would stumble over, or fill in at random, because of the configuration."""
    sides = Sides(checkpoint, stage)
    if not _configuration_files(sides):
        return []
    tensors = dict(StagedTensors(stage).items())
    found: list[str] = []
    for config in configurations(sides, tensors):
        stored = (old for old in configurations(Sides(checkpoint), checkpoint.tensors) if old.name == config.name)
        before = next(stored, config)
        found += _of_layers(config, before, sides, stage)
        found += _of_sizes(config)
        found += _of_head(config, before, sides, stage)
        found += _of_other_weights(config, before, sides)
        floats = {path: dtype.name for path in config.shapes if (dtype := tensors[path].dtype).kind == "float"}
        stored_dtypes = {tensor.dtype.name for path, tensor in checkpoint.tensors.items() if path in before.shapes}
        # Published models often name another dtype than they are stored in, so only an edit's doing is reported.
        if not stored_dtypes.issuperset(floats.values()) and (values := config.with_dtypes(floats).values):
            found.append(Message(some(values), "names another dtype than the weights have", _mending(values)))
    return found


def _mending(values: Mapping[str, Any]) -> str:
    steps = []
    for path, value in values.items():
        python = f"ck.meta[{path!r}] = {value!r}".replace("{", "{{").replace("}", "}}")
        steps.append(phrase("`meta {} {}`", shlex.quote(path), shlex.quote(json.dumps(value)), python=python))
    text = "Mend it with: " + steps[0]
    for step in steps[1:]:
        text = text + "; " + step
    return text


def _of_layers(config: Configuration, before: Configuration, sides: Sides, stage: Stage) -> Iterator[str]:
    filled, sources, stored = config.outer_scopes, stored_sources(stage), Sides(sides.checkpoint)
    for stack in config.stacks:
        old = next((old for old in before.stacks if old.prefix == stack.prefix), stack)
        known = {count.path for count in before.own_counts(old)}
        counts = [count for count in config.counts_of(stack) if count.path in known] or config.own_counts(stack)
        if not counts:
            continue
        count = counts[0]
        if gaps := ",".join(str(layer.number) for layer in stack.layers if layer.scope not in filled):
            problem = f"has no tensors for layer {gaps}, which a loader would fill at random"
            way_out = phrase(
                "Close the gap with: `layers {} --drop {}`",
                shlex.quote(stack.scope),
                gaps,
                python="Close the gap with: layers({!r}, drop={!r})",
            )
            yield Message(stack.scope, problem, way_out)
            continue
        order = layer_order(stack, sources)
        if lost := _lost_tensors(config, before, stack, order or []):
            yield Message(some(lost), "a loader would fill this at random", "Put it back, or remove its whole layer")
        is_moved = order is not None and order != list(range(len(old.layers)))
        wanted = before.with_layers(old, order).values if order and is_moved else {}
        stale = {path: value for path, value in wanted.items() if sides.value(path) != value}
        if not count.allows(stack):
            values = stale if count.path in stale else {count.path: len(stack.layers)}
            problem = f"is {count.value}, but {stack.scope} has {counted(len(stack.layers), 'layer')}"
            yield Message(count.path, problem, _mending(values))
        elif stale := {path: value for path, value in stale.items() if sides.value(path) == stored.value(path)}:
            yield Message(some(stale), f"has not followed the layers of {stack.scope}", _mending(stale))
        elif count.key == "num_hidden_layers" and len(kinds := per_layer_lists(count).get("layer_types", ())) not in (
            0,
            count.value,
        ):
            problem = f"has {counted(len(kinds), 'item')} for {counted(count.value, 'layer')}"
            yield Message(join(count.section.path, "layer_types"), problem, phrase("Set it with: `meta`"))
    for old in before.stacks:
        if old.scope not in filled and set(_within(before, old)).isdisjoint(sources.values()):
            for count in (count for count in before.own_counts(old) if sides.value(count.path) == count.value):
                yield Message(count.path, f"is {count.value}, but {old.scope} is gone")


def _lost_tensors(config: Configuration, before: Configuration, stack: Stack, order: Sequence[int]) -> list[str]:
    """Those that a layer has lost, while other layers still have theirs."""
    if not order or (list(order) == list(range(len(order))) and before.shapes.keys() <= config.shapes.keys()):
        return []
    now = {path.removeprefix(stack.prefix).partition("/")[2] for path in config.shapes if path.startswith(stack.prefix)}
    had: dict[str, list[str]] = {}
    for path in (path for path in before.shapes if path.startswith(stack.prefix) and not path.endswith(OF_THE_STACK)):
        number, _, name = path.removeprefix(stack.prefix).partition("/")
        had.setdefault(number, []).append(name)
    wanted = ((stack.scope_at(new), name) for new, old in enumerate(order) for name in had.get(str(old), ()))
    return [join(scope, name) for scope, name in wanted if name in now and join(scope, name) not in config.shapes]


def _within(config: Configuration, stack: Stack) -> list[str]:
    first = stack.layers[0].scope + "/"
    return [path for path in config.shapes if path.startswith(first)]


def _of_head(config: Configuration, before: Configuration, sides: Sides, stage: Stage) -> Iterator[str]:
    head, tie = join(parent(config.name), "lm_head/weight"), join(config.name, "tie_word_embeddings")
    if before.shapes.keys() - config.shapes.keys() == {head} and sides.value(tie) is False:
        yield Message(tie, f"is false, but {head} is gone", _mending({tie: True}))
    elif head in config.shapes and head not in before.shapes and sides.value(tie) is True:
        tensors = StagedTensors(stage)
        embeddings = {size.tensor for size in config.sizes() if size.key == "vocab_size"} - {head}
        if not any(tensors[head].same_as(tensors[path]) for path in embeddings):
            yield Message(tie, f"is true, so a loader may ignore the new {head}", _mending({tie: False}))


def _of_other_weights(config: Configuration, before: Configuration, sides: Sides) -> Iterator[str]:
    """A loader builds the model from the configuration alone, so while that stays, so must the names and shapes."""
    checkpoint = sides.checkpoint
    kept = before.shapes.keys() & config.shapes.keys()
    reshaped = {path for path in kept if before.shapes[path] != config.shapes[path]}
    gone = before.shapes.keys() - kept
    if not (reshaped or gone) or sides.document(config.name) != Sides(checkpoint).document(config.name):
        return
    if reshaped and (reshaped := reshaped - {size.tensor for size in config.sizes()}):
        problem = f"is unchanged, so a loader expects the old shape of {some(sorted(reshaped, key=natural_order))}"
        yield Message(config.name, problem, phrase("Set the new size with: `meta`"))
    stacks = tuple(stack.prefix for stack in before.stacks)
    spare = {path for tie in checkpoint.structure.ties() if not kept.isdisjoint(tie) for path in tie}
    lost = [
        path
        for path in gone - spare
        if not path.startswith(stacks) and checkpoint.tensors[path].dtype.kind == "float" and not _SPARE.fullmatch(path)
    ]
    # Loaders add or drop the base model's prefix, so a model that was renamed as a whole may well load.
    if lost and len(kept) > len(gone):
        problem = f"is gone, and a loader fills it at random if the model of {config.name} has it"
        yield Message(some(sorted(lost, key=natural_order)), problem)


def _of_sizes(config: Configuration) -> Iterator[str]:
    groups: dict[tuple[str, str, int], list[Size]] = {}
    # In one order however the stage holds them, or a warning that was given before would pass for a new one.
    for size in sorted(config.wrong_sizes(), key=lambda size: natural_order(size.tensor)):
        groups.setdefault((size.section.path, size.key, config.shapes[size.tensor][size.axis]), []).append(size)
    for (section, key, length), sizes in groups.items():
        way_out: str
        size, paths = sizes[0], [size.tensor for size in sizes]
        if any(
            other.section.path == section and other.key == key and other.tensor not in paths for other in config.sizes()
        ):
            words = " ".join(shlex.quote(other.tensor) for other in sizes if other.axis == size.axis)
            way_out = phrase(
                "Mend it with: `resize {} --axis {} --size {}`",
                words,
                size.axis,
                size.value,
                python="Use resize() with axis={1}, size={2}",
            )
        else:
            set_size(size, length, changes := Changes())
            way_out = _mending(changes.values)
        unit = "label" if key == "id2label" else "token"
        yield Message(
            join(section, key), f"gives {counted(size.value, unit)}, but {some(paths)} has {length:,}", way_out
        )
    for path, tokens in config.padding_past_end():
        yield Message(path, f"is past the end of {counted(tokens, 'token')}", phrase("Set it with: `meta`"))
