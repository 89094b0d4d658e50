"""A TF1 `.meta` file: which keys its saver restores, and the same graph for a checkpoint with other keys.

`import_meta_graph` returns the saver that `saver_def` names. That has, for each shard:

    RestoreV2(file, tensor_names, shape_and_slices) -> [Identity] -> Assign(variable) -> NoOp
    SaveV2(file, tensor_names, shape_and_slices, values...)

Only these are edited. The model's own nodes keep their names, and other savers read other checkpoints.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ckptfs import storage
from ckptfs.errors import FormatError, Refused
from ckptfs.formats.tensorflow import protos
from ckptfs.formats.tensorflow.dtypes import dtype_numbered
from ckptfs.formats.tensorflow.protos import Message
from ckptfs.tensors import limits
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.paths import decode, encode
from ckptfs.tensors.tensor import Shape, Tensor
from ckptfs.text import format_shape, some

_MetaGraph = protos.declare(
    {
        "Dimension": ["int64 size = 1"],
        "Shape": ["repeated Dimension dim = 2", "bool unknown_rank = 3"],
        "Constant": ["Shape shape = 2", "repeated bytes strings = 8"],
        "List": ["repeated int32 types = 6"],
        "Value": [
            "List list = 1",
            "int64 i = 3",
            "bool b = 5",
            "int32 type = 6",
            "Shape shape = 7",
            "Constant tensor = 8",
        ],
        "Attribute": ["bytes key = 1", "Value value = 2"],
        "Node": ["bytes name = 1", "bytes op = 2", "repeated bytes input = 3", "repeated Attribute attr = 5"],
        "Graph": ["repeated Node node = 1"],
        "Saver": ["bytes save_tensor_name = 2", "bytes restore_op_name = 3"],
        "MetaGraph": ["Graph graph = 2", "Saver saver = 3"],
    }
)["MetaGraph"]
# RestoreSlice, from before TensorFlow 0.12, reads one tensor, and only from a V1 file.
_RESTORES, _SAVES = (b"RestoreV2", b"RestoreSlice"), (b"SaveV2", b"SaveSlices")
_FIRST_SAVED_INPUT = 3


class Wanted(NamedTuple):
    """What the saver expects under one key. The shape is None where any will do."""

    dtype: DType
    shape: Shape | None

    def fits(self, tensor: Tensor) -> bool:
        return tensor.dtype.name == self.dtype.name and self.shape in (None, tensor.shape)

    def describe(self) -> str:
        return self.dtype.name + ("" if self.shape is None else format_shape(self.shape))


class MetaGraph:
    """Raises FormatError for a damaged file, and Refused for a graph that does not say which keys it restores."""

    def __init__(self, path: str) -> None:
        self.path, file = path, storage.open_file(path)
        limits.check(f"{path}: its size", file.size, limits.MESSAGE_BYTES)
        self._message = protos.parse(_MetaGraph, file.read(), path)
        self._nodes = {node.name: node for node in self._message.graph.node}
        self._restoring = self._needed_for(self._message.saver.restore_op_name)
        self._restores = [node for node in self._restoring.values() if node.op in _RESTORES]
        if not self._restores:
            raise Refused(path, "has no saver that ckptfs can read")
        self.reads_only_v1 = any(node.op == b"RestoreSlice" for node in self._restores)
        self._users: dict[tuple[bytes, int], list[Message]] = {}
        for node in self._restoring.values():
            for name in node.input:
                self._users.setdefault(_output(name), []).append(node)
        try:
            self.wanted = dict(entry for node in self._restores for entry in self._wanted_by(node))
        except (LookupError, ValueError):
            raise FormatError(path, "its saver is malformed") from None

    def _needed_for(self, name: bytes) -> dict[bytes, Message]:
        found, queue = {}, [name]
        for reference in queue:
            node = self._nodes.get(_output(reference)[0])
            if node is not None and node.name not in found:
                found[node.name] = node
                queue += node.input
        return found

    def _constant(self, node: Message, place: int) -> Message:
        source = self._nodes[_output(node.input[place])[0]]
        if source.op != b"Const":
            raise Refused(self.path, "its saver's keys are computed as it runs")
        return source

    def _strings(self, node: Message, place: int) -> list[bytes]:
        """A constant leaves out the repeats of its last value."""
        tensor = _attributes(self._constant(node, place))[b"value"].tensor
        count, strings = tensor.shape.dim[0].size if tensor.shape.dim else 1, list(tensor.strings) or [b""]
        if count != max(len(_types(node)), 1):
            raise ValueError
        return strings[:count] + strings[-1:] * (count - len(strings))

    def _wanted_by(self, node: Message) -> Iterator[tuple[str, Wanted]]:
        for index, (key, part, number) in enumerate(
            zip(self._strings(node, 1), self._strings(node, 2), _types(node), strict=True)
        ):
            # A part of a partitioned variable is "4 2 0,2:0,2": the whole shape, then the slice.
            shape = tuple(map(int, part.split()[:-1])) if part else self._shape_assigned(node.name, index)
            dtype = dtype_numbered(number)
            limits.check_shape(decode(key), shape or (), dtype.itemsize)
            yield decode(key), Wanted(dtype, shape)

    def _shape_assigned(self, name: bytes, index: int) -> Shape | None:
        users = self._users.get((name, index), [])
        if users and users[0].op == b"Identity":
            users = self._users.get((users[0].name, 0), [])
        if not users or users[0].op not in (b"Assign", b"AssignVariableOp"):
            return None
        validates = _attributes(users[0]).get(b"validate_shape")
        variable = self._nodes[_output(users[0].input[0])[0]]
        value = _attributes(variable).get(b"shape")
        if value is None or value.shape.unknown_rank or (users[0].op == b"Assign" and validates and not validates.b):
            return None
        shape = tuple(dimension.size for dimension in value.shape.dim)
        is_open = min(shape, default=0) < 0 or (variable.op == b"Variable" and not shape)
        return None if is_open else shape

    def misfits(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        """By key, why the saver cannot restore from these tensors, which are by key too."""
        return {
            key: f"is {tensors[key].describe()}, not {wanted.describe()}" if key in tensors else "is missing"
            for key, wanted in self.wanted.items()
            if key not in tensors or not wanted.fits(tensors[key])
        }

    def rewritten(self, fates: Mapping[str, str | None]) -> bytes:
        """The file with a saver that has each key of `fates` under a new name, or not at all. Call it only once."""
        saving = self._needed_for(self._message.saver.save_tensor_name)

        def fate(key: bytes) -> bytes | None:
            new = fates.get(decode(key), decode(key))
            return None if new is None else encode(new)

        try:
            places = {node.name: self._edit_lists(node, fate) for node in self._restores}
            self._drop_restored(places, [key for key in fates if fates[key] is None])
            for node in [node for node in saving.values() if node.op in _SAVES]:
                self._drop_saved(node, self._edit_lists(node, fate), saving)
        except (LookupError, ValueError):
            raise FormatError(self.path, "its saver is malformed") from None
        data: bytes = self._message.SerializeToString()
        return data

    def _edit_lists(self, node: Message, fate: Callable[[bytes], bytes | None]) -> list[int]:
        """Give a save or restore its new keys. Returns the old places of those that stay."""
        keys, parts, types = [fate(key) for key in self._strings(node, 1)], self._strings(node, 2), _types(node)
        kept = [index for index, key in enumerate(keys) if key is not None]
        for place, strings in ((1, keys), (2, parts)):
            constant = self._constant(node, place)
            tensor = _attributes(constant)[b"value"].tensor
            tensor.strings[:] = [strings[index] for index in kept]
            tensor.shape.dim[0].size = len(kept)
            _forget_shapes(constant)
        _type_list(node)[:] = [types[index] for index in kept]
        _forget_shapes(node)
        return kept

    def _drop_restored(self, places: Mapping[bytes, Sequence[int]], keys: Sequence[str]) -> None:
        """Remove what assigns the outputs that are not in `places`, and renumber the others."""
        numbers = {(name, old): new for name, kept in places.items() for new, old in enumerate(kept)}
        lost = [output for output in self._users if output[0] in places and output[1] >= 0 and output not in numbers]
        gone = {name for name, kept in places.items() if not kept}
        outputs: dict[bytes, list[tuple[bytes, int]]] = {}
        for output in self._users:
            outputs.setdefault(output[0], []).append(output)
        for output in lost:
            for user in self._users[output]:
                if user.name not in gone:
                    gone.add(user.name)
                    lost += [other for other in outputs.get(user.name, ()) if other[1] >= 0]
        nodes = self._message.graph.node
        for node in nodes:
            inputs = [_output(name) for name in node.input]
            if node.name in gone:
                continue
            if any(name in gone and index >= 0 for name, index in inputs):
                raise Refused(self.path, f"its graph needs what is restored from {some(keys)}", "Keep these")
            if any(name in gone or name in places for name, _ in inputs):
                node.input[:] = [
                    b"%s:%d" % (output[0], numbers[output]) if output in numbers else name
                    for name, output in zip(node.input, inputs, strict=True)
                    if output[0] not in gone
                ]
        # A kept value that only removed nodes use, such as a table's keys without its values, would not be restored.
        if any(self._ends_in(output, gone) for output in numbers):
            raise Refused(self.path, f"restores others together with {some(keys)}", "Remove all of them, or none")
        for index in reversed(range(len(nodes))):
            if nodes[index].name in gone:
                del nodes[index]

    def _ends_in(self, output: tuple[bytes, int], gone: set[bytes]) -> bool:
        users = self._users.get(output, [])
        further = [last for user in users if user.op == b"Identity" for last in self._users.get((user.name, 0), [])]
        return any(user.name in gone for user in (*users, *further))

    def _drop_saved(self, node: Message, kept: Sequence[int], saving: Mapping[bytes, Message]) -> None:
        inputs = list(node.input)
        if kept:
            values = [inputs[_FIRST_SAVED_INPUT + index] for index in kept]
            node.input[:] = [*inputs[:_FIRST_SAVED_INPUT], *values, *(name for name in inputs if name[:1] == b"^")]
            return
        node.op = b"NoOp"  # a save of nothing is not valid, and its shard must not be merged
        del node.input[:], node.attr[:]
        for shards in saving.values():
            if shards.op == b"Pack" and inputs[0] in shards.input:
                shards.input.remove(inputs[0])
                _attributes(shards)[b"N"].i -= 1
                _forget_shapes(shards)


def _output(reference: bytes) -> tuple[bytes, int]:
    """The node and the number of its output. A control input, `^node`, has -1."""
    if reference.startswith(b"^"):
        return reference[1:], -1
    name, _, number = reference.rpartition(b":")
    return (name, int(number)) if number.isdigit() and name and len(number) < 10 else (reference, 0)


def _attributes(node: Message) -> dict[bytes, Message]:
    return {attribute.key: attribute.value for attribute in node.attr}


def _type_list(node: Message) -> Message:
    return _attributes(node)[b"T" if node.op == b"SaveSlices" else b"dtypes"].list.types


def _types(node: Message) -> list[int]:
    return [_attributes(node)[b"dt"].type] if node.op == b"RestoreSlice" else list(_type_list(node))


def _forget_shapes(node: Message) -> None:
    """TensorFlow checks these notes against the node, and infers them anew where they are absent."""
    for index in reversed(range(len(node.attr))):
        if node.attr[index].key == b"_output_shapes":
            del node.attr[index]
