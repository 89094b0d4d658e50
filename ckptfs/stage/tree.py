"""Directories, derived from the names of files. A directory lasts as long as something is in it.

An empty one is kept by a marker: a file with an empty name, `dir/`.
"""

import sys
from collections.abc import Iterable, Iterator

# By name: None for a file, or a directory. In a large model most directories hold one file, such as `weight.npy`, and
# nothing else. Such a directory is just that file's name.
_Directory = dict[str, "_Directory | str | None"]


def is_marker(name: str) -> bool:
    return name.endswith("/")


class Tree:
    def __init__(self, files: Iterable[str]) -> None:
        self._root: _Directory = {}
        for name in files:
            self.add(name)

    def _find(self, directory: str) -> _Directory | str | None:
        found: _Directory | str | None = self._root
        for part in directory.split("/") if directory else ():
            if not isinstance(found, dict):
                return None
            found = found.get(part)
        return found

    def _inside(self, directory: str) -> _Directory:
        found = self._find(directory)
        if found is None:
            raise KeyError(directory)
        return {found: None} if isinstance(found, str) else found

    def is_directory(self, name: str) -> bool:
        return self._find(name) is not None

    def children(self, directory: str) -> dict[str, bool]:
        """For each name in it, whether that is a directory."""
        return {name: child is not None for name, child in self._inside(directory).items() if name}

    def is_empty(self, directory: str) -> bool:
        return not any(self._inside(directory))

    def files_under(self, directory: str) -> Iterator[str]:
        """Markers too."""
        waiting = [(directory and directory + "/", iter(self._inside(directory).items()))]
        while waiting:
            scope, children = waiting[-1]
            for name, child in children:
                if isinstance(child, dict):
                    waiting.append((f"{scope}{name}/", iter(child.items())))
                    break
                yield scope + name if child is None else f"{scope}{name}/{child}"
            else:
                waiting.pop()

    def add(self, name: str) -> None:
        *scopes, file = name.split("/")
        directory, left = self._root, len(scopes)
        for scope in scopes:
            child, left = directory.get(scope), left - 1
            if not isinstance(child, dict):
                if not left and child in (None, file):
                    directory[sys.intern(scope)] = sys.intern(file)
                    return
                child = directory[sys.intern(scope)] = {} if child is None else {child: None}
            directory = child
        directory.setdefault(sys.intern(file))

    def remove(self, name: str) -> None:
        *scopes, file = name.split("/")
        trail: list[tuple[_Directory, str]] = []
        found: _Directory | str | None = self._root
        for scope in scopes:
            if not isinstance(found, dict):
                return
            trail.append((found, scope))
            found = found.get(scope)
        if isinstance(found, dict) and found.get(file, "") is None:
            trail.append((found, file))
        elif found != file:
            return
        for directory, child in reversed(trail):
            del directory[child]
            if directory:
                return
