"""The constants that a TF1 graph initializes its variables with, read from a `.meta`."""

import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ckptfs import storage
from ckptfs.errors import CkptfsError
from ckptfs.formats.tensorflow import protos
from ckptfs.formats.tensorflow.filenames import META_SUFFIX
from ckptfs.tensors import limits
from ckptfs.tensors.paths import decode

_CLASSES = protos.declare(
    {
        "Tensor": [
            "int32 dtype = 1",
            "bytes content = 4",
            "repeated float floats = 5",
            "repeated double doubles = 6",
            "repeated int32 ints = 7",
            "repeated int64 longs = 10",
            "repeated int32 halves = 13",
        ],
        "Value": ["Tensor tensor = 8"],
        "Attribute": ["bytes key = 1", "Value value = 2"],
        "Node": ["bytes name = 1", "bytes op = 2", "repeated bytes inputs = 3", "repeated Attribute attributes = 5"],
        "Graph": ["repeated Node nodes = 1"],
        "Meta": ["Graph graph = 2"],
    }
)
_FLOAT16 = 19
# Of the operations that make an initial value.
_DEEPEST = 4


def initial_values(prefix: str) -> dict[str, float]:
    """By name, for each variable that starts filled with one number. Nothing without a `.meta` that can be read."""
    nodes = {}
    with suppress(CkptfsError, OSError):
        data = storage.read_small(prefix + META_SUFFIX, limits.INDEX_BYTES)
        nodes = {node.name: node for node in protos.parse(_CLASSES["Meta"], data, "it").graph.nodes}
    values = {}
    for name, node in nodes.items():
        if node.op in (b"Assign", b"AssignVariableOp") and len(node.inputs) > 1 and name == node.inputs[0] + b"/Assign":
            value = _filled_with(nodes, node.inputs[1], _DEEPEST)
            if value is not None:
                values[decode(node.inputs[0])] = value
    return values


def _filled_with(nodes: Mapping[bytes, Any], name: bytes, depth: int) -> float | None:
    node = nodes.get(name)
    if node is None or not depth:
        return None
    if node.op == b"Const":
        return _only_value(node)
    if node.op not in (b"Fill", b"Mul") or len(node.inputs) < 2:
        return None
    # The first input of Fill is the shape.
    first = 1.0 if node.op == b"Fill" else _filled_with(nodes, node.inputs[0], depth - 1)
    second = _filled_with(nodes, node.inputs[1], depth - 1)
    return None if first is None or second is None else first * second


def _only_value(constant: Any) -> float | None:
    tensor = next((found.value.tensor for found in constant.attributes if found.key == b"value"), None)
    if tensor is None or tensor.content:
        return None
    listed = {*tensor.floats, *tensor.doubles, *tensor.ints, *tensor.longs}
    if tensor.dtype == _FLOAT16:
        listed = {struct.unpack("<e", struct.pack("<H", bits & 0xFFFF))[0] for bits in tensor.halves}
    return float(listed.pop()) if len(listed) == 1 else None
