"""The order of layers and optimizer state in a legacy .h5 model, which is loaded by position.

When its configuration gets another order of layers, the file's lists of names have to follow.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ckptfs.formats.roles import Role
from ckptfs.formats.state_owners import Model, named_state
from ckptfs.tensors.paths import is_within
from ckptfs.tensors.tensor import Tensor

LAYERS_GROUP, STATE_GROUP = "model_weights", "optimizer_weights"


def configured_layers(config: str | None) -> list[str]:
    """The keys of the layers' groups, in the order of a model's configuration. Nothing if that lists no layers."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return [f"{LAYERS_GROUP}/{entry['config']['name']}" for entry in json.loads(config or "")["config"]["layers"]]
    return []


def layer_of(key: str) -> str:
    return "/".join(key.split("/")[:2])


def state_in_order(
    state: Sequence[str], tensors: Mapping[str, Tensor], old: Sequence[str], new: Sequence[str]
) -> list[str]:
    """An optimizer's list of keys, once the layers that were in the order `old` are in the order `new`.

    The list goes through the layers once or several times. What belongs to no layer keeps its place.
    """
    roles: dict[str, Role] = {key: "weight" for key in tensors if is_within(key, LAYERS_GROUP)}
    owners = named_state(Model(tensors, roles, {}, {}, ()), state)
    layers = {key: layer_of(min(weights)) for key, (_, weights) in owners.items()}
    before, after = ({layer: place for place, layer in enumerate(order)} for order in (old, new))
    ranks: dict[str, tuple[int, int]] = {}
    passes, last = 0, 0
    for key in state:
        if (layer := layers.get(key, "")) in before and layer in after:
            passes, last = passes + (before[layer] < last), before[layer]
            ranks[key] = passes, after[layer]
    ordered = iter(sorted(ranks, key=ranks.__getitem__))
    return [next(ordered) if key in ranks else key for key in state]
