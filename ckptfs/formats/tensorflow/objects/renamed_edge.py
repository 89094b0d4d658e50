"""The renaming of a whole object, which is one edge of the graph however many tensors it holds.

`GraphPlan` and `rewrite` give the same result, but reason about each tensor. They get all that is not this simple.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckptfs.formats.tensorflow.objects.gaps import is_numbered
from ckptfs.formats.tensorflow.objects.graph import CLASSES, WEIGHT_LIST, Graph, leading_to
from ckptfs.formats.tensorflow.objects.layout import Layout
from ckptfs.formats.tensorflow.objects.moves import Moves
from ckptfs.formats.tensorflow.objects.plan import with_ties
from ckptfs.formats.tensorflow.table import varint
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import decode, encode, is_ordinary, leaf
from ckptfs.tensors.tensor import Tensor


@dataclass(frozen=True)
class RenamedEdge:
    layout: Layout
    # The node that has the edge.
    parent: int
    # The object's paths, which are also how the keys within it begin.
    old: str
    new: str
    changes: Sequence[Change]

    @classmethod
    def find(cls, layout: Layout, tensors: Mapping[str, Tensor], changes: Sequence[Change]) -> "RenamedEdge | None":
        """None unless `changes` give one object a free name beside its old one, and nothing has to follow that."""
        if not changes or not (scopes := _renamed_scope(changes[0])):
            return None
        old, new = scopes
        inside, new_inside, places = f"{old}/", f"{new}/", layout.places
        for change in changes:
            place = places.get(origin := change.origin or "")
            if place is None or change.value is not tensors[origin] or not origin.startswith(inside):
                return None
            if change.path != new_inside + origin[len(inside) :] or not place.attribute.key.startswith(inside):
                return None
            if layout.naming.key_of(origin) != place.key:
                return None
        stays_behind = old in tensors or sum(path.startswith(inside) for path in tensors) > len(changes)
        if stays_behind or (parent := _free_parent(layout.graph, old, new)) is None:
            return None
        return cls(layout, parent, old, new, changes)

    def with_notes(self) -> Sequence[Change]:
        if not self.layout.graph.shared:
            return self.changes
        moves, places = Moves({tuple(self.old.split("/")): tuple(self.new.split("/"))}, {}), self.layout.places
        return [with_ties(self.layout, moves, change, places[change.origin or ""]) for change in self.changes]

    def rewrite(self) -> bytes:
        """The new graph. Nodes keep their numbers, and all their bytes but for that edge's name and the keys."""
        message, places = CLASSES["EncodedNodes"].FromString(self.layout.graph.encoded), self.layout.places
        moved = (places[change.origin or ""].attribute for change in self.changes)
        is_moved, keys = bytearray(len(message.nodes)), set()
        for attribute in moved:
            is_moved[attribute.node] = True
            keys.add(attribute.key)
        result, parse = bytearray(), CLASSES["Node"].FromString
        for number, encoded in enumerate(message.nodes):
            if is_moved[number] or number == self.parent:
                node = parse(encoded)
                for stored in node.attributes[:]:
                    if (key := decode(stored.checkpoint_key)) in keys:
                        stored.checkpoint_key = encode(self.new + key[len(self.old) :])
                for edge in node.children if number == self.parent else ():
                    if edge.local_name == encode(leaf(self.old)):
                        edge.local_name = encode(leaf(self.new))
                encoded = node.SerializeToString()
            result += b"\x0a%b%b" % (varint(len(encoded)), encoded)
        message.ClearField("nodes")
        result += message.SerializeToString()
        del message, keys
        return bytes(result)

    def lost(self, encoded: bytes) -> list[str]:
        """The paths of the moved tensors for which the graph `encoded` has no key. No edge has a new target."""
        stored = CLASSES["MergedGraph"].FromString(encoded).nodes.attributes.checkpoint_key
        graph, places = self.layout.graph, self.layout.places
        # Attributes keep their order. An empty key is not stored.
        before = [attribute for attribute in graph.attributes if attribute.key]
        pairs = zip(before, filter(None, stored), strict=False)
        found = {id(old) for old, key in pairs if decode(key) == self.new + old.key[len(self.old) :]}
        return [change.path for change in self.changes if id(places[change.origin or ""].attribute) not in found]


def _renamed_scope(change: Change) -> tuple[str, str] | None:
    """The old and the new path up to the first name in which they differ, if those have no escapes."""
    old, new = (change.origin or "").split("/"), change.path.split("/")
    depth = next((depth for depth, names in enumerate(zip(old, new, strict=False), 1) if names[0] != names[1]), 0)
    scopes = "/".join(old[:depth]), "/".join(new[:depth])
    return scopes if all(map(is_ordinary, scopes)) else None


def _free_parent(graph: Graph, old: str, new: str) -> int | None:
    """The node that has the edge to `old`, unless more depends on that edge than the keys within it."""
    nodes = graph.walk(tuple(old.split("/")))
    if nodes is None or is_numbered(leaf(old)) or leaf(new) in graph.children[nodes[-2]]:
        return None
    if not graph.shared.isdisjoint(nodes[:-1]) or not graph.optimizers.isdisjoint(nodes):
        return None
    # The keys of slots name their optimizer, and a Keras 3 optimizer goes by the order of the weights.
    if graph.optimizers and nodes[-1] in leading_to(graph.optimizers, graph.children):
        return None
    if any(WEIGHT_LIST in graph.children[optimizer] for optimizer in graph.optimizers):
        return None
    has_own_keys = len({attribute.key for attribute in graph.attributes}) == len(graph.attributes)
    return nodes[-2] if has_own_keys else None
