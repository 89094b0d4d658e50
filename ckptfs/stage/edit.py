"""Edits as commands make them: by path, many at once, all or nothing, one undo step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import eq
from typing import NoReturn

from ckptfs import recipes
from ckptfs.errors import AlreadyExists, Refused
from ckptfs.recipes.quantize import Unpack
from ckptfs.stage.computed import Computed, is_too_deep
from ckptfs.stage.content import Content, store
from ckptfs.stage.net import same_values
from ckptfs.stage.nodes import Node, Side, SideKind, Stored, Written, side_name
from ckptfs.stage.stage import Loose, Stage
from ckptfs.stage.table import NodeTable
from ckptfs.stage.value import Value
from ckptfs.stage.values import default_dtype, origin_on_leaving, own_dtype, plain_moves, value_of
from ckptfs.storage import progress
from ckptfs.tensors import npy
from ckptfs.tensors.dtypes import DTYPES, UNNAMED_BYTE, DType
from ckptfs.tensors.paths import SUFFIX, is_tensor_file, scopes_of, unusual
from ckptfs.tensors.ranges import Concatenation, Memory
from ckptfs.tensors.tensor import Tensor


@dataclass(frozen=True, eq=False)
class _Pending(Value):
    """A value that `Edit.apply` has yet to copy into the stage."""

    given: Tensor
    is_compared = False

    def tensor(self, base: Mapping[str, Tensor]) -> Tensor:
        return self.given

    def encode(self) -> NoReturn:
        raise TypeError("a pending value has no place in the journal")


class Edit:
    """Collects changes. Nothing happens, and no value is read, until `apply`. Each call sees those before it."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._nodes = NodeTable()
        self._pending: dict[Value, Tensor] = {}

    def write(self, path: str, given: Tensor | Value, retype: bool = False) -> None:
        """Give `path`, which may be new, a value. Another dtype blocks commit, unless `retype` consents to it.

        A tensor is copied into the stage. A value from `workspace/computing.py` is not, unless it is too deep.
        """
        value = given if isinstance(given, Tensor) else given.tensor(self._stage.base)
        if value.dtype.kind == "opaque" and value.dtype is not UNNAMED_BYTE:
            raise Refused(path, f"a {value.dtype.name} cannot be written, only moved, copied or removed")
        name = self._name(path)
        previous = self._node(name)
        origin = previous and (path if previous.origin == path else previous.origin)  # one string for both
        dtype = value.dtype if retype else previous and self._dtype_to_keep(name, previous, value)
        if isinstance(given, Tensor) or is_too_deep(given):
            given = _Pending(value)
            self._pending[given] = value
        self._nodes[name] = Node(given, origin, self._pin(name, origin, dtype), as_written=False)

    def move(self, moves: Mapping[str, str]) -> None:
        """Move all at once, so that swaps work. A tensor keeps its dtype wherever it goes."""
        if any(map(eq, moves, moves.values())):
            moves = {source: target for source, target in moves.items() if source != target}
        for target in unusual(moves.values()):
            self._name(target)
        landed = NodeTable({} if self._nodes else plain_moves(self._stage, moves))
        if len(landed) < len(moves):
            seen = set()
            for source, target in moves.items():
                if target in seen:
                    raise AlreadyExists(target, "two tensors would get this name", "Give each its own")
                seen.add(target)
                if target not in landed.plain:
                    if target not in moves:
                        self._require_free(target)
                    landed[target + SUFFIX] = self._placed(source, target + SUFFIX, keep_origin=True)
        table = NodeTable(dict.fromkeys(moves))
        table.add(landed)
        if self._nodes:
            self._nodes.add(table)
        else:
            self._nodes = table

    def copy(self, source: str, target: str) -> None:
        """No data is copied. Whatever was at `target` is replaced."""
        self._nodes[self._name(target)] = self._placed(source, target + SUFFIX, keep_origin=False)

    def remove(self, path: str) -> None:
        self._nodes.plain[path] = None
        self._nodes.others.pop(path + SUFFIX, None)

    def put_side(self, kind: SideKind, path: str, side: Side | None) -> None:
        """Edit a side file or a value of metadata; None takes its edit back. `workspace/sides.py` calls this."""
        self._nodes[side_name(kind, path)] = None if side is None else Node(side)

    def apply(self, dry_run: bool = False) -> None:
        """With `dry_run`, only raise what applying would."""
        stage, loose = self._stage, self._loose_removed()
        new = {name: node for name, node in self._nodes.others.items() if node and type(node.value) is not Stored}
        if new or dry_run:  # before any value is read. Applying checks again
            stage.check(self._nodes, loose)
        elif self._nodes:
            stage.check_editable(self._nodes)
        if dry_run:
            return
        stage.check_writable()
        if self._pending:
            progress.start("Staging", self.size())
        written: dict[Value, Value] = {}
        for name, node in new.items():
            value = node.value
            if isinstance(value, _Pending):
                if value not in written:
                    written[value] = self._written(self._pending[value])
                node = node._replace(value=written[value])
            elif isinstance(value, Side) and value.data is not None and not isinstance(value.data, Content):
                node = Node(replace(value, data=store(stage.blobs, value.data)))
            if (path := self._stored_twin(name, node)) is not None:
                node = node._replace(value=Stored(path), as_written=True)
            self._nodes[name] = node
        stage.apply(self._nodes, loose)

    def _written(self, tensor: Tensor) -> Value:
        """Of a quantized tensor the blocks are copied, so that it keeps its bytes."""
        if (packing := tensor.packing) is None:
            return Written(store(self._stage.blobs, *_file_of(tensor).parts))
        blocks = self._written(Tensor(DTYPES["uint8"], (packing.data.size,), packing.data))
        recipe = recipes.encode(Unpack(packing.name, tensor.shape))
        return Computed(recipe, (blocks,), tensor.dtype, tensor.shape, block_type=packing.name)

    def size(self) -> int:
        """The bytes of tensors that `apply` would copy into the stage."""
        return sum(value.stored_bytes for value in self._pending.values())

    def _stored_twin(self, name: str, node: Node) -> str | None:
        """The checkpoint's own tensor, if a quick recipe gives just that again. Status will not look."""
        base, value, path = self._stage.base, node.value, name.removesuffix(SUFFIX)
        own = path if path in base else node.origin
        if own is None or own not in base or not isinstance(value, Computed) or value.links or node.dtype:
            return None
        is_alike = value.dtype is base[own].dtype and value.shape == base[own].shape
        return own if is_alike and _is_quick(value) and same_values(value.tensor(base), base[own]) else None

    def preview(self) -> Stage:
        """A fork of the stage with these changes made, whether or not they are allowed. No value is read."""
        return self._stage.fork(self._nodes, self._loose_removed())

    def _loose_removed(self) -> Loose:
        """A scope that a command empties goes away, and a draft that it replaces too."""
        loose = self._stage.loose
        if not loose:
            return {}
        markers = [scope + "/" for scope in scopes_of(self._nodes)]
        return dict.fromkeys(name for name in (*self._nodes, *markers) if name in loose)

    def _name(self, path: str) -> str:
        if path not in self._stage.base:
            self._stage.naming.check(path)
        name = path + SUFFIX
        assert is_tensor_file(name)
        return name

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
            raise Refused(source, "is a draft", f"Save it in full, or: discard {source}")
        origin = origin_on_leaving(self._stage, old_name, node) if keep_origin else None
        # A tensor that merely filled a vacated path owes nothing to the dtype of the one that left.
        own = own_dtype(self._stage, old_name, node) if node.origin or node.dtype else None
        dtype = own or self._dtype_of(old_name, node)
        is_plain = default_dtype(self._stage, name, origin) is None and dtype is self._dtype_of("", Node(node.value))
        return Node(node.value, origin, None if is_plain else self._pin(name, origin, dtype), node.as_written)

    def _dtype_of(self, name: str, node: Node) -> DType:
        return value_of(self._stage, name, node).dtype

    def _dtype_to_keep(self, name: str, previous: Node, value: Tensor) -> DType | None:
        if own := own_dtype(self._stage, name, previous):
            return own
        dtype = self._dtype_of(name, previous)
        return dtype if dtype.is_widened and value.dtype is dtype.shown else None

    def _pin(self, name: str, origin: str | None, dtype: DType | None) -> str | None:
        return None if dtype is None or dtype is default_dtype(self._stage, name, origin) else dtype.name


def _is_quick(value: Value) -> bool:
    return not isinstance(value, Computed) or (
        recipes.decode(value.recipe).is_quick and all(map(_is_quick, value.inputs))
    )


def _file_of(value: Tensor) -> Concatenation:
    if value.dtype is UNNAMED_BYTE:
        return Concatenation([Memory(npy.header(value.dtype.descr, value.shape)), value.data])
    return npy.view(value, raw=True)
