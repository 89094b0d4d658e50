"""Directories, derived from the names of files. A directory lasts as long as something is in it.

An empty one is kept by a marker: a file with an empty name, `dir/`.
"""

from collections.abc import Iterable, Iterator

from ckptfs.tensors.paths import join


def is_marker(name: str) -> bool:
    return name.endswith("/")


class Tree:
    def __init__(self, files: Iterable[str]) -> None:
        self._children: dict[str, dict[str, None]] = {"": {}}
        for name in files:
            self.add(name)

    def is_directory(self, name: str) -> bool:
        return name in self._children

    def children(self, directory: str) -> list[str]:
        return [name for name in self._children[directory] if name]

    def is_empty(self, directory: str) -> bool:
        return not any(self._children[directory])

    def files_under(self, directory: str) -> Iterator[str]:
        """Markers too."""
        waiting = [directory]
        while waiting:
            scope = waiting.pop()
            for child in self._children[scope]:
                name = join(scope, child) if child else scope + "/"
                if name in self._children:
                    waiting.append(name)
                else:
                    yield name

    def add(self, name: str) -> None:
        while True:
            directory, _, child = name.rpartition("/")
            if (siblings := self._children.get(directory)) is not None:
                siblings[child] = None
                return
            self._children[directory], name = {child: None}, directory

    def remove(self, name: str) -> None:
        while name not in self._children:
            directory, _, child = name.rpartition("/")
            siblings = self._children.get(directory)
            if siblings is None:
                return
            siblings.pop(child, None)
            if siblings or not directory:
                return
            del self._children[directory]
            name = directory
