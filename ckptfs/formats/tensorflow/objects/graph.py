"""The object graph: numbered nodes, 0 the root, with named edges, values and optimizer slots."""

import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from ckptfs.errors import FormatError
from ckptfs.formats.tensorflow import protos
from ckptfs.formats.tensorflow.objects.names import Position
from ckptfs.formats.tensorflow.protos import Message
from ckptfs.tensors import limits
from ckptfs.tensors.paths import decode

CLASSES = protos.declare(
    {
        "Edge": ["int32 node_id = 1", "bytes local_name = 2"],
        "Attribute": ["bytes name = 1", "bytes full_name = 2", "bytes checkpoint_key = 3"],
        "Slot": ["int32 original_variable_node_id = 1", "bytes slot_name = 2", "int32 slot_variable_node_id = 3"],
        "Saver": ["bytes name = 1"],
        "Flag": ["bool value = 1"],
        "Node": [
            "repeated Edge children = 1",
            "repeated Attribute attributes = 2",
            "repeated Slot slot_variables = 3",
            "Saver registered_saver = 4",
            "Flag has_checkpoint_values = 5",
        ],
        "Graph": ["repeated Node nodes = 1"],
        # The same, for parsing a node at a time. All of them at once take several times the size of the graph.
        "EncodedNodes": ["repeated bytes nodes = 1"],
    }
)
ROOT = 0
# Where Keras optimizers since 2.11 list their state, and where those of Keras 3 list the model's weights.
STATE_LIST, WEIGHT_LIST = "_variables", "_trainable_variables"
_BESIDE_STATE_LIST = {"_iterations", "iterations", "_learning_rate", "_index_dict", "_trainable_variables_indices"}
# Of every leaf. A Graph is never changed.
_NO_EDGES: dict[str, int] = {}

# For each node that can be reached, the node before it and the edge from there.
Routes = dict[int, tuple[int, str]]


class Attribute(NamedTuple):
    node: int
    name: str
    # A key, or the beginning of several.
    key: str


class Slot(NamedTuple):
    optimizer: int
    variable: int
    name: str
    node: int


@dataclass(frozen=True)
class Graph:
    encoded: bytes
    children: list[dict[str, int]]
    attributes: list[Attribute]
    slots: list[Slot]
    # Nodes whose keys are chosen by the program's own code, and appear nowhere in the graph.
    self_saving: list[int]

    @classmethod
    def parse(cls, encoded: bytes, keys: Iterable[str] = ()) -> "Graph":
        """`keys` are the bundle's. The graph shares those strings."""
        nodes, known = protos.parse(CLASSES["EncodedNodes"], encoded, "it").nodes, {key: key for key in keys}
        limits.check("its number of objects", len(nodes), limits.GRAPH_NODES)
        graph = cls(encoded, [], [], [], [])
        for number, node in enumerate(nodes):
            graph._add(number, protos.parse(CLASSES["Node"], node, "it"), known)
        named = [ROOT, *(child for edges in graph.children for child in edges.values())]
        named += [node for slot in graph.slots for node in (slot.variable, slot.node)]
        if min(named) < 0 or max(named) >= len(nodes):
            raise FormatError("it refers to an object that it does not have")
        return graph

    def _add(self, number: int, node: Message, keys: Mapping[str, str]) -> None:
        edges: dict[str, int] = {}
        for edge in node.children:
            edges.setdefault(_name(edge.local_name), edge.node_id)
        self.children.append(edges or _NO_EDGES)
        for attribute in node.attributes:
            key = decode(attribute.checkpoint_key)
            self.attributes.append(Attribute(number, _name(attribute.name), keys.get(key, key)))
        for slot in node.slot_variables:
            name = _name(slot.slot_name)
            self.slots.append(Slot(number, slot.original_variable_node_id, name, slot.slot_variable_node_id))
        if node.HasField("registered_saver") and node.registered_saver.name:
            self.self_saving.append(number)

    @cached_property
    def optimizers(self) -> set[int]:
        """The nodes that are optimizers, told by their structure because programs call them anything."""
        found = {slot.optimizer for slot in self.slots}
        for node, edges in enumerate(self.children):
            if STATE_LIST in edges and not _BESIDE_STATE_LIST.isdisjoint(edges):
                found.add(node)
            elif "iter" in edges and "decay" in edges and not any(self.children[child] for child in edges.values()):
                found.add(node)  # an older Keras optimizer that needs no slots
        return found

    @cached_property
    def routes(self) -> Routes:
        return breadth_first(self.children, ())

    @cached_property
    def model_routes(self) -> Routes:
        """The routes from the root that pass through no optimizer."""
        return breadth_first(self.children, self.optimizers) if self.optimizers else self.routes

    def walk(self, position: Position) -> list[int] | None:
        """The nodes from the root to `position`, both included."""
        nodes = [ROOT]
        for name in position:
            child = self.children[nodes[-1]].get(name)
            if child is None:
                return None
            nodes.append(child)
        return nodes


@lru_cache(maxsize=4096)  # a few names are used over and over
def _name(stored: bytes) -> str:
    return sys.intern(decode(stored))


def breadth_first(children: list[dict[str, int]], dead_ends: Collection[int]) -> Routes:
    routes, queue = {ROOT: (ROOT, "")}, [ROOT]
    for node in queue:
        if node not in dead_ends:
            for name, child in children[node].items():
                if child not in routes:
                    routes[child] = (node, name)
                    queue.append(child)
    return routes


def position_of(node: int, routes: Routes) -> Position | None:
    if node not in routes:
        return None
    names: list[str] = []
    while node != ROOT:
        node, name = routes[node]
        names.append(name)
        if len(names) > limits.DEPTH:
            limits.check("its depth", len(names), limits.DEPTH)
    return tuple(reversed(names))


def leading_to(targets: Iterable[int], children: list[dict[str, int]]) -> set[int]:
    """`targets`, and every node from which one of them can be reached."""
    # Most nodes have one parent.
    first = [-1] * len(children)
    further: dict[int, list[int]] = {}
    for node, edges in enumerate(children):
        for child in edges.values():
            if first[child] < 0:
                first[child] = node
            else:
                further.setdefault(child, []).append(node)
    found, waiting = set(), list(targets)
    while waiting:
        node = waiting.pop()
        while node >= 0 and node not in found:
            found.add(node)
            waiting += further.get(node, ())
            node = first[node]
    return found
