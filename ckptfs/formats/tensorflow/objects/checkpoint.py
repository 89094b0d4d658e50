"""An object-based bundle as a Checkpoint."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain

from ckptfs.errors import Damaged, FormatError, Refused
from ckptfs.formats.interface import Copies, Location, Review
from ckptfs.formats.tensorflow.bundle import GRAPH_KEY, Bundle
from ckptfs.formats.tensorflow.named import BundleCheckpoint
from ckptfs.formats.tensorflow.objects.copies import exported_copies
from ckptfs.formats.tensorflow.objects.full_names import names_after_moves, with_full_names
from ckptfs.formats.tensorflow.objects.graph import Graph
from ckptfs.formats.tensorflow.objects.layout import Layout
from ckptfs.formats.tensorflow.objects.names import Address, ObjectNaming
from ckptfs.formats.tensorflow.objects.plan import GraphPlan
from ckptfs.formats.tensorflow.objects.renamed_edge import RenamedEdge
from ckptfs.formats.tensorflow.objects.rewrite import rewrite
from ckptfs.formats.tensorflow.objects.roles import GraphStructure
from ckptfs.formats.tensorflow.writer import Item, graph_item
from ckptfs.messages import Message, phrase
from ckptfs.tensors.changes import Change
from ckptfs.text import some


class ObjectCheckpoint(BundleCheckpoint):
    kind = "TensorFlow bundle, object-based"
    naming: ObjectNaming

    def __init__(self, location: Location, bundle: Bundle) -> None:
        naming, self._graph_damage = ObjectNaming(), None
        try:
            self._layout = Layout(Graph.parse(bundle.read_graph(), bundle.tensors), bundle.tensors, naming)
        except (Damaged, FormatError) as error:
            # The other tensors stay readable, where their keys put them.
            self._graph_damage = f"{location.name}: its object graph cannot be read: {error}"
            self._layout = Layout(Graph(), bundle.tensors, naming)
        tensors = dict(zip(self._layout.paths, bundle.tensors.values(), strict=True))
        super().__init__(location, bundle, naming, tensors)
        self.structure = GraphStructure(self._layout, tensors)
        if self._graph_damage and not self.damage:
            self.damage = [self._graph_damage]

    def key_for(self, path: str) -> str:
        tensor = self.tensors.get(path)
        return tensor.key if tensor and tensor.key is not None else self.naming.key_of(path)

    def left_behind(self, target: Location | None) -> list[str]:
        graph = [] if target else ["the object graph, by which tf.train.Checkpoint restores"]
        return [*graph, *super().left_behind(target)]

    def copies(self) -> Sequence[Copies]:
        return self._copies

    @cached_property
    def _copies(self) -> list[Copies]:
        return list(exported_copies(self._layout, self.tensors))

    def weights_by_node(self) -> dict[int, str]:
        """The paths of the variables that no optimizer keeps, by their numbers in the object graph."""
        places = self._layout.places.items()
        variables = ((path, place) for path, place in places if place.is_variable)
        return {place.attribute.node: path for path, place in variables if self._layout.role(path) in (None, "weight")}

    def findings(self) -> list[str]:
        of_graph = () if self._graph_damage else self._layout.findings()
        return [*of_graph, *super().findings()]

    def review(self, changes: Sequence[Change]) -> Review:
        if not changes:
            return Review(changes)
        if self._graph_damage and (paths := [change.path for change in changes if change.op != "modified"]):
            way_out = phrase("Undo this, or edit the literal keys with: `mount --raw`")
            return Review(
                changes, refusals=[Message(some(paths), "the object graph is damaged and cannot follow", way_out)]
            )
        if edge := RenamedEdge.find(self._layout, self.tensors, changes):
            return Review(edge.with_notes())
        plan = GraphPlan(self._layout, self.tensors, changes)
        if plan.refusals:
            return Review(plan.changes, plan.warnings, plan.refusals)
        changes, warnings = plan.changes, plan.warnings
        del plan
        common = super().review(changes)
        return Review(changes, [*warnings, *common.warnings], [*common.refusals, *self._clashes(changes)])

    def _clashes(self, changes: Sequence[Change]) -> Iterator[str]:
        """A tensor that is not edited keeps its key, even one that spells another place."""
        leaving = {change.origin for change in changes if change.op != "modified"}
        taken = {tensor.key: path for path, tensor in self.tensors.items() if path not in leaving}
        for change in changes:
            if change.op in ("added", "renamed"):
                other = taken.setdefault(self._new_key(change), change.path)
                if other != change.path:
                    yield Message(
                        change.path, f"its key is in use by {other}", "Choose another name, or rename that too"
                    )

    def _new_key(self, change: Change) -> str:
        old = self._layout.untracked.get(change.origin or "")
        if change.op == "renamed" and old is not None and Address.of_key(old) is None:
            literal = "/".join(self.naming.components(change.path))
            if literal not in ("", GRAPH_KEY) and self.naming.path_of(literal) == change.path:
                return literal
        return self.key_for(change.path)

    def _items(self, changes: Sequence[Change]) -> Iterator[Item]:
        if edge := RenamedEdge.find(self._layout, self.tensors, changes):
            _refuse_lost(edge.lost(renamed := edge.rewrite(self.bundle.read_graph())))
            return chain(super()._items(changes), [graph_item(renamed)])
        encoded = None
        if any(change.op != "modified" for change in changes):
            plan = GraphPlan(self._layout, self.tensors, changes)
            encoded, planned = rewrite(plan, self.bundle.read_graph()), plan.changes
            del plan  # the check needs as much memory again
        items = list(super()._items(changes))
        if encoded is not None:
            self._check(planned, encoded, [item.key for item in items])
        if names := names_after_moves(self, changes):
            encoded = with_full_names(encoded or self.bundle.read_graph(), names)
        return chain(items, [graph_item(encoded) if encoded else Item(GRAPH_KEY, self.bundle.graph, GRAPH_KEY)])

    def _check(self, changes: Sequence[Change], encoded: bytes, keys: list[str]) -> None:
        """The last guard against a tensor that restore would silently pass by."""
        keys_before = {self._new_key(change) for change in changes if change.origin in self._layout.untracked}
        expected = keys_before | set(self._layout.untracked.values())
        after = Layout(Graph.parse(encoded, keys), keys, self.naming)
        _refuse_lost([path for path, key in after.untracked.items() if key not in expected])


def _refuse_lost(paths: Sequence[str]) -> None:
    if paths:
        raise Refused(some(paths), "no edge of the object graph would lead there", "Commit in smaller steps")
