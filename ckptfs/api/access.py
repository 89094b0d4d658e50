"""What every call of the API goes through."""

import atexit
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ckptfs import storage
from ckptfs.errors import CkptfsError, StorageError, UsageError, reword_for_python
from ckptfs.messages import for_python
from ckptfs.stage.nodes import Nodes
from ckptfs.storage.local import closing_dropped_files
from ckptfs.workspace import Workspace
from ckptfs.workspace.selection import EXCLUDE, TRAINABLE

PathLike = str | os.PathLike[str]
Names = str | Iterable[str]


@contextmanager
def python_errors() -> Iterator[None]:
    """Every error is a CkptfsError, and its way out is an argument rather than a flag."""
    try:
        yield
    except OSError as error:
        raise StorageError.of(error) from None
    except CkptfsError as error:
        reword_for_python(error)
        raise


def on_disk(path: PathLike) -> str:
    """A file, checkpoint or URL, as a verb takes it."""
    name = storage.argument_of(os.fspath(path))
    if not name:
        raise UsageError("the path is empty", hint="Name a file or a checkpoint")
    return name if storage.is_remote(name) else os.path.join(os.getcwd(), name)


def listed(names: Names | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def chosen(role: Names | None, trainable: bool, exclude: Names | None = None) -> list[str]:
    """What a verb takes as its `roles`."""
    return [*listed(role), *[TRAINABLE] * bool(trainable), *(EXCLUDE + pattern for pattern in listed(exclude))]


class Access:
    """An open checkpoint, as its Checkpoint and its Scopes share it."""

    def __init__(self, workspace: Workspace) -> None:
        self.name = workspace.location.name
        self._workspace: Workspace | None = workspace
        # The staged state that was last written to another place.
        self.exported: Nodes = {}
        # How many guards are open.
        self.guards = 0
        _unclosed.add(self)

    @contextmanager
    def __call__(self) -> Iterator[Workspace]:
        if self._workspace is None:
            raise UsageError(self.name, "is closed", "Open it again")
        with python_errors():
            yield self._workspace

    def run(self, verb: str, /, **arguments: Any) -> Any:
        """What the command of that name prints with `--json`."""
        from ckptfs.commands.table import find_verb

        with self() as workspace, closing_dropped_files(workspace.files_in_use):
            return for_python(find_verb(verb).run(workspace, **arguments))

    def close(self, warn: bool = True) -> None:
        workspace, self._workspace = self._workspace, None
        if workspace is None:
            return
        with python_errors(), workspace, ExitStack() as at_the_end:
            for file in workspace.checkpoint.files:
                at_the_end.callback(file.close)
            is_lost = warn and self._has_unwritten_edits(workspace)
        if is_lost:
            self._warn_of_loss()

    def _has_unwritten_edits(self, workspace: Workspace) -> bool:
        return workspace.stage.copy_edits() != self.exported and workspace.has_edits()

    def _warn_of_loss(self) -> None:
        message = f"{self.name}: closed with edits that were written nowhere. Call commit() or discard() first"
        warnings.warn(message, stacklevel=4)

    def before_exit(self) -> None:
        """Do what needs Python whole. It stays open, since the program's own exit handlers may still use it."""
        import shutil  # noqa: F401  # for removing the stage, when nothing can be imported

        if self._workspace and self._has_unwritten_edits(self._workspace):
            self._warn_of_loss()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        try:
            self.close(warn=not is_exiting())
        except Exception:
            # Our modules may have been emptied by then. The next script that stages a value removes the stage.
            if not is_exiting():
                raise


_unclosed: "weakref.WeakSet[Access]" = weakref.WeakSet()


@atexit.register
def _before_exit() -> None:
    for access in list(_unclosed):
        access.before_exit()
