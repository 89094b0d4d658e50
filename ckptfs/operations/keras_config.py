"""Keeping the configuration in a .keras archive or a legacy .h5 model true to its layers and their sizes."""

import copy
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from ckptfs.commit.swaps import stored_model
from ckptfs.errors import FormatError, Refused
from ckptfs.formats.stacks import Stack, StackedLayer
from ckptfs.formats.state_owners import named_state
from ckptfs.messages import phrase
from ckptfs.operations.layers_following import Following
from ckptfs.tensors.paths import is_within, leaf, parent, scopes_of
from ckptfs.tensors.tensor import Shape
from ckptfs.workspace import Workspace

_IN_ARCHIVE, _IN_LEGACY = "config.json", "model_config"
# For each class, the setting that is the length of an axis of its first weight. A bias is as long as the last.
_SIZES = {
    "Dense": {-1: "units"},
    "Embedding": {-2: "input_dim", -1: "output_dim"},
    **{f"Conv{rank}D": {-1: "filters"} for rank in (1, 2, 3)},
}

Entry = dict[str, Any]


@dataclass(frozen=True)
class _Config:
    # Its path in the metadata.
    path: str
    # A copy, to be changed.
    model: Entry

    @property
    def entries(self) -> list[Entry]:
        """Those of the layers that can have weights. A Functional model lists its inputs and bare operations too."""
        listed = self.model["config"]["layers"]
        return [e for e in listed if e["class_name"] != "InputLayer" and ".ops." not in str(e.get("module"))]

    def scopes(self, entries: Sequence[Entry]) -> list[str]:
        """Where the weights of these layers are. An archive counts the layers of each class."""
        if self.path == _IN_LEGACY:
            return [f"model_weights/{_name(entry)}" for entry in entries]
        from ckptfs.formats.keras.layer_names import snake_case

        seen, scopes = Counter[str](), []
        for entry in entries:
            kind = snake_case(entry["class_name"].rpartition(">")[2])
            scopes.append(f"layers/{kind}_{seen[kind]}" if seen[kind] else f"layers/{kind}")
            seen[kind] += 1
        return scopes


def _name(entry: Entry) -> str:
    name: str = entry["config"]["name"]
    return name


def _config(workspace: Workspace) -> _Config | None:
    """None unless it lists layers, and all weights belong to those."""
    sides = workspace.sides()
    if not workspace.checkpoint.structure.layers():
        return None
    with suppress(FormatError, LookupError, TypeError, AttributeError, RecursionError):
        path = _IN_ARCHIVE if sides.members else _IN_LEGACY
        config = _Config(path, copy.deepcopy(sides.value(path)))
        scopes = set(config.scopes(config.entries))
        weights = [weight for weight in workspace.tensors if is_within(weight, parent(min(scopes, default="")))]
        names = [str(_name(entry)) for entry in config.model["config"]["layers"]]
        if names and weights and all("/".join(weight.split("/")[:2]) in scopes for weight in weights):
            return config
    return None


def stacks(workspace: Workspace) -> list[Stack]:
    if (config := _config(workspace)) is None:
        return []
    scopes = config.scopes(entries := config.entries)
    layers = [StackedLayer(n, scopes[n], _name(entry), entry["class_name"]) for n, entry in enumerate(entries)]
    return [Stack(parent(scopes[0]) + "/", layers)]


def follow_layers(workspace: Workspace, stack: Stack, order: Sequence[StackedLayer], following: Following) -> None:
    if (config := _config(workspace)) is None or [stack] != stacks(workspace):
        return
    old, numbers = config.entries, [layer.number for layer in order]
    new = [copy.deepcopy(old[number]) for number in numbers]
    if config.path == _IN_LEGACY and numbers != sorted(set(numbers)):
        _require_legacy_order(workspace, config, len(set(numbers)) < len(numbers))
    _rename_repeats(config, new)
    following.scopes = config.scopes(new)
    if not _is_chain(config):
        if Counter(following.scopes) == Counter(config.scopes(old)):
            outcome = "stays as it is, and only the weights exchange places"
        else:
            outcome = "cannot follow, and load_model will not load it. Use load_weights on a model built by your code"
        following.warnings.append(f"the model is not a plain chain of layers, so its configuration {outcome}")
        return
    _forget_inputs(new[next((n for n, number in enumerate(numbers) if n != number), len(new)) :])
    settings = config.model["config"]
    inputs = settings["layers"][: -len(old)]
    if "output_layers" in settings:
        for before, entry in zip([*inputs, *new], new, strict=False):
            next(_references(entry["inbound_nodes"]))[0] = _name(before)
        next(_references(settings["output_layers"]))[0] = _name(new[-1])
    settings["layers"] = [*inputs, *new]
    following.metadata[config.path] = config.model
    following.notes.append("the model's configuration follows")
    compiled = config.model.get("compile_config") or workspace.sides().format_values().get("training_config")
    if _name(new[-1]) != _name(old[-1]) and json.dumps(_name(old[-1])) + ":" in json.dumps(compiled):
        advice = phrase("Load it with compile=False, or correct that with: `meta`")
        following.warnings.append(f"a loss or a metric is still for the old output, {_name(old[-1])}. " + advice)


