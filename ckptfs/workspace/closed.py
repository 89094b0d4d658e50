"""What a workspace has in place of a checkpoint whose index it has let go of after a commit."""

from collections.abc import Sequence

from ckptfs.errors import Stale
from ckptfs.formats.interface import Checkpoint, Location, Review
from ckptfs.formats.publication import Publication
from ckptfs.messages import Message, phrase
from ckptfs.tensors.changes import Change


class ClosedCheckpoint(Checkpoint):
    """It has no tensors, and cannot be written."""

    def __init__(self, old: Checkpoint) -> None:
        self.location, self.kind, self.naming, self.tensors = old.location, old.kind, old.naming, {}
        self.files, self.fingerprint = old.files[:1], old.fingerprint
        self.reason = Message(
            old.location.name, "was committed, but could not be opened again", phrase("Try again with: `commit`")
        )

    def is_current(self) -> bool:
        return False

    def review(self, changes: Sequence[Change]) -> Review:
        raise Stale(self.reason)

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        raise Stale(self.reason)
