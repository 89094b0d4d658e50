"""A mounted checkpoint: the staged tree, with the control directory unlisted at its root."""

import errno
from collections.abc import Mapping

from ckptfs.errors import StorageError
from ckptfs.tensors.paths import CONTROL_DIRECTORY, join
from ckptfs.text import without_secrets
from ckptfs.vfs.control import ControlDirectory
from ckptfs.vfs.interface import Attributes, Filesystem, Handle, Kernel
from ckptfs.vfs.name_links import NameLinks
from ckptfs.vfs.runner import Runner
from ckptfs.vfs.sides import SIDE_DIRECTORIES, SideDirectories
from ckptfs.vfs.staged import StagedTree
from ckptfs.vfs.views import Views, is_in_views, view_directory
from ckptfs.workspace import Workspace


class MountedCheckpoint(Filesystem):
    reports_lost_names = True

    def __init__(
        self,
        workspace: Workspace,
        kernel: Kernel | None = None,
        mount_point: str | None = None,
        view_format: str | None = None,
    ) -> None:
        """With `view_format`, the root shows that view and not the tree. The stage must then forbid edits."""
        kernel = kernel or Kernel()
        self._tree = StagedTree(workspace, kernel)
        self._sides = SideDirectories(self._tree)
        self.runner = Runner(self._tree, mount_point)
        self.runner.after_edits.append(self._sides.after_command)
        self._control = ControlDirectory(self.runner, kernel, NameLinks(workspace))
        self._root_view = view_directory(view_format) if view_format else None
        self._views = Views(workspace, self.runner, kernel, self._root_view)
        self.runner.after_commands.append(self._views.refresh)

    def _route(self, name: str) -> tuple[Filesystem, str]:
        first, _, rest = name.partition("/")
        if first == CONTROL_DIRECTORY and rest.partition("/")[0] in SIDE_DIRECTORIES:
            return self._sides, rest
        if first == CONTROL_DIRECTORY and is_in_views(rest):
            return self._views, rest
        if first != CONTROL_DIRECTORY and self._root_view:
            return self._views, join(self._root_view, name)
        return (self._control, rest) if first == CONTROL_DIRECTORY else (self._tree, name)

    def attributes(self, name: str) -> Attributes:
        part, name = self._route(name)
        return part.attributes(name)

    def listing(self, name: str) -> Mapping[str, int]:
        part, name = self._route(name)
        return part.listing(name)

    def extended_attributes(self, name: str) -> Mapping[str, str]:
        part, name = self._route(name)
        return part.extended_attributes(name)

    def read_link(self, name: str) -> str:
        part, name = self._route(name)
        return part.read_link(name)

    def open(self, name: str, flags: int) -> Handle:
        part, name = self._route(name)
        return part.open(name, flags)

    def create(self, name: str, flags: int) -> Handle:
        part, name = self._route(name)
        return part.create(name, flags)

    def truncate(self, name: str, size: int) -> None:
        part, name = self._route(name)
        part.truncate(name, size)

    def unlink(self, name: str) -> None:
        part, name = self._editable(name)
        part.unlink(name)

    def make_directory(self, name: str) -> None:
        part, name = self._editable(name)
        part.make_directory(name)

    def remove_directory(self, name: str) -> None:
        part, name = self._editable(name)
        part.remove_directory(name)

    def rename(self, old: str, new: str, exchange: bool = False) -> None:
        (other, new), (part, old) = self._editable(new), self._editable(old)
        if part is not other and part is self._views:
            raise self.read_only(old)
        if part is not other or (part is self._sides and old.partition("/")[0] != new.partition("/")[0]):
            raise StorageError(old, "can get there only as a copy, which mv then makes", errno=errno.EXDEV)
        if part is self._views:
            return part.rename(old, new)
        try:
            part.rename(old, new, exchange)
        finally:
            self.after_writing()

    def after_writing(self) -> None:
        self._views.refresh()

    def sync(self) -> None:
        self._tree.sync()

    def note_refusal(self, call: str, error: Exception) -> None:
        self.runner.last_refusal = {"call": call, "reason": without_secrets(str(error))}

    def stage_open_files(self) -> None:
        """For the end of the mount, when no more flushes will come."""
        self._tree.gate.settle()
        for file in list(self._tree.open_files.by_name.values()):
            self._tree.open_files.flush(file)

    def _editable(self, name: str) -> tuple[Filesystem, str]:
        part, inner = self._route(name)
        if part is self._control or (part is self._sides and inner in SIDE_DIRECTORIES):
            raise self.read_only(name)
        return part, inner
