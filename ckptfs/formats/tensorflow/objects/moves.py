"""From changes to single tensors, which objects they amount to moving or removing.

A position that has tensors both before and after keeps its object. An object whose position is vacated goes, with
all its edges that are not shown, to the new position that got most of its tensors.
"""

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
        for missing in missing_ancestors(position, found):
            found[missing] = None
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
    destinations = _elect(layout, pairs, in_use | with_ancestors(averages) if averages else in_use)
    removed = {
        position: node
        for position in with_ancestors(deleted)
        if (node := layout.nodes[position]) in layout.graph.optimizers
        and position not in in_use
        and position not in destinations
    }
    return Moves(destinations, removed)


@dataclass(slots=True)
class _Votes:
    count: int = 0
    above: "_Votes | None" = None


def _elect(
    layout: Layout, pairs: Iterable[tuple[Position, Position]], in_use: Mapping[Position, None]
) -> dict[Position, Position]:
    # Each pair is one object's, and counts for the pair of its parents too if its own name stays.
    votes: dict[tuple[Position, Position], _Votes] = {}
    for old, new in pairs:
        below = None
        while old not in in_use and new not in layout.nodes:
            is_known = (old, new) in votes
            own = votes[old, new] if is_known else votes.setdefault((old, new), _Votes())
            if below:
                below.above = own
            else:
                own.count += 1
            if is_known or old[-1] != new[-1]:
                break
            old, new, below = old[:-1], new[:-1], own
    for pair in sorted(votes, key=lambda pair: -len(pair[0])):
        if (own := votes[pair]).above:
            own.above.count += own.count
    # An optimizer that has only slots is not in the tree, but its position is not free.
    taken = with_ancestors({place.address.optimizer or () for place in layout.places.values()})
    destinations = {}
    for old, new in sorted(votes, key=lambda pair: -votes[pair].count):
        if old not in destinations and new not in taken:
            destinations[old], taken[new] = new, None
    return destinations
