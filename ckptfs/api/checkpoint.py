"""An open checkpoint."""

import os
import warnings

from ckptfs import formats
from ckptfs.api import editing, jobs, writing
from ckptfs.api.access import Access, PathLike, python_errors
from ckptfs.api.scope import Scope
from ckptfs.errors import UsageError
from ckptfs.formats.discovery.pieces import piece_of
from ckptfs.workspace import Workspace
from ckptfs.workspace.second_checkpoint import mounted_checkpoint


class Checkpoint(Scope):
    """A mutable mapping of path to read-only array. Edits go to a private stage, and `commit` writes them."""

    move = editing.move
    copy = editing.copy
    rename = editing.rename
    changes = editing.changes
    discard = editing.discard
    snapshot = editing.snapshot
    restore = editing.restore
    guard = editing.guard

    stats = jobs.stats
    plot = jobs.plot
    diff = jobs.diff
    check = jobs.check
    fit = jobs.fit
    strip = jobs.strip
    promote_ema = jobs.promote_ema
    cast = jobs.cast
    resize = jobs.resize
    graft = jobs.graft

    commit = writing.commit
    rollback = writing.rollback
    convert = writing.convert

    @property
    def path(self) -> str:
        """The absolute path of the checkpoint that was opened. For a directory of steps, that of the latest."""
        return self._access.name

    def close(self) -> None:
        """End the stage. Warns if it has edits that were written nowhere."""
        self._access.close()

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._access.close(warn=failure is None)


def open(path: PathLike, *, verify: bool = True) -> Checkpoint:
    """Open a checkpoint by its directory, its prefix or one of its files. Only its index is read."""
    with python_errors():
        path = os.fspath(path)
        if os.path.ismount(path) and (name := mounted_checkpoint(os.path.abspath(path))):
            raise UsageError(f"{path}: is a mount. Use np.load on its files, or open its checkpoint: {name}")
        location = formats.locate(path)
        if location.remark:
            warnings.warn(location.remark, stacklevel=2)
        checkpoint = Checkpoint(Access(workspace := Workspace(location, "private", verify)))
        if (piece := piece_of(workspace.checkpoint)) and piece.is_fragment:
            warnings.warn(piece.notice, stacklevel=2)
        return checkpoint
