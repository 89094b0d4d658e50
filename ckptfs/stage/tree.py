"""Directories, derived from the names of files. A directory lasts as long as something is in it.

An empty one is kept by a marker: a file with an empty name, `dir/`.
"""

import sys
from collections.abc import Iterable, Iterator


def is_marker(name: str) -> bool:
    return name.endswith("/")


class Tree:
    def __init__(self, files: Iterable[str]) -> None:
        # In a large model most directories have one child, such as `weight.npy`. Those get no dict.
        self._children: dict[str, dict[str, None] | str] = {"": {}}
        for name in files:
            self.add(name)

    def is_directory(self, name: str) -> bool:
        return name in self._children

    def _inside(self, directory: str) -> Iterable[str]:
        children = self._children[directory]
        return (children,) if isinstance(children, str) else children

    def children(self, directory: str) -> list[str]:
        return [name for name in self._inside(directory) if name]

    def is_empty(self, directory: str) -> bool:
        return not any(self._inside(directory))

    def files_under(self, directory: str) -> Iterator[str]:
        """Markers too."""
        waiting = [directory]
        while waiting:
            scope = waiting.pop()
            for child in self._inside(scope):
                name = f"{scope}/{child}" if scope or not child else child
                if name in self._children:
                    waiting.append(name)
                else:
                    yield name

    def add(self, name: str) -> None:
        while True:
            directory, _, child = name.rpartition("/")
            child, siblings = sys.intern(child), self._children.get(directory)
            if siblings is None:
                self._children[directory], name = child, directory
                continue
            if not isinstance(siblings, str):
                siblings[child] = None
            elif siblings != child:
                self._children[directory] = {siblings: None, child: None}
            return

    def remove(self, name: str) -> None:
        while name not in self._children:
            directory, _, child = name.rpartition("/")
            siblings = self._children.get(directory)
            if isinstance(siblings, dict):
                siblings.pop(child, None)
                if siblings or not directory:
                    return
            elif siblings != child:
                return
            del self._children[directory]
            name = directory
