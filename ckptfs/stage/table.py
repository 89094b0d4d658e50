"""Nodes by file name, kept small for edits that move or remove very many tensors."""

from collections.abc import Collection, ItemsView, Iterator, MutableMapping
from itertools import chain

from ckptfs.stage.nodes import Node, Nodes, unedited, unedited_path
from ckptfs.tensors.paths import SUFFIX, is_tensor_file


class NodeTable(MutableMapping[str, Node | None]):
    """It works like a dict, but holds each name in one of two. A loop over very many names reads those directly.

    `plain` is by path. It has the tensors that are gone, as None, and those that are one of the checkpoint's just as it
    is stored, as the path of that. They need no node and no file name. `others` has all the rest, by file name.
    """

    __slots__ = ("others", "plain")

    def __init__(self, plain: dict[str, str | None] | None = None, others: dict[str, Node | None] | None = None):
        self.plain, self.others = plain or {}, others or {}

    @classmethod
    def of(cls, nodes: Nodes) -> "NodeTable":
        """`nodes` itself, if it is one."""
        if type(nodes) is cls:
            return nodes
        table = cls()
        for name, node in nodes.items():
            table[name] = node
        return table

    def __contains__(self, name: object) -> bool:
        if name in self.others:
            return True
        return isinstance(name, str) and name[: -len(SUFFIX)] in self.plain and name.endswith(SUFFIX)

    def __getitem__(self, name: str) -> Node | None:
        if name in self.others or not name.endswith(SUFFIX):
            return self.others[name]
        source = self.plain[name[: -len(SUFFIX)]]
        return None if source is None else unedited(source)

    def __setitem__(self, name: str, node: Node | None) -> None:
        source = None if node is None else unedited_path(node)
        if (node is None or source is not None) and is_tensor_file(name):
            path = name[: -len(SUFFIX)]
            self.plain[path] = path if source == path else source
            self.others.pop(name, None)
        else:
            self.others[name] = node
            if self.plain and name.endswith(SUFFIX):
                self.plain.pop(name[: -len(SUFFIX)], None)

    def __delitem__(self, name: str) -> None:
        if name in self.others or not name.endswith(SUFFIX):
            del self.others[name]
        else:
            del self.plain[name[: -len(SUFFIX)]]

    def __iter__(self) -> Iterator[str]:
        return chain((path + SUFFIX for path in self.plain), self.others)

    def __len__(self) -> int:
        return len(self.plain) + len(self.others)

    def items(self) -> ItemsView[str, Node | None]:
        return _Items(self) if self.plain else self.others.items()

    def copy(self) -> "NodeTable":
        return NodeTable(self.plain.copy(), self.others.copy())

    def only(self, table: "NodeTable") -> "NodeTable":
        """With just the names that `table` has too."""
        plain = {path: source for path, source in self.plain.items() if path in table.plain or path + SUFFIX in table}
        return NodeTable(plain, {name: node for name, node in self.others.items() if name in table})

    def arriving(self) -> list[str]:
        """The paths in `plain` that have a tensor."""
        return [path for path, source in self.plain.items() if source is not None]

    def share_paths(self, paths: Collection[str]) -> None:
        """Hold these strings in place of equal ones, if it has enough for that to be worth a pass over them."""
        if paths and len(self.plain) > len(paths) // 2:
            own = {path: path for path in paths}.get
            self.plain = {own(path, path): source and own(source, source) for path, source in self.plain.items()}

    def drop(self, table: "NodeTable") -> None:
        """Remove the names that `table` has."""
        for path in table.plain if self.plain else ():
            self.plain.pop(path, None)
        for path in table.plain if self.others else ():
            self.others.pop(path + SUFFIX, None)
        for name in table.others if self else ():
            if name in self:
                del self[name]

    def add(self, table: "NodeTable") -> None:
        """As `update`, and much quicker."""
        if self.others or table.others:
            self.drop(table)
        self.plain.update(table.plain)
        self.others.update(table.others)


class _Items(ItemsView[str, Node | None]):
    _mapping: NodeTable

    def __iter__(self) -> Iterator[tuple[str, Node | None]]:
        for path, source in self._mapping.plain.items():
            yield path + SUFFIX, None if source is None else unedited(source)
        yield from self._mapping.others.items()
