"""Where each key is shown. A value is shown once, however many edges lead to it."""

import sys
from collections.abc import Collection, Iterator
from functools import cached_property

from ckptfs.formats.roles import Role
from ckptfs.formats.tensorflow.objects.graph import ROOT, WEIGHT_LIST, Attribute, Graph, Slot, position_of
from ckptfs.formats.tensorflow.objects.names import (
    ATTRIBUTES,
    VARIABLE,
    VARIABLE_ENDING,
    Address,
    ObjectNaming,
    Position,
    is_plain_name,
)
from ckptfs.tensors import limits
from ckptfs.text import some

# Where a key that the graph lacks is shown if its own path is taken.
_UNTRACKED = "untracked"
_COUNTER = "save_counter"
_AVERAGE_SLOTS = {"average", "ema", "shadow", "ExponentialMovingAverage"}
_AVERAGE_LIST = "_model_variables_moving_average"
# Keras lists each variable again in these, which is not sharing.
_KERAS_LISTS = {"variables", "trainable_variables", "non_trainable_variables", "weights"}
# A longer path may have a name that must be shortened.
_LONGEST_PLAIN_PATH = 250


class Place:
    """A tensor that the graph leads to."""

    __slots__ = ("_address", "attribute", "key", "slot")

    def __init__(self, key: str, address: Address | str, attribute: Attribute, slot: Slot | None = None) -> None:
        """A plain path can stand for the address, which most commands never ask for."""
        self.key, self._address, self.attribute, self.slot = key, address, attribute, slot

    @property
    def address(self) -> Address:
        if isinstance(address := self._address, str):
            address = self._address = Address(_position_at(address))
        return address

    @property
    def is_variable(self) -> bool:
        """Whether it is the value of a variable or a slot, and not other state."""
        return isinstance(self._address, str) or self._address.attribute == VARIABLE


def _position_at(plain: str) -> Position:
    return tuple(map(sys.intern, plain.split("/")))


class Layout:
    def __init__(self, graph: Graph, keys: Collection[str], naming: ObjectNaming) -> None:
        self.graph, self.naming, self._keys = graph, naming, keys
        # While places are found: each node's position or plain path.
        self._positions: dict[int, Position | str | None] = {}
        # Keys that no restore would find by following edges, by path.
        self.untracked: dict[str, str] = {}
        paths = _spelled_paths(graph, keys)
        # Whether it has only variables, each where its key says. Listing and renaming then need no `places`.
        self.is_plain = paths is not None
        # The path of each of `keys`, in their order.
        self.paths = self._find_paths() if paths is None else paths

    def _find_paths(self) -> list[str]:
        paths = dict.fromkeys(self._keys, "")
        for path, place in self.places.items():
            paths[place.key] = path
        for key in [key for key, path in paths.items() if not path]:
            path = self.naming.path_of(key)
            while path in self.places or path in self.untracked:
                path = f"{_UNTRACKED}/{path}"
            paths[key], self.untracked[path] = path, key
        return list(paths.values())

    @cached_property
    def places(self) -> dict[str, Place]:
        if self.is_plain:
            claims = zip(self.paths, _claims(self.graph, self._keys), strict=True)
            return {path: Place(key, path, attribute) for path, (key, attribute) in claims}
        places: dict[str, Place] = {}
        length = 0
        for path, place in self._find_places():
            places.setdefault(path, place)
            length += len(path)
            if length > limits.INDEX_BYTES:
                limits.check("the total length of its names", length, limits.INDEX_BYTES)
        self._positions.clear()
        return places

    @cached_property
    def claims(self) -> dict[str, Attribute]:
        """The attribute that stands for each key, if any does."""
        return dict(_claims(self.graph, self._keys))

    def _find_places(self) -> Iterator[tuple[str, Place]]:
        variables: set[int] = set()
        unreached: dict[int, tuple[str, Attribute]] = {}
        plain_paths = _plain_paths(self.graph)
        for key, attribute in _claims(self.graph, self._keys):
            node = attribute.node
            if (path := plain_paths[node]) and key == path + VARIABLE_ENDING and node not in self._positions:
                self._positions[node] = path
                variables.add(node)
                yield path, Place(key, path, attribute)
            elif node in self.graph.routes:
                written = Address.of_key(key)
                name = written.attribute if written else attribute.name + key[len(attribute.key) :]
                position = self._position(node, written.position if written else None)
                if position is not None:
                    address = Address(position, name)
                    yield self.naming.path_at(address), Place(key, address, attribute)
                    if name == VARIABLE:
                        variables.add(node)
            elif key == attribute.key and attribute.name == VARIABLE:
                unreached[node] = (key, attribute)
        for slot in self.graph.slots:
            if slot.node in unreached and slot.variable in variables:
                key, attribute = unreached.pop(slot.node)
                written = None if slot.optimizer in self._positions else Address.of_key(key)
                optimizer = self._position(slot.optimizer, written.optimizer if written else None)
                if optimizer is not None:
                    address = Address(self._position(slot.variable, None) or (), VARIABLE, optimizer, slot.name)
                    yield self.naming.path_at(address), Place(key, address, attribute, slot)

    def _position(self, node: int, written: Position | None) -> Position | None:
        """The one in its key, unless that is wrong, or leads through an optimizer where another does not."""
        if node not in self._positions:
            graph = self.graph
            nodes = None if written is None else graph.walk(written)
            leads_there = nodes is not None and nodes[-1] == node
            if nodes and leads_there and (graph.optimizers.isdisjoint(nodes[:-1]) or node not in graph.model_routes):
                self._positions[node] = written
            else:
                routes = graph.model_routes if node in graph.model_routes else graph.routes
                self._positions[node] = position_of(node, routes)
        found = self._positions[node]
        return _position_at(found) if isinstance(found, str) else found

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
        if self.is_plain and not self.graph.optimizers and path != _COUNTER:
            return None
        place = self.places.get(path)
        if place is None:
            return None
        if place.slot:
            return "ema" if place.slot.name in _AVERAGE_SLOTS else "optimizer"
        node = place.attribute.node
        if self.graph.optimizers and (node not in self.graph.model_routes or node in self.graph.optimizers):
            # Keras 3 has no edge to a layer in a plain list, so only its optimizer leads to such weights.
            return "weight" if node in self._weights else "ema" if node in self._averages else "optimizer"
        if not place.is_variable:
            return "other"
        return "counter" if path == _COUNTER else None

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
        edges = self._edges_into.get(node, ()) if node in self.graph.shared else ()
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
        for parent, (_, own_name) in self.graph.model_routes.items():
            if parent not in self.graph.optimizers and own_name not in _KERAS_LISTS:
                for name, child in self.graph.children[parent].items():
                    if child in self.graph.shared:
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


