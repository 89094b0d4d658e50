"""Whether what ckptfs sees of a checkpoint is all of it, and what may be written if it is not."""

from collections.abc import Sequence

from ckptfs.errors import Refused, Stale
from ckptfs.formats.discovery.pieces import piece_of, undone_by_masters
from ckptfs.formats.interface import Checkpoint
from ckptfs.messages import Message, phrase
from ckptfs.tensors.changes import Change

_SALVAGE = phrase("To write only what ckptfs shows to a new file, add `--allow-partial` to convert or to `commit --to`")


def notices(checkpoint: Checkpoint) -> list[str]:
    """What the checkpoint is a part of, and what in its files is unaccounted for."""
    piece = piece_of(checkpoint)
    return [*([piece.notice] if piece else []), *unaccounted_in(checkpoint)]


def unaccounted_in(checkpoint: Checkpoint) -> list[str]:
    try:
        return checkpoint.unaccounted()
    except Stale:  # it has been overwritten, which has a message of its own and also stops a commit
        return []


def refusals_in_place(checkpoint: Checkpoint, changes: Sequence[Change]) -> list[str]:
    piece = piece_of(checkpoint)
    return [
        *(piece.refusals(changes) if piece else ()),
        *undone_by_masters(checkpoint, changes),
        *(Message(what, hint=phrase("A rewrite would lose that. {}", _SALVAGE)) for what in unaccounted_in(checkpoint)),
    ]


def require_whole(checkpoint: Checkpoint, allow_partial: bool) -> list[str]:
    """For a copy of the checkpoint. Returns what to warn of: a shard is copied, but not as if it were the whole."""
    piece, unaccounted = piece_of(checkpoint), checkpoint.unaccounted()
    if not allow_partial:
        if piece and piece.is_fragment:
            raise Refused(piece.notice, hint=phrase("{}. {}", piece.way_out, _SALVAGE))
        if unaccounted:
            raise Refused(unaccounted[0], hint=phrase("A copy would lack that. {}", _SALVAGE))
    warnings = [f"{piece.notice}. The copy holds only this part"] if piece else []
    return warnings + [f"{what}. The copy lacks that" for what in unaccounted]
