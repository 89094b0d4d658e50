"""Making the graph that a plan calls for."""

import re
from collections.abc import Callable
from copy import deepcopy
from itertools import chain

from ckptfs.formats.tensorflow.objects.graph import (
    CLASSES,
    ROOT,
    STATE_LIST,
    WEIGHT_LIST,
    Graph,
    breadth_first,
    leading_to,
)
from ckptfs.formats.tensorflow.objects.layout import Place
from ckptfs.formats.tensorflow.objects.moves import with_ancestors
from ckptfs.formats.tensorflow.objects.names import VARIABLE, Address, Position
from ckptfs.formats.tensorflow.objects.plan import GraphPlan
from ckptfs.formats.tensorflow.protos import Message
from ckptfs.tensors.paths import decode, encode

_LAYER, _LAYER_WITH_WEIGHTS = re.compile(r"layer-[0-9]+"), "layer_with_weights-"


class _Editor:
    """A graph that can be changed. Nodes keep their numbers, and what is not touched keeps its unknown fields."""

    def __init__(self, graph: Graph, encoded: bytes) -> None:
        self._graph, message = graph, CLASSES["EncodedNodes"].FromString(encoded)
        # Each is parsed only while it is changed: many parsed nodes take much memory.
        self._nodes: list[bytes] = list(message.nodes)
        message.ClearField("nodes")
        self._other_fields: bytes = message.SerializeToString()
        # The edges, which reach the nodes only at the end.
        self.children = [dict(edges) for edges in graph.children]
        # The nodes that have attributes, and those that have slots.
        self.with_attributes = {attribute.node for attribute in graph.attributes}
        self._with_slots = {slot.optimizer for slot in graph.slots}
        # An optimizer is changed once for each slot, so it stays parsed.
        self._optimizers: dict[int, Message] = {}

    def node(self, number: int) -> Message:
        """A node to change, and then to `store`."""
        return (
            self._optimizers[number] if number in self._optimizers else CLASSES["Node"].FromString(self._nodes[number])
        )

    def store(self, number: int, node: Message) -> None:
        if number not in self._optimizers:
            self._nodes[number] = node.SerializeToString()
        if node.attributes:
            self.with_attributes.add(number)
        else:
            self.with_attributes.discard(number)

    def slots_of(self, optimizer: int) -> Message:
        """Its references to its slots, to be changed in place."""
        self._optimizers[optimizer] = node = self.node(optimizer)
        return node.slot_variables

    def new_node(self, like: int | None = None) -> int:
        """Add a node, with a copy of the edges of the node `like`, and return its number."""
        self._nodes.append(b"")
        self.children.append({} if like is None else dict(self.children[like]))
        return len(self.children) - 1

    def with_values(self) -> set[int]:
        """The nodes that have something to restore, or lead to one that has."""
        with_slots = (number for number in {*self._with_slots, *self._optimizers} if self.node(number).slot_variables)
        return leading_to(chain(self.with_attributes, with_slots, self._graph.self_saving), self.children)

    def retarget(self, target_of: Callable[[int, str, int], int | None]) -> None:
        """Point every edge where `target_of(parent, name, child)` says. None cuts it."""
        for parent, edges in enumerate(self.children):
            for name, child in list(edges.items()) if edges else ():
                if (target := target_of(parent, name, child)) is None:
                    del edges[name]
                else:
                    edges[name] = target

    def finish(self) -> bytes:
        reached, with_values = set(breadth_first(self.children, ())), self.with_values()
        for number, edges in enumerate(self.children):
            old = self._graph.children[number] if number < len(self._graph.children) else None
            if number not in reached and number not in self.with_attributes:
                self._nodes[number] = b""
                continue
            node = self.node(number)
            if edges != old:
                self._store_edges(node, edges)
            # Restore does not wait for an object that is made later unless this is true or absent.
            if number in with_values and (old is None or node.HasField("has_checkpoint_values")):
                node.has_checkpoint_values.value = True
            self._nodes[number] = node.SerializeToString()
        return bytes(CLASSES["EncodedNodes"](nodes=self._nodes).SerializeToString()) + self._other_fields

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


