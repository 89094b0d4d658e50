"""`.ckptfs/names/`: a symbolic link to each tensor's file, under the name that the program gave it."""

import stat
from collections.abc import Mapping
from contextlib import suppress

from ckptfs.errors import FormatError
from ckptfs.tensors.paths import SUFFIX, Naming, ancestors, encode, leaf, parent
from ckptfs.vfs.interface import DIRECTORY, Attributes, Filesystem, Handle, no_such_file
from ckptfs.workspace import Workspace
from ckptfs.workspace.names import Names


class NameLinks(Filesystem):
    """It follows the stage. A name that several tensors have gets no link."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._state: object = None
        self._links: dict[str, str] = {}
        self._directories: dict[str, dict[str, int]] = {}

    def _tree(self) -> tuple[dict[str, str], dict[str, dict[str, int]]]:
        workspace = self._workspace
        workspace.checkpoint.structure.names()  # slow the first time, so not under the lock
        with workspace.stage.lock:
            if self._state != (state := (workspace.checkpoint, workspace.stage.changed_ns)):
                self._state, self._links, self._directories = state, {}, {"": {}}
                for name, paths in Names(workspace.checkpoint, workspace.stage).by_name.items():
                    with suppress(FormatError):  # too long or too deep for a file
                        if len(paths) == 1:
                            self._add(Naming("/").path_of(name) + SUFFIX, paths[0] + SUFFIX)
            return self._links, self._directories

    def _add(self, link: str, file: str) -> None:
        self._links[link] = "../" * (link.count("/") + 2) + file
        for name in (link, *ancestors(link)):
            self._directories.setdefault(parent(name), {})[leaf(name)] = stat.S_IFLNK if name == link else stat.S_IFDIR

    def attributes(self, name: str) -> Attributes:
        changed = self._workspace.stage.changed_ns
        if not name or name in self._tree()[1]:
            return Attributes(DIRECTORY, 0, changed)
        return Attributes(stat.S_IFLNK | 0o777, len(encode(self.read_link(name))), changed)

    def listing(self, name: str) -> Mapping[str, int]:
        return self._tree()[1].get(name, {})

    def read_link(self, name: str) -> str:
        if (target := self._tree()[0].get(name)) is None:
            raise no_such_file(name)
        return target

    def open(self, name: str, flags: int) -> Handle:
        raise no_such_file(name)
