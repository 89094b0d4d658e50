"""Warnings about the positions in a model that are left with no tensor."""

from collections.abc import Collection, Iterable, Iterator

from ckptfs.formats.tensorflow.objects.layout import Layout, missing_ancestors
from ckptfs.formats.tensorflow.objects.moves import Moves, with_ancestors
from ckptfs.formats.tensorflow.objects.names import Address, Position
from ckptfs.regexes import lazy_regex
from ckptfs.text import some

# An item of a list, or a layer of a tf_keras model.
_NUMBERED = lazy_regex(r"(layer_with_weights-|)([0-9]{1,9})")
# Through these Keras reaches its layers again, which is not sharing.
_BOOKKEEPING = lazy_regex(r"_.*|keras_api")


def gap_warnings(
    layout: Layout,
    moves: Moves,
    in_use: Collection[Position],
    deleted: Collection[Position],
    filled: Iterable[Position],
) -> Iterator[str]:
    """`in_use` has the positions with a tensor at or under them afterwards, `deleted` those that lose one, and
    `filled` those that one moves to.
    """

    def named(positions: Iterable[Position]) -> str:
        return some(layout.naming.path_at(Address(position)) for position in positions)

    graph = layout.graph
    vacated = [
        position
        for position, node in layout.nodes.items()
        if position not in in_use and node in graph.model_routes and layout.nodes[position[:-1]] not in graph.optimizers
    ]
    gone = (position for position in vacated if position in deleted and position not in moves.destinations)
    if sharers := [other for position in gone for other in _sharers(layout, moves, in_use, position)]:
        yield (
            f"these share what is deleted, and lose it too: {named(sharers)}. "
            "To keep one, undo, and move the tensors there first"
        )
    if gaps := _gaps(vacated, in_use, filled):
        yield (
            f"the items after {named(gaps)} keep their numbers. If the program's list closes up, rename them to "
            "match, or they restore into the wrong objects"
        )


def _sharers(layout: Layout, moves: Moves, in_use: Collection[Position], position: Position) -> Iterator[Position]:
    """The other ways to the object at `position`, from objects that stay."""
    for other in layout.other_positions(position, layout.nodes[position]):
        hidden = missing_ancestors(other, layout.nodes)
        if not hidden or other[:-1] == position[:-1] or moves.follow(other) in in_use:
            continue
        is_bookkeeping = any(_BOOKKEEPING.fullmatch(step[-1]) for step in hidden[:-1])
        if not is_bookkeeping and moves.follow(hidden[0][:-1]) in in_use:
            yield moves.follow(other)


def _gaps(vacated: Iterable[Position], in_use: Collection[Position], filled: Iterable[Position]) -> list[Position]:
    """The vacated items that have others after them, none of which was renumbered."""
    # A list that is vacated as a whole has no gap.
    if not (items := list(_numbered(position for position in vacated if position[:-1] in in_use))):
        return []
    last, last_filled = _last_numbers(in_use), _last_numbers(with_ancestors(filled))
    return [
        position for position, series, number in items if last_filled.get(series, 0) <= number < last.get(series, 0)
    ]


def is_numbered(name: str) -> bool:
    """Whether an edge of this name leads to one of a series, in which it can leave a gap."""
    return _NUMBERED.fullmatch(name) is not None


def _last_numbers(positions: Iterable[Position]) -> dict[tuple[Position, str], int]:
    return {series: number for _, series, number in sorted(_numbered(positions), key=lambda item: item[2])}


def _numbered(positions: Iterable[Position]) -> Iterator[tuple[Position, tuple[Position, str], int]]:
    for position in positions:
        if position and (match := _NUMBERED.fullmatch(position[-1])):
            yield position, (position[:-1], match[1]), int(match[2])