def _plain_paths(graph: Graph) -> list[str | None]:
    """For most nodes, a short way there that needs no escapes and passes through no optimizer.

    TensorFlow numbers the nodes as it first reaches them, so this is nearly always the way that their keys spell.
    """
    paths: list[str | None] = [None] * graph.node_count
    paths[ROOT], optimizers = "", graph.optimizers
    plain = set(filter(is_plain_name, set(graph.names)))
    node, scope = -1, None
    for parent, name, child in graph.edges():
        if parent != node:
            # Few nodes have both edges and a value, and the paths of all would take much memory.
            node, path, paths[parent] = parent, paths[parent], None
            scope = None if parent in optimizers else path and path + "/"
        if scope is not None and child > parent and paths[child] is None and name in plain:
            paths[child] = path if len(path := scope + name) <= _LONGEST_PLAIN_PATH else None
    return paths


def _spelled_paths(graph: Graph, keys: Collection[str]) -> list[str] | None:
    """The path of each key, if keys and attributes match one to one, and each spells a plain path to its variable."""
    if graph.slots or len(graph.attributes) != len(keys):
        return None
    plain_paths, spelled = _plain_paths(graph), {}
    for attribute in graph.attributes:
        if not (path := plain_paths[attribute.node]) or attribute.key != path + VARIABLE_ENDING:
            return None
        spelled[attribute.key] = path
    try:
        return [spelled[key] for key in keys]
    except KeyError:
        return None


def _claims(graph: Graph, keys: Collection[str]) -> Iterator[tuple[str, Attribute]]:
    """An attribute's key may be only the beginning of the stored ones: `table` has `table-keys` and `table-values`."""
    by_key = {attribute.key: attribute for attribute in reversed(graph.attributes)}
    for key in keys:
        attribute = by_key.get(key)
        if attribute is None and (start := key.find(f"{ATTRIBUTES}/")) >= 0:
            beginnings = (key[:end] for end in range(len(key) - 1, start + len(ATTRIBUTES), -1))
            attribute = next(filter(None, map(by_key.get, beginnings)), None)
        if attribute:
            yield key, attribute
