"""What becomes of groups when tensors move or go. Groups carry attributes, which must go with their tensors."""

from collections.abc import Collection, Mapping

from ckptfs.formats.keras.hdf5 import Names
from ckptfs.tensors.paths import ancestors, join, leaf, parent, scopes_of


def regroup(names: Names, fates: Mapping[str, str | None], keys: Collection[str]) -> dict[str, str]:
    """The new key of each group or link that stays.

    `fates` has the new key of each old tensor, or None. `keys` are all that the new file has, added ones too.
    """
    needed = scopes_of(keys)
    destinations, taken = _destinations(fates), set(names.groups)
    places = {"": ""}
    for group in names.groups[1:]:
        if group in destinations:
            place = _place_of_filled(group, destinations[group], taken, needed)
        else:
            place = join(places[parent(group)], leaf(group)) if parent(group) in places else None
        if place is not None and place not in keys and (place == group or place not in taken):
            places[group] = place
            taken.add(place)
    for other in names.others:
        places[other] = join(places.get(parent(other), parent(other)), leaf(other))
    return places


def _destinations(fates: Mapping[str, str | None]) -> dict[str, set[str]]:
    """For each group that had tensors: the groups that are as far above those tensors now."""
    destinations: dict[str, set[str]] = {}
    for old, new in fates.items():
        for group in ancestors(old):
            found = destinations.setdefault(group, set())
            if new is not None:
                found.add(new := parent(new))
    return destinations


def _place_of_filled(group: str, destinations: set[str], taken: set[str], needed: set[str]) -> str | None:
    if len(destinations) == 1 and destinations.isdisjoint(taken):
        return next(iter(destinations))
    return group if group in needed else None
