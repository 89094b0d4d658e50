"""`.ckptfs/preview/` and `.ckptfs/as/FORMAT/`: the staged model as a checkpoint, in versions.

The kernel has one size and one set of pages for a file, shared by all who opened it. So a version cannot give way to
the next under its name. After an edit its directory is renamed, through the kernel, to an unlisted name such as
`preview@7`. What is open or mapped goes with it, and the next lookup makes a new version. A rename, unlike a link to
the latest version, leaves `cp -r` a directory to copy.
"""

import gc
import itertools
import stat
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from ckptfs.errors import CkptfsError
from ckptfs.operations.view_formats import VIEW_FORMATS
from ckptfs.tensors.paths import CONTROL_DIRECTORY, join
from ckptfs.vfs.interface import DIRECTORY, Attributes, Filesystem, Handle, Kernel, no_such_file
from ckptfs.vfs.runner import Runner
from ckptfs.workspace import Workspace

if TYPE_CHECKING:
    from ckptfs.vfs.view import Loads, View

PREVIEW, AS = "preview", "as"
# Each view's directory under the control directory, and its format.
_FORMATS = {PREVIEW: None} | {f"{AS}/{name}": name for name in VIEW_FORMATS}
_RELEASE_SECONDS = 0.1


def view_directory(format_name: str | None) -> str:
    """Relative to the control directory."""
    return PREVIEW if format_name is None else f"{AS}/{format_name}"


def is_in_views(name: str) -> bool:
    """`name` is relative to the control directory."""
    return name.partition("/")[0].partition("@")[0] in (PREVIEW, AS)


@dataclass(eq=False)
class _Version:
    view: "View"
    # What it was made from, as `Views._state` gives it.
    state: tuple[object, ...]
    directory: str
    handles: int = 0


class Views(Filesystem):
    """Names are relative to the control directory."""

    def __init__(self, workspace: Workspace, runner: Runner, kernel: Kernel, at_root: str | None = None) -> None:
        """`at_root` is the directory of a view that the mount also shows as its root."""
        self._workspace, self._runner, self._kernel, self._at_root = workspace, runner, kernel, at_root
        # By directory: the latest of each view that has been looked into, and the older ones that are in use.
        self._versions: dict[str, _Version] = {}
        # The renames that we have asked the kernel for.
        self._moves: dict[str, str] = {}
        self._numbers = itertools.count(1)
        self._lock, self._refreshing = threading.Lock(), threading.Lock()
        self._loads: Loads | None = None

    def attributes(self, name: str) -> Attributes:
        if name == AS or name in _FORMATS:
            return Attributes(DIRECTORY & ~0o200, 0, self._workspace.stage.changed_ns)
        version, inner = self._route(name)
        return version.view.attributes(inner)

    def listing(self, name: str) -> Mapping[str, int]:
        if name == AS:
            return dict.fromkeys(VIEW_FORMATS, stat.S_IFDIR)
        version, inner = self._route(name)
        return version.view.listing(inner)

    def open(self, name: str, flags: int) -> Handle:
        from ckptfs.vfs.view import Reader

        version, inner = self._route(name)
        file = version.view.open(inner, flags)
        assert self._loads
        self._loads.admit(self._kernel.lineage(), version.directory.partition("@")[0], version.view, inner)
        with self._lock:
            version.handles += 1
        handle = Reader(file, partial(self._released, version))
        handle.keep_cache = True
        return handle

    def _route(self, name: str) -> tuple[_Version, str]:
        parts = name.split("/")
        depth = 2 if parts[0] == AS else 1
        directory, inner = "/".join(parts[:depth]), "/".join(parts[depth:])
        if version := self._versions.get(directory):
            return version, inner
        if directory not in _FORMATS:
            raise no_such_file(name)
        return self._make(directory), inner

    def _state(self) -> tuple[object, ...]:
        stage = self._workspace.stage
        with stage.lock:
            return self._workspace.checkpoint, stage.changed_ns, stage.frozen, len(stage.edited_names())

    def _make(self, directory: str) -> _Version:
        from ckptfs.operations.views import ViewFiles
        from ckptfs.vfs.view import Loads, View

        # No edit can then slip in between the fork and `refresh` knowing of it.
        with self._runner.between_edits() as fork:
            if directory not in self._versions:
                self._loads = self._loads or Loads()
                files = ViewFiles(fork, _FORMATS[directory], self._workspace.directory)
                view = View(files, lambda name: self._invalidate(directory, [name]))
                with self._lock:
                    self._versions[directory] = _Version(view, self._state(), directory)
            return self._versions[directory]

    def _invalidate(self, directory: str, names: list[str]) -> None:
        paths = [join(CONTROL_DIRECTORY, join(directory, name)) for name in names]
        self._kernel.invalidate(paths + names if directory == self._at_root else paths, ())

    def refresh(self) -> None:
        """Set aside the versions that edits have outdated. Call it before an edit returns, with no lock held."""
        if not self._versions or self._at_root:
            return
        with self._refreshing:
            state = self._state()
            with self._lock:
                latest = (self._versions.keys() & _FORMATS.keys()) - self._moves.keys()
                moves = {old: f"{old}@{next(self._numbers)}" for old in latest if self._versions[old].state != state}
                self._moves |= moves
            paths = {join(CONTROL_DIRECTORY, old): join(CONTROL_DIRECTORY, new) for old, new in moves.items()}
            if moves and self._kernel.move(paths):
                for old, new in moves.items():
                    if self._moves.get(old) == new:  # no kernel made the call
                        self.rename(old, new)
                        self._invalidate(old, list(self._versions[new].view.files.outputs))
        if moves:
            self._free_unused()

    def rename(self, old: str, new: str, exchange: bool = False) -> None:
        with self._lock:
            if self._moves.get(old) != new:
                raise self.read_only(old)
            del self._moves[old]
            self._versions[new] = self._versions.pop(old)
            self._versions[new].directory = new

    def _released(self, version: _Version) -> None:
        with self._lock:
            version.handles -= 1
            is_unused = not version.handles and version.directory not in _FORMATS
        if is_unused:
            # By then the handle, which still refers to it, is gone.
            timer = threading.Timer(_RELEASE_SECONDS, self._free_unused)
            timer.daemon = True
            timer.start()

    def _free_unused(self) -> None:
        """Give back the pages of the old versions that nobody has open, and the files that only they needed."""
        with self._lock:
            unused = [name for name, old in self._versions.items() if name not in _FORMATS and not old.handles]
            was_committed = any(self._versions[name].state[0] is not self._workspace.checkpoint for name in unused)
            files = {name: list(self._versions.pop(name).view.files.outputs) for name in unused}
        for directory, names in files.items():
            self._invalidate(directory, names)
        if was_committed:
            gc.collect()  # a parsed index may have cycles
        if files:
            with suppress(CkptfsError, OSError):  # the mount may have ended, which does the same
                self._workspace.stage.collect_garbage()
