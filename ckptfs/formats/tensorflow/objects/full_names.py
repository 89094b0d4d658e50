"""The names that a program gave its variables, which the object graph keeps as `full_name`, and its Keras layers."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from ckptfs.formats import keyed
from ckptfs.formats.interface import Checkpoint
from ckptfs.formats.roles import Layer
from ckptfs.formats.tensorflow import protos
from ckptfs.formats.tensorflow.objects.graph import CLASSES
from ckptfs.formats.tensorflow.objects.layout import Layout
from ckptfs.formats.tensorflow.objects.names import VARIABLE
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import ancestors, decode, encode, join, leaf, parent
from ckptfs.text import natural_order

# What TensorFlow and Keras call a variable that was given no name.
_UNNAMED = lazy_regex(r"([Vv]ariable(_[0-9]+)?)?")
# Keras 2 counts the layers that have weights, and Keras 3 all of them.
_LAYER = lazy_regex(r"(?:(?:.*/)?layer_with_weights-|(?:.*/)?(?:_operations|_layers)/)([0-9]{1,9})")


def full_names(layout: Layout) -> dict[str, str]:
    stored = {attribute.full_name for attribute in layout.graph.attributes}
    real = {name for name in stored if not _UNNAMED.fullmatch(name.removesuffix(":0"))}
    if not real:
        return {}
    by_node = {
        attribute.node: attribute.full_name.removesuffix(":0")
        for attribute in layout.graph.attributes
        if attribute.full_name in real and attribute.name == VARIABLE
    }
    return {
        path: name
        for path, place in layout.places.items()
        if (name := by_node.get(place.attribute.node)) and place.is_variable
    }


def names_after_moves(checkpoint: Checkpoint, changes: Sequence[Change]) -> dict[str, str]:
    """The new name for each key whose variable takes the place of another. A renamed one keeps its node, and name."""
    renames = {change.path: change.origin for change in changes if change.op == "renamed"}
    moves = {new: old for new, old in keyed.arrivals(checkpoint, changes).items() if renames.get(new) != old}
    if not moves or not (names := checkpoint.structure.names()):
        return {}
    tensors, changed = checkpoint.tensors, {change.path for change in changes}
    layers = {parent(new): parent(old) for new, old in moves.items() if leaf(new) == leaf(old)}
    # Moving a value onto an equal one, as with two biases of zero, is no change.
    for path in names.keys() - changed:
        old = join(layers.get(parent(path), parent(path)), leaf(path))
        if old != path and old in names and tensors[old].same_as(tensors[path]):
            moves[path] = old
    vacated = dict.fromkeys(moves.values(), "")
    after = vacated | {new: names.get(old, "") for new, old in moves.items()}
    return {checkpoint.key_for(path): name for path, name in after.items() if name != names.get(path, "")}


def with_full_names(encoded: bytes, names: Mapping[str, str]) -> bytes:
    graph = protos.parse(CLASSES["Graph"], encoded, "it")
    for attribute in (attribute for node in graph.nodes for attribute in node.attributes):
        if (name := names.get(decode(attribute.checkpoint_key))) is not None:
            attribute.full_name = encode(name)
    return bytes(graph.SerializeToString())


def _shared_start(names: list[list[str]]) -> list[str]:
    return [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*names, strict=False))]


def keras_layers(layout: Layout, names: Mapping[str, str]) -> list[Layer]:
    """Those that have weights. A layer's name is where the names of its variables part from its neighbours'."""
    scopes: dict[str, list[list[str]]] = {}
    numbers: dict[str, int] = {}
    for path, place in layout.places.items():
        for scope in ancestors(path) if not place.slot else ():
            if found := _LAYER.fullmatch(scope):
                numbers[scope] = int(found[1])
                scopes.setdefault(scope, []).extend([names[path].split("/")[:-1]] if path in names else [])
    shared = {scope: _shared_start(members) for scope, members in scopes.items()}
    lists: dict[str, list[list[str]]] = {}
    for scope, prefix in shared.items():
        lists.setdefault(parent(scope), []).append(prefix)
    depths = {within: min(len(_shared_start(all_)), min(map(len, all_)) - 1) for within, all_ in lists.items()}
    layers = []
    for scope, prefix in shared.items():
        name = prefix[max(depths[parent(scope)], 0)] if prefix else None
        layers.append(Layer(scope, parent(scope), name, None, numbers[scope]))
    return sorted(layers, key=lambda layer: (natural_order(layer.within), natural_order(leaf(layer.scope))))
