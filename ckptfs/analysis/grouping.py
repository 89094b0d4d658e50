"""Bringing together old and new paths that have something in common, without trying every pair."""

from collections.abc import Callable, Hashable, Iterable


def grouped(paths: Iterable[str], key: Callable[[str], Hashable]) -> dict[Hashable, list[str]]:
    """The paths by their keys. Those whose key is None are left out."""
    groups: dict[Hashable, list[str]] = {}
    for path in paths:
        groups.setdefault(key(path), []).append(path)
    groups.pop(None, None)
    return groups


def paired_groups(
    old: Iterable[str], new: Iterable[str], key: Callable[[str], Hashable]
) -> list[tuple[list[str], list[str]]]:
    """The old and the new paths of each key that both sides have."""
    targets = grouped(new, key)
    return [(sources, targets[shared]) for shared, sources in grouped(old, key).items() if shared in targets]
