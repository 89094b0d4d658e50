"""From changes to single tensors, which objects they amount to moving or removing.

A position that has tensors both before and after keeps its object. An object whose position is vacated goes, with
all its edges that are not shown, to the new position that got most of its tensors.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ckptfs.formats.tensorflow.objects.layout import Layout, missing_ancestors
from ckptfs.formats.tensorflow.objects.names import Address, Position


@dataclass(frozen=True)
class Moves:
    # Where objects go.
    destinations: Mapping[Position, Position]
    # The optimizers that are no more, and where they were.
    removed: Mapping[Position, int]

    def follow(self, position: Position) -> Position:
        """The position that an object will have after the moves, even one that has no tensors."""
        for length in range(len(position), 0, -1):
            if destination := self.destinations.get(position[:length]):
                return destination + position[length:]
        return position

    def removed_above(self, position: Position) -> Position | None:
        """The removed optimizer that `position` is, or is in."""
        above = (position[:length] for length in range(len(position) + 1))
        return next((candidate for candidate in above if candidate in self.removed), None) if self.removed else None


def with_ancestors(positions: Iterable[Position]) -> dict[Position, None]:
    """The positions and all those above them, as an ordered set in which parents come first."""
    found: dict[Position, None] = {(): None}
    for position in positions:
        found.update(dict.fromkeys(missing_ancestors(position, found)))
    return found


def find_moves(layout: Layout, addresses: Mapping[str, Address | None], added: Iterable[Address]) -> Moves:
    """`addresses` has the new one of each tensor that is moved, and None for each that is deleted."""
    kept, averages, deleted, pairs = [address for address in added if address.optimizer is None], [], [], []
    for path, place in layout.places.items():
        address = addresses.get(path, place.address)
        if address is None or address.optimizer is not None:
            if address is None and not place.slot and layout.role(path) != "ema":
                deleted.append(place.address.position)
        elif path not in addresses and layout.role(path) == "ema":
            averages.append(address.position)
        else:
            kept.append(address)
            if path in addresses and not place.slot and address.attribute == place.address.attribute:
                pairs.append((place.address.position, address.position))
    in_use = with_ancestors(address.position for address in kept)
    destinations = _elect(layout, pairs, in_use | with_ancestors(averages))
    removed = {
        position: node
        for position in with_ancestors(deleted)
        if (node := layout.nodes[position]) in layout.graph.optimizers
        and position not in in_use
        and position not in destinations
    }
    return Moves(destinations, removed)


def _elect(
    layout: Layout, pairs: Iterable[tuple[Position, Position]], in_use: Mapping[Position, None]
) -> dict[Position, Position]:
    votes: Counter[tuple[Position, Position]] = Counter()
    for old, new in pairs:
        while old not in in_use and new not in layout.nodes:
            votes[old, new] += 1
            if old[-1] != new[-1]:
                break
            old, new = old[:-1], new[:-1]
    # An optimizer that has only slots is not in the tree, but its position is not free.
    taken = with_ancestors({place.address.optimizer or () for place in layout.places.values()})
    destinations = {}
    for (old, new), _ in votes.most_common():
        if old not in destinations and new not in taken:
            destinations[old], taken[new] = new, None
    return destinations
