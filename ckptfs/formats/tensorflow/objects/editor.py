"""A graph that can be changed. Nodes keep their numbers, and whatever is not touched keeps its unknown fields."""

from collections.abc import Callable
from copy import deepcopy

from ckptfs.formats.tensorflow.objects.graph import CLASSES, Graph, breadth_first, leading_to
from ckptfs.formats.tensorflow.protos import Message
from ckptfs.tensors.paths import decode, encode


class Editor:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._message = graph, CLASSES["Graph"].FromString(graph.encoded)
        self.nodes: Message = self._message.nodes
        # The edges, which reach `nodes` only at the end.
        self.children = [dict(edges) for edges in graph.children]

    def new_node(self, like: int | None = None) -> int:
        """Add a node, with a copy of the edges of the node `like`, and return its number."""
        self.nodes.add()
        self.children.append({} if like is None else dict(self.children[like]))
        return len(self.children) - 1

    def with_values(self) -> set[int]:
        """The nodes that have something to restore, or lead to one that has."""
        holders = (
            number
            for number, node in enumerate(self.nodes)
            if node.attributes or node.slot_variables or node.registered_saver.name
        )
        return leading_to(holders, self.children)

    def retarget(self, target_of: Callable[[int, str, int], int | None]) -> None:
        """Point every edge where `target_of(parent, name, child)` says. None cuts it."""
        for parent, edges in enumerate(self.children):
            if edges:
                targets = ((name, target_of(parent, name, child)) for name, child in edges.items())
                self.children[parent] = {name: child for name, child in targets if child is not None}

    def finish(self) -> bytes:
        reached, with_values = breadth_first(self.children, ()), self.with_values()
        for number, node in enumerate(self.nodes):
            old = self._graph.children[number] if number < len(self._graph.children) else None
            if number not in reached and not node.attributes:
                node.Clear()
                continue
            if self.children[number] != old:
                self._store_edges(node, self.children[number])
            # Restore does not wait for an object that is made later unless this is true or absent.
            if number in with_values and (old is None or node.HasField("has_checkpoint_values")):
                node.has_checkpoint_values.value = True
        encoded: bytes = self._message.SerializeToString()
        return encoded

    @staticmethod
    def _store_edges(node: Message, edges: dict[str, int]) -> None:
        by_name = {decode(edge.local_name): deepcopy(edge) for edge in node.children}
        by_target = {edge.node_id: edge for edge in by_name.values()}
        del node.children[:]
        for name, child in edges.items():
            edge = node.children.add()
            if (model := by_name.get(name, by_target.get(child))) is not None:
                edge.CopyFrom(model)
            edge.node_id, edge.local_name = child, encode(name)
