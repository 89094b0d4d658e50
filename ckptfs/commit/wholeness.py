"""Whether ckptfs sees all of a checkpoint, what may be written if not, and what a copy of its tensors lacks."""

import os
from collections.abc import Mapping, Sequence

from ckptfs import storage
from ckptfs.commit.destination import is_conversion
from ckptfs.errors import Refused, Stale
from ckptfs.formats.discovery.pieces import piece_of, undone_by_masters
from ckptfs.formats.discovery.side_files import CONFIGURATIONS
from ckptfs.formats.interface import Checkpoint, Location
from ckptfs.messages import Message, phrase
from ckptfs.tensors.changes import Change
from ckptfs.text import some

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


def not_carried(
    checkpoint: Checkpoint,
    changes: Sequence[Change],
    target: Location,
    tensors_only: bool,
    has_side_files: bool = False,
) -> list[str]:
    """Warnings for a changed copy at `target`, which with `tensors_only` has another format or sharding."""
    parts = checkpoint.left_behind(None if is_conversion(checkpoint.location, target) else target)
    if not tensors_only:
        return _warnings(parts)
    source = checkpoint.location
    if not (has_side_files or storage.is_remote(source.directory) or storage.is_remote(target.directory)):
        files = (name for name in CONFIGURATIONS if os.path.isfile(source.path(name)))
        parts += [f"the {name} beside it" for name in files if not os.path.exists(target.path(name))]
    names = {path: path for path in checkpoint.tensors}
    for change in changes:
        if change.origin is not None and change.value is None:
            del names[change.origin]
        elif change.origin is not None:
            names[change.origin] = change.path
    return [*_warnings(parts), *untied(checkpoint.structure.ties(), names)]


def besides_tensors(checkpoint: Checkpoint) -> list[str]:
    """Warnings for when all its tensors are taken out of it."""
    return _warnings(checkpoint.left_behind(None))


def untied(ties: Sequence[Sequence[str]], names: Mapping[str, str]) -> list[str]:
    """A warning if several paths of one tie are copied. `names` has the new name of each path that is."""
    groups = ([names[path] for path in tie if path in names] for tie in ties)
    pairs = [" = ".join(group[:3]) + (" = ..." if len(group) > 3 else "") for group in groups if len(group) > 1]
    if not pairs:
        return []
    return [f"tied tensors become separate copies: {some(pairs)}"]


def _warnings(parts: Sequence[str]) -> list[str]:
    return [f"not carried over: {part}" for part in parts]
