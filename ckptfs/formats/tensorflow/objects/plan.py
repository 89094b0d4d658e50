"""What a set of changes means for an object-based checkpoint: what must follow, and what cannot be."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ckptfs.errors import InvalidName
from ckptfs.formats.tensorflow.objects.gaps import gap_warnings
from ckptfs.formats.tensorflow.objects.graph import STATE_LIST
from ckptfs.formats.tensorflow.objects.layout import Layout, Place
from ckptfs.formats.tensorflow.objects.moves import Moves, find_moves, with_ancestors
from ckptfs.formats.tensorflow.objects.names import SLOTS, VARIABLE, Address, Position
from ckptfs.messages import Message, phrase
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import is_within
from ckptfs.tensors.tensor import Shape, Tensor
from ckptfs.text import counted, some


class GraphPlan:
    """What changes do to the graph. Its `changes` include all that must follow, so replanning adds none."""

    def __init__(self, layout: Layout, tensors: Mapping[str, Tensor], changes: Sequence[Change]) -> None:
        self.layout, self._tensors = layout, tensors
        self.refusals: list[str] = []
        self.warnings: list[str] = []
        # By old path, where tensors of the graph move to; None for those that are deleted.
        self.addresses: dict[str, Address | None] = {}
        # Of attributes that nothing leads to, and whose tensors go or get other keys.
        self.dropped_keys: set[str] = set()
        # By path.
        self.added: dict[str, Address] = {}
        self._changes = {change.path if change.origin is None else change.origin: change for change in changes}
        for change in changes:
            self._take(change)
        self.moves = find_moves(layout, self.addresses, self.added.values())
        if self.addresses or self.added:
            self._follow()
            self.refusals += [*self._misplaced_slots(), *self._split_objects(), *self._shared_paths()]
            in_use = with_ancestors(address.position for _, address in self.final_addresses())
            lost = (layout.places[path] for path, address in self.addresses.items() if address is None)
            deleted = with_ancestors(place.address.position for place in lost if not place.slot)
            arrivals = (self.addresses.get(c.origin or "") or self._address_taken(c) for c in changes)
            filled = (address.position for address in arrivals if address)
            self.warnings += gap_warnings(layout, self.moves, in_use, deleted, filled)
            self.warnings += self._listed_weight_warnings()
        self.warnings += [*self._optimizer_warnings(), *self._slot_shape_warnings()]
        self.changes = [self._with_notes(change) for change in self._changes.values()]

    def _address_taken(self, change: Change) -> Address | None:
        """Where a change puts a tensor that has moved in place of another."""
        place = self.layout.places.get(change.path)
        return place.address if place and change.moved_from else None

    def _take(self, change: Change) -> None:
        if change.op == "modified":
            return
        try:
            address = None if change.op == "deleted" else self.layout.naming.address(change.path)
        except InvalidName as error:
            self.refusals.append(str(error))
            return
        if change.origin in self.layout.places:
            self.addresses[change.origin] = address
        elif change.origin is None and address:
            self.added[change.path] = address
        elif address and self.layout.graph.self_saving:
            self.refusals.append(
                Message(
                    change.origin,
                    "its key is chosen by the program's own saver, not by the object graph",
                    phrase("Move it back, or rename it with: `mount --raw`"),
                )
            )
        elif attribute := self.layout.claims.get(self.layout.untracked.get(change.origin or "", "")):
            self.dropped_keys.add(attribute.key)

    def _follow(self) -> None:
        places = self.layout.places
        addresses = (address for _, address in self.final_addresses())
        if not self.moves.removed and all(address.optimizer is None for address in addresses):
            return
        variables = {
            places[path].address.position: address if address and _is_variable(address) else None
            for path, address in self.addresses.items()
            if _is_variable(places[path].address)
        }
        averages = []
        for path, place in places.items():
            address = self.addresses.get(path, place.address)
            if address is None:
                continue
            owner = address.position if address.optimizer is None else address.optimizer
            if (optimizer := self.moves.removed_above(owner)) is not None:
                self._delete(path, f"goes with {self._path(optimizer)}")
                if self.layout.role(path) == "ema":
                    averages.append(path)
            elif address.optimizer is not None:
                if address.position == place.address.position and variables.get(address.position, address) is None:
                    self._delete(path, f"goes with {self._path(address.position)}")
                elif (followed := self._followed(address, variables)) != address:
                    self.addresses[path] = followed
                    self._move(path, followed)
        for path, address in list(self.added.items()):
            if address.optimizer is not None and (followed := self._followed(address, variables)) != address:
                self.added[path] = followed
                self._move(path, followed)
        if averages:
            self.warnings.append(
                f"{counted(len(averages), 'moving average')} cannot be restored without the optimizer, and will go "
                f"with it: {some(averages)}. To keep them, copy them over the weights or to new names"
            )

    def _followed(self, slot: Address, variables: Mapping[Position, Address | None]) -> Address:
        variable = variables.get(slot.position) or slot
        return slot._replace(position=variable.position, optimizer=self.moves.follow(slot.optimizer or ()))

    def _delete(self, path: str, note: str) -> None:
        self.addresses[path] = None
        self._changes[path] = Change("deleted", path, path, None, (note,))

    def _move(self, path: str, address: Address) -> None:
        change = self._changes.get(path) or Change("renamed", path, path, self._tensors[path])
        self._changes[path] = replace(
            change,
            op="added" if change.origin is None else "renamed",
            path=self.layout.naming.path_at(address),
            notes=(*change.notes, "follows its variable and its optimizer"),
        )
        if self._changes[path].path == path and change.origin is not None:  # moved away, and now brought back
            del self.addresses[path]
            self._changes[path] = replace(change, op="modified", path=path)
            if change.value is self._tensors[path]:
                del self._changes[path]

    def final_addresses(self) -> Iterator[tuple[str, Address]]:
        """Every tensor that the graph will have, under its old path if it has one."""
        for path, place in self.layout.places.items():
            if address := self.addresses.get(path, place.address):
                yield path, address
        yield from self.added.items()

    def _misplaced_slots(self) -> Iterator[str]:
        slots = [(path, address) for path, address in self.final_addresses() if address.optimizer is not None]
        variables = (
            {address.position for _, address in self.final_addresses() if _is_variable(address)} if slots else ()
        )
        for path, address in slots:
            assert address.optimizer is not None
            shown = self._changes[path].path if path in self._changes else path
            owner = self.layout.nodes.get(address.optimizer)
            if address.position not in variables:
                yield Message(
                    shown, f"a slot of {self._path(address.position)}, which is no variable", "Move or remove it"
                )
            elif self.moves.removed_above(address.optimizer) is not None:
                yield Message(shown, "its optimizer is being removed", f"Move it out of {SLOTS}, or remove it")
            elif owner is not None and owner not in self.layout.graph.optimizers:
                yield Message(
                    shown, f"{self._path(address.optimizer)} is no optimizer", f"Use VARIABLE/{SLOTS}/OPTIMIZER/SLOT"
                )

    def _split_objects(self) -> Iterator[str]:
        """A lookup table's keys and values are one attribute in the graph."""
        groups: dict[str, list[str]] = {}
        for path, place in self.layout.places.items():
            if place.address.attribute != VARIABLE:
                groups.setdefault(place.attribute.key, []).append(path)
        for key, paths in groups.items():
            old = [self.layout.places[path] for path in paths]
            new = [self.addresses.get(path, place.address) for path, place in zip(paths, old, strict=True)]
            if not any(new) or (len(old) == 1 and old[0].key == key):
                continue
            position = new[0].position if new[0] else ()
            if new != [Address(position, place.address.attribute) for place in old]:
                owner = self._path(old[0].address.position)
                yield Message(
                    some(paths), "restore needs these together, as they are named", f"Move or remove all of {owner}"
                )

    def _shared_paths(self) -> Iterator[str]:
        seen = set()
        for change in self._changes.values():
            if change.op in ("added", "renamed") and (change.path in seen or change.path in self._tensors):
                yield Message(
                    change.path, "a slot that follows its variable would land on this one", "Remove one of them"
                )
            seen.add(change.path)

    @property
    def reorders_weights(self) -> bool:
        """Whether the list of the model's variables, which newer optimizers go by, may come out otherwise."""
        return bool(self._weight_changes(("added", "renamed", "deleted")))

    def _weight_changes(self, ops: Sequence[str]) -> list[Change]:
        found = []
        for path, change in self._changes.items():
            if change.op not in ops:
                continue
            address = self.layout.places[path].address if path in self.addresses else self.added.get(path)
            if address and _is_variable(address) and self.layout.role(path) is None:
                found.append(change)
        return found

    def _listed_weight_warnings(self) -> Iterator[str]:
        """Warnings about weights that the graph reaches only through an optimizer's list."""
        if not self.layout.graph.optimizers:
            return
        listed = [path for path in self.layout.places if self.layout.role(path) == "weight"]
        kept = {change.value.key for change in self._changes.values() if change.value}
        deleted = (path for path in listed if self.addresses.get(path, True) is None)
        if lost := [path for path in deleted if self._tensors[path].key not in kept]:
            yield f"these are trained weights that only the optimizer leads to, and have no other copy: {some(lost)}"
        if listed and self.addresses.keys().isdisjoint(listed) and self._weight_changes(("added", "deleted")):
            yield (
                f"these weights restore only by their place among the trainable variables: {some(listed)}. "
                "Rename them to their new numbers, and use strip: removing the optimizer's directory would lose them"
            )

    def _optimizer_warnings(self) -> Iterator[str]:
        graph, layout = self.layout.graph, self.layout
        if not (graph.optimizers and (self._weight_changes(("added", "deleted")) or self._reshaped())):
            return
        for position, node in layout.nodes.items():
            goes_by_order = node in graph.optimizers and STATE_LIST in graph.children[node]
            stays = node in graph.model_routes and self.moves.removed_above(position) is None
            if goes_by_order and stays and not self._state_has_followed(self._path(position)):
                yield (
                    f"{self._path(position)} keeps its state by the order and shapes of the old variables. "
                    "If those of its model have changed, remove it too, or let layers or resize make the change"
                )

    def _state_has_followed(self, optimizer: str) -> bool:
        """Whether the optimizer gains and loses tensors of just those shapes that the model does."""
        weights, state = Counter[Shape](), Counter[Shape]()
        for path, change in self._changes.items():
            if is_within(path, optimizer) or self.layout.role(path) is None:
                counts = state if is_within(path, optimizer) else weights
                counts.update([change.value.shape] if change.value else [])
                counts.subtract([self._tensors[path].shape] if change.origin else [])
        has_changed = any(is_within(path, optimizer) for path in self._changes)
        return has_changed and ((+weights).keys(), (-weights).keys()) == ((+state).keys(), (-state).keys())

    def _reshaped(self) -> dict[Position, str]:
        """The variables, by new position, whose shape changes."""
        found = {}
        for path, change in self._changes.items():
            place = self.layout.places.get(path)
            if place and change.value and change.value.shape != self._tensors[path].shape:
                address = self.addresses.get(path) or place.address
                if _is_variable(address) and self.layout.role(path) is None:
                    found[address.position] = path
        return found

    def _slot_shape_warnings(self) -> Iterator[str]:
        reshaped, stale = self._reshaped(), []
        for path, address in self.final_addresses() if reshaped else ():
            if address.optimizer is not None and (variable := reshaped.get(address.position)):
                change = self._changes.get(path)
                value = change.value if change else self._tensors[path]
                if value and value.shape == self._tensors[variable].shape:
                    stale.append(change.path if change else path)
        if stale:
            yield f"these slots keep their variable's old shape and will not restore. Replace or remove: {some(stale)}"

    def _with_notes(self, change: Change) -> Change:
        if place := self.layout.places.get(change.origin or ""):
            return with_ties(self.layout, self.moves, change, place)
        if change.origin and change.value and not self.layout.graph.self_saving and self.layout.graph.attributes:
            return _with_note(change, "not in the object graph, so restore ignores it")
        return change

    def _path(self, position: Position) -> str:
        return _path(self.layout, position)


def with_ties(layout: Layout, moves: Moves, change: Change, place: Place) -> Change:
    """With a note of where else the model has the variable at `place`."""
    if place.slot or place.attribute.node not in layout.graph.shared:
        return change
    tied = layout.other_positions(place.address.position, place.attribute.node)
    if not (others := [_path(layout, moves.follow(other)) for other in tied]):
        return change
    return _with_note(change, f"{'still ' if change.op == 'renamed' else ''}the same variable as {some(others)}")


def _with_note(change: Change, note: str) -> Change:
    return change if note in change.notes else replace(change, notes=(*change.notes, note))


def _path(layout: Layout, position: Position) -> str:
    return layout.naming.path_at(Address(position)) if position else "the root object"


def _is_variable(address: Address) -> bool:
    return address.attribute == VARIABLE and address.optimizer is None
