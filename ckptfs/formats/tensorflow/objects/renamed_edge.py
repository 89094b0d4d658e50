"""The renaming of a whole object, which is one edge of the graph however many tensors it holds.

`GraphPlan` and `rewrite` give the same result, but reason about each tensor. They get all that is not this simple.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckptfs.formats.keyed import renamed_scope
from ckptfs.formats.tensorflow.objects.gaps import is_numbered
from ckptfs.formats.tensorflow.objects.graph import CLASSES, WEIGHT_LIST, Graph, batches, leading_to
from ckptfs.formats.tensorflow.objects.layout import Layout
from ckptfs.formats.tensorflow.objects.moves import Moves
from ckptfs.formats.tensorflow.objects.plan import with_ties
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import decode, encode, leaf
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
        if not (scopes := renamed_scope(tensors, changes)):
            return None
        old, new = scopes
        if not (layout.is_plain or _keys_follow_paths(layout, f"{old}/", f"{new}/")):
            return None
        if (parent := _free_parent(layout.graph, old, new)) is None:
            return None
        return cls(layout, parent, old, new, changes)

    def with_notes(self) -> Sequence[Change]:
        if not self.layout.graph.shared:
            return self.changes
        moves, places = Moves({tuple(self.old.split("/")): tuple(self.new.split("/"))}, {}), self.layout.places
        return [with_ties(self.layout, moves, change, places[change.origin or ""]) for change in self.changes]

    def rewrite(self, encoded: bytes) -> bytes:
        """The new graph from the old. Nodes keep their numbers, and all but that edge's name and the keys."""
        result, moved, cut = io.BytesIO(), self._moved_attributes(), len(self.old)
        (number, index, key), stop = next(moved), 0
        for batch in map(CLASSES["Graph"].FromString, batches(encoded)):
            nodes, start, stop = batch.nodes, stop, stop + len(batch.nodes)
            while start <= number < stop:
                nodes[number - start].attributes[index].checkpoint_key = encode(self.new + key[cut:])
                number, index, key = next(moved, (-1, 0, ""))
            for edge in nodes[self.parent - start].children if start <= self.parent < stop else ():
                if edge.local_name == encode(leaf(self.old)):
                    edge.local_name = encode(leaf(self.new))
            result.write(batch.SerializeToString())
        return result.getvalue()

    @cached_property
    def _moved_keys(self) -> set[str]:
        """Those of the attributes that move. No two attributes have the same."""
        inside = f"{self.old}/"
        if self.layout.is_plain:
            return {attribute.key for attribute in self.layout.graph.attributes if attribute.key.startswith(inside)}
        return {place.attribute.key for path, place in self.layout.places.items() if path.startswith(inside)}

    def _moved_attributes(self) -> Iterator[tuple[int, int, str]]:
        """In the graph's order: the node, the attribute's number in it, and its key."""
        node, index, keys = -1, 0, self._moved_keys
        for attribute in self.layout.graph.attributes:
            node, index = attribute.node, index + 1 if attribute.node == node else 0
            if attribute.key in keys:
                yield node, index, attribute.key

    def lost(self, encoded: bytes) -> list[str]:
        """The paths of the moved tensors for which the graph `encoded` has no key. No edge has a new target."""
        stored = CLASSES["MergedGraph"].FromString(encoded).nodes.attributes.checkpoint_key
        cut = len(self.old)
        # Attributes keep their order. An empty key is not stored.
        before = filter(None, (attribute.key for attribute in self.layout.graph.attributes))
        pairs = zip(before, filter(None, stored), strict=False)
        lacking = self._moved_keys.difference(old for old, key in pairs if decode(key) == self.new + old[cut:])
        return [c.path for c in self.changes if lacking and self.layout.places[c.origin or ""].attribute.key in lacking]


def _keys_follow_paths(layout: Layout, old: str, new: str) -> bool:
    """Whether the keys of all paths that begin with `old` spell those paths, and no other key begins with `new`."""
    for path, place in layout.places.items():
        if not path.startswith(old):
            if place.key.startswith(new):
                return False
        elif place.key != layout.naming.key_of(path) or not place.attribute.key.startswith(old):
            return False
    return not any(path.startswith(old) or key.startswith(new) for path, key in layout.untracked.items())


def _free_parent(graph: Graph, old: str, new: str) -> int | None:
    """The node that has the edge to `old`, unless more depends on that edge than the keys within it."""
    nodes = graph.walk(tuple(old.split("/")), once=True)
    if nodes is None or is_numbered(leaf(old)) or leaf(new) in graph.edges_from(nodes[-2]):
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
