"""What every call of the API goes through."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ckptfs.errors import CkptfsError, StorageError, UsageError
from ckptfs.stage.history import Nodes
from ckptfs.workspace import Workspace

PathLike = str | os.PathLike[str]
Names = str | Iterable[str]

_FLAG = re.compile(r"(?<!\S)--(overwrite|keep-dtypes|new-dtypes)\b")


@contextmanager
def python_errors() -> Iterator[None]:
    """Every error is a CkptfsError, and its way out is an argument rather than a flag."""
    try:
        yield
    except OSError as error:
        raise StorageError.of(error) from None
    except CkptfsError as error:
        message = _FLAG.sub(lambda flag: flag[1].replace("-", "_") + "=True", str(error))
        error.args = (message.replace("commit --to PATH", "commit(to=PATH)"),)
        raise


def listed(names: Names | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


class Access:
    """An open checkpoint, as its Checkpoint and its Scopes share it."""

    def __init__(self, workspace: Workspace) -> None:
        self.name = workspace.location.name
        self._workspace: Workspace | None = workspace
        # The staged state that was last written to another place.
        self.exported: Nodes = {}
        # How many guards are open.
        self.guards = 0

    @contextmanager
    def __call__(self) -> Iterator[Workspace]:
        if self._workspace is None:
            raise UsageError(f"{self.name}: is closed. Open it again")
        with python_errors():
            yield self._workspace

    def close(self, warn: bool = True) -> None:
        workspace, self._workspace = self._workspace, None
        if workspace is None:
            return
        with python_errors(), workspace:
            is_lost = warn and workspace.stage.overlay != self.exported and workspace.has_edits()
        if is_lost:
            message = f"{self.name}: closed with edits that were written nowhere. Call commit() or discard() first"
            warnings.warn(message, stacklevel=3)

    def __del__(self) -> None:
        self.close()
