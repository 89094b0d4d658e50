"""Where each key is shown. A value is shown once, however many edges lead to it."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from ckptfs.formats.roles import Role
from ckptfs.formats.tensorflow.objects.graph import WEIGHT_LIST, Attribute, Graph, Slot, position_of
from ckptfs.formats.tensorflow.objects.names import ATTRIBUTES, VARIABLE, Address, ObjectNaming, Position
from ckptfs.tensors import limits
from ckptfs.text import some

# Where a key that the graph lacks is shown if its own path is taken.
_UNTRACKED = "untracked"
_AVERAGE_SLOTS = {"average", "ema", "shadow", "ExponentialMovingAverage"}
_AVERAGE_LIST = "_model_variables_moving_average"
# Keras lists each variable again in these, which is not sharing.
_KERAS_LISTS = {"variables", "trainable_variables", "non_trainable_variables", "weights"}


class Place(NamedTuple):
    """A tensor that the graph leads to."""

    key: str
    address: Address
    attribute: Attribute
    slot: Slot | None = None


class Layout:
    def __init__(self, graph: Graph, keys: Collection[str], naming: ObjectNaming) -> None:
        self.graph, self.naming = graph, naming
        # The attribute that stands for each key, if any does.
        self.claims = _claims(graph, keys)
        self.places: dict[str, Place] = {}
        self._positions: dict[int, Position | None] = {}
        paths, length = {}, 0
        for place in self._find_places():
            path = naming.path_at(place.address)
            if self.places.setdefault(path, place) is place:
                paths[place.key] = path
            length += len(path)
            limits.check("the total length of its names", length, limits.INDEX_BYTES)
        self._positions.clear()
        # Keys that no restore would find by following edges, by path.
        self.untracked: dict[str, str] = {}
        for key in keys:
            if key not in paths:
                path = naming.path_of(key)
                while path in self.places or path in self.untracked:
                    path = f"{_UNTRACKED}/{path}"
                paths[key], self.untracked[path] = path, key
        # Every key's path, in stored order.
        self.paths = {key: paths[key] for key in keys}

    def _find_places(self) -> Iterator[Place]:
        variables: dict[int, Position] = {}
        unreached: dict[int, tuple[str, Attribute]] = {}
        for key, attribute in self.claims.items():
            if attribute.node not in self.graph.routes:
                if key == attribute.key and attribute.name == VARIABLE:
                    unreached[attribute.node] = (key, attribute)
                continue
            written = Address.of_key(key)
            name = written.attribute if written else attribute.name + key[len(attribute.key) :]
            position = self._position(attribute.node, written.position if written else None)
            if position is not None:
                yield Place(key, Address(position, name), attribute)
                if name == VARIABLE:
                    variables[attribute.node] = position
        for slot in self.graph.slots:
            if slot.node in unreached and slot.variable in variables:
                key, attribute = unreached.pop(slot.node)
                written = None if slot.optimizer in self._positions else Address.of_key(key)
                optimizer = self._position(slot.optimizer, written.optimizer if written else None)
                if optimizer is not None:
                    yield Place(key, Address(variables[slot.variable], VARIABLE, optimizer, slot.name), attribute, slot)

    def _position(self, node: int, written: Position | None) -> Position | None:
        """The one in its key, unless that is wrong, or leads through an optimizer where another does not."""
        if node not in self._positions:
            graph = self.graph
            nodes = None if written is None else graph.walk(written)
            in_model = node in graph.model_routes
            if nodes and nodes[-1] == node and (not in_model or graph.optimizers.isdisjoint(nodes[:-1])):
                self._positions[node] = written
            else:
                self._positions[node] = position_of(node, graph.model_routes if in_model else graph.routes)
        return self._positions[node]

    @cached_property
    def nodes(self) -> dict[Position, int]:
        """The node at each position that has a tensor, other than a slot, at or under it. Parents come first."""
        found: dict[Position, int] = {(): 0}
        for place in self.places.values():
            if not place.slot:
                for position in missing_ancestors(place.address.position, found):
                    found[position] = self.graph.children[found[position[:-1]]][position[-1]]
        return found

    def role(self, path: str) -> Role | None:
        place = self.places.get(path)
        if place is None:
            return None
        if place.slot:
            return "ema" if place.slot.name in _AVERAGE_SLOTS else "optimizer"
        node = place.attribute.node
        if node not in self.graph.model_routes or node in self.graph.optimizers:
            # Keras 3 has no edge to a layer in a plain list, so only its optimizer leads to such weights.
            return "weight" if node in self._weights else "ema" if node in self._averages else "optimizer"
        if place.address.attribute != VARIABLE:
            return "other"
        return "counter" if place.address.position == ("save_counter",) else None

    @cached_property
    def _weights(self) -> set[int]:
        return self._listed_by_optimizers(WEIGHT_LIST)

    @cached_property
    def _averages(self) -> set[int]:
        return self._listed_by_optimizers(_AVERAGE_LIST)

    def _listed_by_optimizers(self, name: str) -> set[int]:
        children = self.graph.children
        lists = (children[node].get(name) for node in self.graph.optimizers)
        return {member for node in lists if node is not None for member in children[node].values()}

    def other_positions(self, position: Position, node: int) -> list[Position]:
        """Where else the model has the variable or object that is shown at `position`."""
        edges = self._edges_into.get(node, ())
        if len(edges) < 2:
            return []
        shown = (self.nodes[position[:-1]], *position[-1:])
        return [
            (*(position_of(parent, self.graph.model_routes) or ()), name)
            for parent, name in edges
            if (parent, name) != shown
        ]

    @cached_property
    def _edges_into(self) -> dict[int, list[tuple[int, str]]]:
        """For the nodes that several edges lead to."""
        edges: dict[int, list[tuple[int, str]]] = {}
        counts = Counter(chain.from_iterable(map(dict.values, self.graph.children)))
        for parent, (_, own_name) in self.graph.model_routes.items():
            if parent not in self.graph.optimizers and own_name not in _KERAS_LISTS:
                for name, child in self.graph.children[parent].items():
                    if counts[child] > 1:
                        edges.setdefault(child, []).append((parent, name))
        return edges

    def findings(self) -> Iterator[str]:
        claimed = {attribute.key for attribute in self.claims.values()}
        if missing := [attribute.key for attribute in self.graph.attributes if attribute.key not in claimed]:
            yield f"the object graph names keys that the checkpoint lacks, so restore will fail: {some(missing)}"
        if unreached := [path for path, key in self.untracked.items() if key in self.claims]:
            yield f"no edge of the object graph leads to these, so assert_consumed will fail: {some(unreached)}"
        ignored = [path for path, key in self.untracked.items() if key not in self.claims]
        if ignored and not self.graph.self_saving:
            yield f"the object graph lacks these, so restore will ignore them: {some(ignored)}"


def missing_ancestors(position: Position, known: Collection[Position]) -> list[Position]:
    """`position` and those above it, as far as they are not `known`, outermost first. The root must be known."""
    missing = []
    while position not in known:
        missing.append(position)
        position = position[:-1]
    return missing[::-1]


def _claims(graph: Graph, keys: Collection[str]) -> dict[str, Attribute]:
    """An attribute's key may be only the beginning of the stored ones: `table` has `table-keys` and `table-values`."""
    by_key = {attribute.key: attribute for attribute in reversed(graph.attributes)}
    claims = {}
    for key in keys:
        attribute = by_key.get(key)
        if attribute is None and (start := key.find(f"{ATTRIBUTES}/")) >= 0:
            beginnings = (key[:end] for end in range(len(key) - 1, start + len(ATTRIBUTES), -1))
            attribute = next(filter(None, map(by_key.get, beginnings)), None)
        if attribute:
            claims[key] = attribute
    return claims
