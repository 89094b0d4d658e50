"""The object graph: numbered nodes, 0 the root, with named edges, values and optimizer slots."""

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import chain, compress
from typing import NamedTuple

from ckptfs.errors import FormatError
from ckptfs.formats.tensorflow import protos
from ckptfs.formats.tensorflow.objects.names import VARIABLE, Position
from ckptfs.formats.tensorflow.protos import Message
from ckptfs.formats.tensorflow.table import read_varint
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
        # The same, for parsing a node at a time.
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
_BATCH_BYTES = 1 << 17
# Of every leaf.
_NO_EDGES: dict[str, int] = {}

# Each field is a tag byte and a varint, which is its value or the length of the bytes that follow.
_NODE, _CHILD, _NODE_ID, _ATTRIBUTE, _NAME, _KEY = 0x0A, 0x0A, 0x08, 0x12, 0x12, 0x1A
_OF_A_VARIABLE, _HAS_VALUES = b"\x0a\x0eVARIABLE_VALUE", b"\x2a\x02\x08\x01"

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


@dataclass
class Graph:
    """It is never changed once it is parsed, and does not keep its bytes. With no arguments it is a bare root."""

    node_count: int = 1
    # Each edge's parent, name and child, by parent. They take a tenth of the memory of `children`.
    parents: "array[int]" = field(default_factory=partial(array, "i"))
    names: list[str] = field(default_factory=list)
    targets: "array[int]" = field(default_factory=partial(array, "i"))
    attributes: list[Attribute] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    # Nodes whose keys are chosen by the program's own code, and appear nowhere in the graph.
    self_saving: list[int] = field(default_factory=list)

    @classmethod
    def parse(cls, encoded: bytes, keys: Iterable[str] = ()) -> "Graph":
        """`keys` are the bundle's. The graph shares those strings."""
        graph, known = cls(0), {key: key for key in keys}
        for batch in batches(encoded):
            nodes, first = protos.parse(CLASSES["EncodedNodes"], batch, "it").nodes, graph.node_count
            graph.node_count += len(nodes)
            limits.check("its number of objects", graph.node_count, limits.GRAPH_NODES)
            for number, node in enumerate(nodes, first):
                try:
                    if graph._add_usual(number, node, known):
                        continue
                except (IndexError, ValueError):  # it ends too soon, or a name is not as usual
                    pass
                graph._add(number, protos.parse(CLASSES["Node"], node, "it"), known)
        named = graph.targets + array("i", [ROOT, *(n for slot in graph.slots for n in (slot.variable, slot.node))])
        if min(named) < 0 or max(named) >= graph.node_count:
            raise FormatError("it refers to an object that it does not have")
        return graph

    def _add_usual(self, number: int, node: bytes, keys: Mapping[str, str]) -> bool:
        """Add a node that is one variable, or only has edges, if it is spelled as TensorFlow spells those.

            variable  attributes (name | full_name, if any | checkpoint_key) | has_checkpoint_values, if true
            edges     for each: children (node_id | local_name)              | has_checkpoint_values, if true

        This is faster than protobuf, which reads all other nodes and judges what is malformed.
        """
        node = node.removesuffix(_HAS_VALUES)
        if (end := len(node)) and node[0] == _ATTRIBUTE:
            size, at = (node[1], 2) if node[1] < 0x80 else (node[1] - 0x80 | node[2] << 7, 3)
            if at + size != end or size >= 1 << 14 or not node.startswith(_OF_A_VARIABLE, at):
                return False
            at, full_name = at + len(_OF_A_VARIABLE), ""
            if node[at] == _NAME:
                start, at = at, at + 2 + node[at + 1]
                full_name = _name_field(node[start:at])
            tag, size = node[at], node[at + 1]
            size, at = (size, at + 2) if size < 0x80 else (size - 0x80 | node[at + 2] << 7, at + 3)
            if tag != _KEY or at + size != end:
                return False
            key = decode(node[at:])
            self.attributes.append(Attribute(number, VARIABLE, keys.get(key, key), full_name))
            return True
        edges: dict[str, int] = {}
        position = 0
        while position < end:
            at = position + 4
            tag, size, inner_tag, child = node[position:at]
            if child >= 1 << 7:
                child, at = child - (1 << 7) | node[at] << 7, at + 1
                if child >= 1 << 14:
                    child, at = child - (1 << 14) | node[at] << 14, at + 1
            position += 2 + size
            if tag != _CHILD or inner_tag != _NODE_ID or size >= 0x80 or child >= 1 << 21 or position > end:
                return False
            edges.setdefault(_name_field(node[at:position]), child)
        self._add_edges(number, edges)
        return True

    def _add_edges(self, parent: int, edges: dict[str, int]) -> None:
        for name in edges:
            self.parents.append(parent)
            self.names.append(name)
            self.targets.append(edges[name])

    def _add(self, number: int, node: Message, keys: Mapping[str, str]) -> None:
        edges: dict[str, int] = {}
        for edge in node.children:
            edges.setdefault(_name(edge.local_name), edge.node_id)
        self._add_edges(number, edges)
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

    def edges(self) -> Iterator[tuple[int, str, int]]:
        """Each edge's parent, name and child, in the order of the parents."""
        return zip(self.parents, self.names, self.targets, strict=True)

    def edges_from(self, node: int) -> dict[str, int]:
        """As `children[node]`, for those who ask about only a few nodes."""
        own = slice(bisect_left(self.parents, node), bisect_right(self.parents, node))
        return dict(zip(self.names[own], self.targets[own], strict=True))

    @cached_property
    def children(self) -> list[dict[str, int]]:
        children = [_NO_EDGES] * self.node_count
        for parent, name, child in self.edges():
            if children[parent] is _NO_EDGES:
                children[parent] = {}
            children[parent][name] = child
        return children

    @cached_property
    def shared(self) -> set[int]:
        """The nodes that there are several ways into. The root has one without any edge."""
        ways = array("i", bytes(4 * self.node_count))
        for node in chain([ROOT], self.targets):
            ways[node] += 1
        return {node for node, count in enumerate(ways) if count > 1}

    @cached_property
    def optimizers(self) -> set[int]:
        """The nodes that are optimizers, told by their structure because programs call them anything."""
        found = {slot.optimizer for slot in self.slots}
        for node in set(compress(self.parents, map({STATE_LIST, "iter"}.__contains__, self.names))):
            edges = self.edges_from(node)
            if STATE_LIST in edges and not _BESIDE_STATE_LIST.isdisjoint(edges):
                found.add(node)
            elif "iter" in edges and "decay" in edges and not any(map(self.edges_from, edges.values())):
                found.add(node)  # an older Keras optimizer that needs no slots
        return found

    @cached_property
    def routes(self) -> Routes:
        return breadth_first(self.children, ())

    @cached_property
    def model_routes(self) -> Routes:
        """The routes from the root that pass through no optimizer."""
        return breadth_first(self.children, self.optimizers) if self.optimizers else self.routes

    def walk(self, position: Position, once: bool = False) -> list[int] | None:
        """The nodes from the root to `position`, both included. `once` spares making `children` for a single walk."""
        nodes = [ROOT]
        for name in position:
            child = (self.edges_from(nodes[-1]) if once else self.children[nodes[-1]]).get(name)
            if child is None:
                return None
            nodes.append(child)
        return nodes


def batches(encoded: bytes) -> Iterator[bytes]:
    """A graph cut between nodes, into parts that are each encoded as a graph is.

    Parsing all nodes at once takes several times the size of the graph.
    """
    start = position = 0
    with suppress(IndexError, FormatError):  # protobuf judges the rest
        while encoded[position] == _NODE:
            if (size := encoded[position + 1]) < 0x80:
                position += 2 + size
            else:
                size, position = read_varint(encoded, position + 1)
                position += size
            if position - start >= _BATCH_BYTES:
                yield encoded[start:position]
                start = position
    yield encoded[start:]


@lru_cache(maxsize=4096)
def _name_field(stored: bytes) -> str:
    """The name in a whole `local_name` or `full_name` field. Raises ValueError if it is anything else."""
    tag, size = stored[:2]
    if tag != _NAME or size != len(stored) - 2 or size >= 0x80:
        raise ValueError
    return sys.intern(decode(stored[2:]))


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