def _require_legacy_order(workspace: Workspace, config: _Config, repeats: bool) -> None:
    """Refuse a new order that the lists of names in a legacy file could not follow."""
    name = workspace.location.name
    if not _is_chain(config):
        raise Refused(name, "is not a plain chain, so its layers can only be dropped", "Save it as .keras first")
    model = stored_model(workspace.checkpoint)
    state = [path for path in model.with_role("optimizer", "ema") if model.tensors[path].shape]
    state = [path for path in state if path in workspace.tensors]
    owners = named_state(model, state)
    if any(repeats or path not in owners or len(owners[path][1]) > 1 for path in state):
        raise Refused(
            name,
            "the optimizer state of a legacy .h5 model cannot follow this order",
            phrase("Save it as .keras first, or remove the state with: `strip`"),
        )


def _references(value: Any) -> Iterator[list[Any]]:
    """Each `[layer, call, output]` within a part of a Functional model's configuration."""
    if isinstance(value, list) and len(value) in (3, 4) and [*map(type, value[:3])] == [str, int, int]:
        yield value
        value = value[3:]
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _references(item)


def _is_chain(config: _Config) -> bool:
    """Whether each layer is used once, on the output of the one before it."""
    settings = config.model["config"]
    listed, names = settings["layers"], [_name(entry) for entry in settings["layers"]]
    if len(set(names)) < len(names) or listed[-len(config.entries) :] != config.entries:
        return False
    if "output_layers" not in settings:
        return bool(config.model.get("class_name") == "Sequential")
    users = [*(entry.get("inbound_nodes") for entry in listed[1:]), settings["output_layers"]]
    return len(listed) == len(config.entries) + 1 and all(
        [found[:3] for found in _references(user)] == [[name, 0, 0]] for name, user in zip(names, users, strict=True)
    )


def _rename_repeats(config: _Config, entries: Sequence[Entry]) -> None:
    taken, seen = {_name(entry) for entry in config.model["config"]["layers"]}, set()
    for entry in entries:
        if (name := _name(entry)) in seen:
            entry["config"]["name"] = next(new for n in count(1) if (new := f"{name}_{n}") not in taken)
            entry.update({"name": _name(entry)} if "name" in entry else {})
            entry.pop("shared_object_id", None)
            taken.add(_name(entry))
        seen.add(name)


def _forget_inputs(entries: Sequence[Entry]) -> None:
    """Without the shape that it was built for, Keras builds a layer for the input that it gets."""
    for entry in entries:
        entry.pop("build_config", None)


def follow_resize(workspace: Workspace, shapes: Mapping[str, Shape], axis: int) -> dict[str, Any]:
    """The metadata to stage when weights get these shapes, which differ on `axis`."""
    if (config := _config(workspace)) is None:
        return {}
    entries, follows = config.entries, False
    for number, scope in enumerate(config.scopes(entries)):
        for path, shape in shapes.items():
            if is_within(path, scope) and leaf(path).removesuffix(":0") in ("0", "1", "kernel", "bias", "embeddings"):
                setting = _SIZES.get(entries[number]["class_name"], {}).get(axis % len(shape) - len(shape))
                if setting in entries[number]["config"]:
                    entries[number]["config"][setting], follows = shape[axis], True
                    if setting != "input_dim":
                        _forget_inputs(entries[number + 1 :])
    return {config.path: config.model} if follows else {}


def follow_fit(workspace: Workspace, reference: Workspace, is_reshaped: bool) -> Following:
    """For weights that are made to fit `reference`: its configuration, if that describes other layers."""
    following = Following()
    old, new = (_listed_layers(side) for side in (workspace, reference))
    ours, theirs = _config(workspace), _config(reference)
    # The order of a new layer's weights in a legacy file is not known.
    can_follow = set(new) <= set(old) and _keras_of(workspace) == _keras_of(reference)
    if can_follow and ours and theirs and ours.path == theirs.path:
        if is_reshaped or ours.scopes(ours.entries) != theirs.scopes(theirs.entries):
            following.metadata[ours.path] = theirs.model
            following.notes.append("the model's configuration becomes the reference's")
    elif (
        old and new and [name for name in old if name in new] != new and len({*old} & {*new}) == min(len(old), len(new))
    ):
        following.warnings.append(
            "a legacy .h5 file is loaded in the order of its list of layers, which will not be the reference's. "
            "Use load_weights with by_name=True"
        )
    return following


def _listed_layers(workspace: Workspace) -> list[str]:
    """The names of the layers with weights in a legacy file, in its order."""
    structure, filled = workspace.checkpoint.structure, scopes_of(workspace.tensors)
    layers = [layer for layer in structure.layers() if layer.within in ("", "model_weights")]
    return [layer.name for layer in layers if layer.name and leaf(layer.scope) == layer.name and layer.scope in filled]


def _keras_of(workspace: Workspace) -> str:
    """The major version of the Keras that saved it. One cannot read another's configuration."""
    values = workspace.sides().values()
    return str(values.get("metadata.json/keras_version", values.get("keras_version"))).partition(".")[0]
