"""Edits as commands make them: by path, many at once, all or nothing, one undo step."""

from collections.abc import Mapping

from ckptfs.errors import AlreadyExists, Refused
from ckptfs.stage.content import Content, store
from ckptfs.stage.nodes import Node
from ckptfs.stage.stage import Stage
from ckptfs.stage.values import default_dtype, origin_on_leaving, own_dtype, value_of
from ckptfs.storage import progress
from ckptfs.tensors import npy
from ckptfs.tensors.dtypes import UNNAMED_BYTE, DType
from ckptfs.tensors.paths import SUFFIX, is_tensor_file, scopes_of
from ckptfs.tensors.ranges import Concatenation, Memory
from ckptfs.tensors.tensor import Tensor


class Edit:
    """Collects changes. Nothing happens, and no value is read, until `apply`. Each call sees those before it."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._nodes: dict[str, Node | None] = {}
        # Values to be stored, by the empty content that stands for each until then.
        self._values: dict[Content, Tensor] = {}

    def write(self, path: str, value: Tensor, retype: bool = False) -> None:
        """Give `path`, which may be new, a value. Another dtype blocks commit, unless `retype` consents to it."""
        if value.dtype.kind == "opaque" and value.dtype is not UNNAMED_BYTE:
            raise Refused(path, f"a {value.dtype.name} cannot be written, only moved, copied or removed")
        name = self._name(path)
        previous, content = self._node(name), Content()
        origin = previous and previous.origin
        dtype = value.dtype if retype else previous and self._dtype_to_keep(name, previous, value)
        self._values[content] = value
        self._nodes[name] = Node(content, origin, self._pin(name, origin, dtype), as_written=False)

    def move(self, moves: Mapping[str, str]) -> None:
        """Move all at once, so that swaps work. A tensor keeps its dtype wherever it goes."""
        moves = {source: target for source, target in moves.items() if source != target}
        landed: dict[str, Node | None] = {}
        for source, target in moves.items():
            name = self._name(target)
            if name in landed:
                raise AlreadyExists(target, "two tensors would get this name", "Give each its own")
            if target not in moves:
                self._require_free(target)
            landed[name] = self._placed(source, name, keep_origin=True)
        self._nodes.update(dict.fromkeys(source + SUFFIX for source in moves) | landed)

    def copy(self, source: str, target: str) -> None:
        """No data is copied. Whatever was at `target` is replaced."""
        self._nodes[self._name(target)] = self._placed(source, target + SUFFIX, keep_origin=False)

    def remove(self, path: str) -> None:
        self._nodes[path + SUFFIX] = None

    def apply(self, dry_run: bool = False) -> None:
        """With `dry_run`, only raise what applying would."""
        stage = self._stage
        # A scope that a command empties goes away, and a draft that it replaces too.
        scopes = scopes_of(self._nodes) if stage.loose else set()
        loose = dict.fromkeys(name for name in (*self._nodes, *(s + "/" for s in scopes)) if name in stage.loose)
        stage.check(self._nodes, loose)
        if dry_run:
            return
        stage.check_writable()
        if self._values:
            progress.start("Staging", sum(value.nbytes for value in self._values.values()))
        stored: dict[str | Content, Content] = {}
        for name, node in self._nodes.items():
            if node and isinstance(node.value, Content) and node.value in self._values:
                if node.value not in stored:
                    stored[node.value] = store(stage.blobs, *_file_of(self._values[node.value]).parts)
                self._nodes[name] = node._replace(value=stored[node.value])
        stage.apply(self._nodes, loose)

    def _name(self, path: str) -> str:
        if not self._stage.in_base(path + SUFFIX):
            self._stage.naming.check(path)
        assert is_tensor_file(path + SUFFIX)
        return path + SUFFIX

    def _node(self, name: str) -> Node | None:
        return self._nodes[name] if name in self._nodes else self._stage.node(name)

    def _require_free(self, path: str) -> None:
        name = path + SUFFIX
        if self._node(name) or (name in self._stage.loose and name not in self._nodes):
            raise AlreadyExists(path, "already exists", "Remove it first, or choose another name")

    def _placed(self, source: str, name: str, keep_origin: bool) -> Node:
        old_name = source + SUFFIX
        node = self._node(old_name)
        if node is None or (old_name in self._stage.loose and old_name not in self._nodes):
            raise Refused(source, "is a draft", f"Finish writing it, or: discard {source}")
        origin = origin_on_leaving(self._stage, old_name, node) if keep_origin else None
        # A tensor that merely filled a vacated path owes nothing to the dtype of the one that left.
        own = own_dtype(self._stage, old_name, node) if node.origin or node.dtype else None
        dtype = own or self._dtype_of(old_name, node)
        is_plain = default_dtype(self._stage, name, origin) is None and dtype is self._dtype_of("", Node(node.value))
        return Node(node.value, origin, None if is_plain else self._pin(name, origin, dtype), node.as_written)

    def _dtype_of(self, name: str, node: Node) -> DType:
        pending = self._values.get(node.value) if isinstance(node.value, Content) else None
        return (pending or value_of(self._stage, name, node)).dtype

    def _dtype_to_keep(self, name: str, previous: Node, value: Tensor) -> DType | None:
        if own := own_dtype(self._stage, name, previous):
            return own
        dtype = self._dtype_of(name, previous)
        return dtype if dtype.is_widened and value.dtype is dtype.shown else None

    def _pin(self, name: str, origin: str | None, dtype: DType | None) -> str | None:
        return None if dtype is None or dtype is default_dtype(self._stage, name, origin) else dtype.name


def _file_of(value: Tensor) -> Concatenation:
    if value.dtype is UNNAMED_BYTE:
        return Concatenation([Memory(npy.header(value.dtype.descr, value.shape)), value.data])
    return npy.view(value, raw=True)