def rewrite(plan: GraphPlan, encoded: bytes) -> bytes:
    """The new graph, from the bytes of the old."""
    editor = _Editor(plan.layout.graph, encoded)
    del encoded
    return _Rewrite(plan, editor).run()


class _Rewrite:
    def __init__(self, plan: GraphPlan, editor: _Editor) -> None:
        self.plan, self.layout, self.editor = plan, plan.layout, editor
        # The node at each position, before and after.
        self.old: dict[Position, int] = {}
        self.new: dict[Position, int] = {(): ROOT}
        # Nodes that hand their value to another, which the edges that are not shown must then lead to.
        self.heirs: dict[int, int] = {}

    def run(self) -> bytes:
        had_values = self.editor.with_values()
        self._give_each_position_its_own_node()
        self._detach()
        if self.layout.graph.optimizers and self.plan.reorders_weights:
            self._unlist_weights()
        self._attach()
        self._move_values()
        self._prune(had_values)
        del self.old, self.new, had_values
        return self.editor.finish()

    def _give_each_position_its_own_node(self) -> None:
        seen = set()
        for position, node in self.layout.nodes.items():
            if node in seen:
                node = self.editor.children[self.old[position[:-1]]][position[-1]] = self.editor.new_node(like=node)
            seen.add(node)
            self.old[position] = node

    def _detach(self) -> None:
        destinations, left = self.plan.moves.destinations, set()
        for position, destination in destinations.items():
            parent, name = position[:-1], position[-1]
            if (destinations.get(parent), name) != (destination[:-1], destination[-1]):
                child = self.editor.children[self.old[parent]].pop(name)
                if name.startswith(_LAYER_WITH_WEIGHTS):
                    left.add((self.old[parent], child))
        # Keras numbers each layer twice. The other number would tie it to whichever layer takes its place.
        if left:
            self.editor.retarget(
                lambda parent, name, child: None if (parent, child) in left and _LAYER.fullmatch(name) else child
            )

    def _unlist_weights(self) -> None:
        """A Keras 3 optimizer lists the weights in order. That is often the shortest way to them, so restore would
        give them to whichever variables come in those places."""
        children, graph = self.editor.children, self.layout.graph
        for optimizer in graph.optimizers:
            listing = children[optimizer].get(WEIGHT_LIST)
            if listing is not None and listing not in graph.model_routes:
                kept = children[listing].items()
                children[listing] = {name: node for name, node in kept if node not in graph.model_routes}

    def _attach(self) -> None:
        arrivals = {destination: self.old[position] for position, destination in self.plan.moves.destinations.items()}
        at_home = set(self.old.values())
        owners = (address.position for _, address in self.plan.final_addresses())
        for position in list(with_ancestors(owners))[1:]:
            edges = self.editor.children[self.new[position[:-1]]]
            node = self.old.get(position, arrivals.get(position))
            if node is None:
                node = edges.get(position[-1])
                # A new tensor behind the second edge to a shared object ends the sharing, for that tensor.
                if node is None or node in at_home:
                    node = self.editor.new_node(like=node)
                at_home.add(node)
            edges[position[-1]] = self.new[position] = node

    def _move_values(self) -> None:
        places = self.layout.places
        changed = {path: places[path].address for path in self._displaced()} | self.plan.addresses
        slots = self._take_slots({places[path].attribute.node for path in changed if places[path].slot})
        attributes = self._take_attributes({places[path].attribute.key for path in changed} | self.plan.dropped_keys)
        like = {place.address.attribute: place for place in places.values()}
        for path, address in changed.items():
            if address:
                place = places[path]
                node = self._owner(address, slots.get(place.attribute.node), place)
                attribute = CLASSES["Attribute"].FromString(attributes[place.attribute.key])
                key = place.key if address == place.address else address.key()
                self._put(node, key, address, place, attribute)
                if node != place.attribute.node and not place.slot and place.address.attribute == VARIABLE:
                    self._hand_over(place, node)
        for address in self.plan.added.values():
            node = self._owner(address, None, None)
            self._put(node, address.key(), address, like.get(address.attribute), CLASSES["Attribute"]())

    def _displaced(self) -> list[str]:
        """The tensors that stay where they are while their position gets a node of its own."""
        return [
            path
            for path, place in self.layout.places.items()
            if not place.slot and self.old[place.address.position] != place.attribute.node
        ]

    def _take_attributes(self, keys: set[str]) -> dict[str, bytes]:
        taken: dict[str, bytes] = {}
        for number in {attribute.node for attribute in self.layout.graph.attributes if attribute.key in keys}:
            attributes = (node := self.editor.node(number)).attributes
            for index in reversed(range(len(attributes))):
                if (key := decode(attributes[index].checkpoint_key)) in keys:
                    taken[key] = attributes[index].SerializeToString()
                    del attributes[index]
            self.editor.store(number, node)
        return taken

    def _take_slots(self, slot_nodes: set[int]) -> dict[int, Message]:
        taken: dict[int, Message] = {}
        for optimizer in self.layout.graph.optimizers if slot_nodes else ():
            references = self.editor.slots_of(optimizer)
            copies = [deepcopy(reference) for reference in references]
            taken |= {copy.slot_variable_node_id: copy for copy in copies if copy.slot_variable_node_id in slot_nodes}
            del references[:]
            references.extend(copy for copy in copies if copy.slot_variable_node_id not in slot_nodes)
        return taken

    def _owner(self, address: Address, reference: Message | None, place: Place | None) -> int:
        """The node for the value at `address`. A slot's is reached from its optimizer, not by an edge."""
        if address.optimizer is None:
            return self.new[address.position]
        optimizer = ROOT
        for name in address.optimizer:
            if name not in self.editor.children[optimizer]:
                self.editor.children[optimizer][name] = self.editor.new_node()
            optimizer = self.editor.children[optimizer][name]
        node = place.attribute.node if place and place.slot else self.editor.new_node()
        added = self.editor.slots_of(optimizer).add()
        if reference is not None:
            added.CopyFrom(reference)
        added.original_variable_node_id = self.new[address.position]
        added.slot_name, added.slot_variable_node_id = encode(address.slot), node
        return node

    def _put(self, node: int, key: str, address: Address, like: Place | None, attribute: Message) -> None:
        """`like` tells how such a key is declared: `table-keys` is part of the attribute `table`."""
        name = address.attribute
        if like and like.address.attribute == name:
            name, key = like.attribute.name, key.removesuffix(like.key[len(like.attribute.key) :])
        attribute.name, attribute.checkpoint_key = encode(name), encode(key)
        attributes = (owner := self.editor.node(node)).attributes
        for index in reversed(range(len(attributes))):
            if attributes[index].name == attribute.name:
                del attributes[index]
        attributes.append(attribute)
        self.editor.store(node, owner)

    def _hand_over(self, place: Place, heir: int) -> None:
        position, node = place.address.position, place.attribute.node
        self.heirs[node] = heir
        if position not in self.new and position not in self.plan.moves.destinations:
            edges = self.editor.children[self.old[position[:-1]]]
            if edges.get(position[-1]) == node and not self.editor.children[node]:
                del edges[position[-1]]

    def _prune(self, had_values: set[int]) -> None:
        editor, optimizers = self.editor, self.layout.graph.optimizers
        in_tree, removed = set(self.new.values()), set(self.plan.moves.removed.values())
        heirs = {old: new for old, new in self.heirs.items() if old not in in_tree and not editor.children[old]}
        if removed or heirs:
            editor.retarget(lambda parent, name, child: None if child in removed else heirs.get(child, child))
        self._take_slots(
            {
                slot.node
                for slot in self.layout.graph.slots
                if slot.node in had_values and slot.node not in editor.with_attributes
            }
        )
        if not (emptied := had_values - editor.with_values()):
            return
        # An optimizer is known by its list of state, so that stays even if it is empty.
        editor.retarget(
            lambda parent, name, child: (
                None if child in emptied and not (name == STATE_LIST and parent in optimizers) else child
            )
        )
