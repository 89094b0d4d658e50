"""The object graph: numbered nodes, 0 the root, with named edges, values and optimizer slots."""

import re
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

from ckptfs.errors import FormatError
from ckptfs.formats.tensorflow import protos
from ckptfs.formats.tensorflow.objects.names import VARIABLE, Position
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
        # The same, for its keys alone. Protobuf merges a message that comes again, so all are in one list.
        "MergedAttributes": ["repeated bytes checkpoint_key = 3"],
        "MergedNodes": ["MergedAttributes attributes = 2"],
        "MergedGraph": ["MergedNodes nodes = 1"],
    }
)
ROOT = 0
# Where Keras optimizers since 2.11 list their state, and where those of Keras 3 list the model's weights.
STATE_LIST, WEIGHT_LIST = "_variables", "_trainable_variables"
_BESIDE_STATE_LIST = {"_iterations", "iterations", "_learning_rate", "_index_dict", "_trainable_variables_indices"}
# Of every leaf. A Graph is never changed.
_NO_EDGES: dict[str, int] = {}

# Each field is a tag byte and a varint, which is its value or the length of the bytes that follow.
_LENGTH = rb"([\x80-\xff]?[\0-\x7f])"
# attributes, with its name, up to the bytes of any full_name.
_USUAL_VARIABLE = re.compile(rb"\x12%b\x0a\x0eVARIABLE_VALUE(\x12[\0-\x7f])?" % _LENGTH)
_KEY_FIELD = re.compile(rb"\x1a" + _LENGTH)
# children, with its node_id, up to the bytes of its local_name.
_USUAL_EDGE = re.compile(rb"\x0a[\0-\x7f]\x08([\x80-\xff]{0,3}[\0-\x7f])\x12[\0-\x7f]")
_HAS_VALUES = b"\x2a\x02\x08\x01"

# For each node that can be reached, the node before it and the edge from there.
Routes = dict[int, tuple[int, str]]


# Never changed, but neither frozen nor a named tuple: there is one for every tensor, and those are slow to make.
@dataclass(slots=True)
class Attribute:
    node: int
    name: str
    # A key, or the beginning of several.
    key: str
    # What the program calls the variable.
    full_name: str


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
            if not graph._add_usual(number, node, known):
                graph._add(number, protos.parse(CLASSES["Node"], node, "it"), known)
        named = [ROOT, *chain.from_iterable(map(dict.values, graph.children))]
        named += [node for slot in graph.slots for node in (slot.variable, slot.node)]
        if min(named) < 0 or max(named) >= len(nodes):
            raise FormatError("it refers to an object that it does not have")
        return graph

    def _add_usual(self, number: int, node: bytes, keys: Mapping[str, str]) -> bool:
        """Add a node that is one variable, or only has edges, if it is spelled as TensorFlow spells those.

        This is faster than protobuf, which reads all other nodes and judges what is malformed.
        """
        end = len(node) - len(_HAS_VALUES) if node.endswith(_HAS_VALUES) else len(node)
        if variable := _USUAL_VARIABLE.match(node):
            start, size = variable.end(), variable[1]
            name_end = start + node[start - 1] if variable[2] else start
            if _length(size) != end - 1 - len(size) or not (field := _KEY_FIELD.match(node, name_end)):
                return False
            if _length(field[1]) != end - field.end():
                return False
            key = decode(node[field.end() : end])
            self.attributes.append(Attribute(number, VARIABLE, keys.get(key, key), _name(node[start:name_end])))
            self.children.append(_NO_EDGES)
            return True
        edges: dict[str, int] = {}
        position = 0
        while position < end:
            if not (edge := _USUAL_EDGE.match(node, position)):
                return False
            start, position = edge.end(), position + 2 + node[position + 1]
            if position != start + node[start - 1]:
                return False
            child = 0
            for byte in edge[1][::-1]:
                child = child << 7 | byte & 0x7F
            edges.setdefault(_name(node[start:position]), child)
        if position == end:
            self.children.append(edges or _NO_EDGES)
        return position == end

    def _add(self, number: int, node: Message, keys: Mapping[str, str]) -> None:
        edges: dict[str, int] = {}
        for edge in node.children:
            edges.setdefault(_name(edge.local_name), edge.node_id)
        self.children.append(edges or _NO_EDGES)
        for attribute in node.attributes:
            key = decode(attribute.checkpoint_key)
            self.attributes.append(
                Attribute(number, _name(attribute.name), keys.get(key, key), _name(attribute.full_name))
            )
        for slot in node.slot_variables:
            name = _name(slot.slot_name)
            self.slots.append(Slot(number, slot.original_variable_node_id, name, slot.slot_variable_node_id))
        if node.HasField("registered_saver") and node.registered_saver.name:
            self.self_saving.append(number)

    @cached_property
    def shared(self) -> set[int]:
        """The nodes that there are several ways into. The root has one without any edge."""
        targets = sorted(chain([ROOT], chain.from_iterable(map(dict.values, self.children))))
        return {node for node, following in pairwise(targets) if node == following}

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


def _length(varint: bytes) -> int:
    return varint[0] if len(varint) == 1 else varint[0] & 0x7F | varint[1] << 7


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
