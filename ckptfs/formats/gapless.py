"""Laying out a file that allows no gaps between tensors, so that it can share blocks with the file that they come from.

An old tensor is shared if it keeps its place within a block. The header's length can see to that for one stretch of
tensors. After a deletion or a resize the next stretch is out of step, and only other tensors can fill the difference.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptfs.storage import File, Source
from ckptfs.storage.reflinks import WORTH_SHARING, block_size
from ckptfs.tensors.ranges import Range


class Start(NamedTuple):
    """Where the data should start: `offset` bytes into a block."""

    offset: int
    block: int
    # How many bytes then keep their place.
    kept: int


class _Piece(NamedTuple):
    # Its number among the caller's sources.
    number: int
    size: int
    # Where it lies now, if that is a file whose blocks can be shared.
    file: File | None
    start: int


def best_start(sources: Sequence[Source], unit: int) -> Start | None:
    """For `sources` in this order, from a multiple of `unit` on. None if too little can be shared."""
    block, pieces = _pieces(sources)
    return _best_start(pieces, block, unit)


def best_order(sources: Sequence[Source], widths: Sequence[int], unit: int) -> tuple[Sequence[int], Start | None]:
    """The order, as indices, that shares most and starts each source at a multiple of its width, and its `best_start`.

    Widths are factors of `unit`. The given order must be aligned, and is kept unless another is clearly better.
    """
    block, pieces = _pieces(sources)
    if not pieces:
        return range(len(sources)), None
    best, start = pieces, _best_start(pieces, block, unit)
    to_beat = WORTH_SHARING + (start.kept if start else 0)
    for order in _orders(pieces, block, unit) if to_beat <= _size([piece for piece in pieces if piece.file]) else ():
        if (found := _best_start(order, block, unit)) and found.kept >= to_beat and _is_aligned(order, widths):
            best, start, to_beat = order, found, WORTH_SHARING + found.kept
    return [piece.number for piece in best], start


def _pieces(sources: Sequence[Source]) -> tuple[int, list[_Piece]]:
    """The size of a block, and a piece for each source. There are none if no source can be shared."""
    # Not by `extent`: that changes once a checksum has been verified, and a layout must come out the same every time.
    wholes = {source.source for source in sources if isinstance(source, Range)}
    files: dict[Source, File] = {whole: whole for whole in wholes if isinstance(whole, File) and block_size(whole)}
    if not files:
        return 0, []
    pieces = []
    for number, source in enumerate(sources):
        file, start = (files.get(source.source), source.start) if isinstance(source, Range) else (None, 0)
        pieces.append(_Piece(number, source.size, file, start))
    return max(map(block_size, files.values())), pieces


def _best_start(order: Sequence[_Piece], block: int, unit: int) -> Start | None:
    votes, position = Counter[int](), 0
    for piece in order:
        if piece.file and not (piece.start - position) % unit:
            votes[(piece.start - position) % block] += piece.size
        position += piece.size
    return next((Start(offset, block, kept) for offset, kept in votes.most_common(1) if kept >= WORTH_SHARING), None)


def _is_aligned(order: Sequence[_Piece], widths: Sequence[int]) -> bool:
    position = 0
    for piece in order:
        if position % max(widths[piece.number], 1) and piece.size:
            return False
        position += piece.size
    return True


def _size(pieces: Sequence[_Piece]) -> int:
    return sum(piece.size for piece in pieces)


def _orders(pieces: Sequence[_Piece], block: int, unit: int) -> Iterator[list[_Piece]]:
    """Orders worth trying: with old neighbours kept together, and with the small tensors free to fill differences."""
    old = sorted((piece for piece in pieces if piece.file), key=lambda p: (p.file and p.file.path, p.start))
    neighbours: list[list[_Piece]] = []
    for piece in old:
        last = neighbours[-1][-1] if neighbours else None
        if last is None or last.file is not piece.file or last.start + last.size != piece.start:
            neighbours.append([])
        neighbours[-1].append(piece)
    for candidates in (neighbours, [[piece] for piece in old]):
        if stretches := [stretch for stretch in candidates if _size(stretch) >= WORTH_SHARING]:
            for start in dict.fromkeys(
                stretch[0].start % block for stretch in (stretches[0], max(stretches, key=_size))
            ):
                yield _chained(pieces, stretches, start, block, unit)


def _chained(pieces: Sequence[_Piece], stretches: list[list[_Piece]], at: int, block: int, unit: int) -> list[_Piece]:
    """From the place `at` in a block on, a stretch that belongs there, or else fillers that lead to one."""
    # By place, with the next to go last. Those of whole blocks go first, since they end where they began.
    waiting: dict[int, list[list[_Piece]]] = defaultdict(list)
    for stretch in sorted(stretches, key=lambda stretch: _size(stretch) % block > 0)[::-1]:
        waiting[stretch[0].start % block].append(stretch)
    fixed = {piece.number for stretch in stretches for piece in stretch}
    fillers: dict[int, list[_Piece]] = defaultdict(list)
    for piece in pieces:
        if piece.number not in fixed and piece.size % block and not piece.size % unit:
            fillers[piece.size % block].append(piece)
    chain: list[_Piece] = []
    while waiting:
        if at in waiting:
            following = waiting[at].pop()
            if not waiting[at]:
                del waiting[at]
        elif not (following := _take_fillers(fillers, at, sum(1 << place for place in waiting), block)):
            break
        chain += following
        at = (at + _size(following)) % block
    placed = {piece.number for piece in chain}
    rest = [piece for piece in pieces if piece.number not in placed]
    # In front, the header's length makes up for them. Those that would misalign what follows go last.
    return [*(p for p in rest if not p.size % unit), *chain, *(p for p in rest if p.size % unit)]


def _take_fillers(fillers: dict[int, list[_Piece]], at: int, goals: int, block: int) -> list[_Piece]:
    """Remove and return some whose sizes lead from `at` to one of `goals`. Sets of places are the bits of a number."""
    reached, steps = 1 << at, []
    for size, alike in fillers.items():
        for _ in alike:
            further = reached | (reached << size | reached >> (block - size)) & ((1 << block) - 1)
            if further == reached or reached & goals:
                break
            steps.append((size, reached))
            reached = further
    place, taken = (reached & goals).bit_length() - 1, []
    for size, before in reversed(steps) if place >= 0 else ():
        if not before >> place & 1:
            place = (place - size) % block
            taken.append(fillers[size].pop())
    return taken
