"""TensorFlow's protobuf messages, and its numbers for dtypes.

The classes are in private pools, so that they never clash with a TensorFlow in the same process.
Only the fields that we use are declared. The rest survive as unknown fields.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ckptfs.errors import Corrupt
from ckptfs.tensors.dtypes import DTYPES, DType

Message = Any

_Field = descriptor_pb2.FieldDescriptorProto


def declare(schema: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Classes by name, from fields written `[repeated] TYPE NAME = NUMBER`.

    This is proto2, where a field that was set is written even if it is zero.
    """
    file = descriptor_pb2.FileDescriptorProto(name="ckptfs.proto", package="ckptfs")
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for declaration in fields:
            *label, kind, field_name, _, number = declaration.split()
            field = message.field.add(name=field_name, number=int(number))
            field.label = _Field.LABEL_REPEATED if label == ["repeated"] else _Field.LABEL_OPTIONAL
            if kind in schema:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".ckptfs.{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"ckptfs.{name}")) for name in schema}


def parse(message_class: Any, data: bytes, what: str) -> Message:
    try:
        return message_class.FromString(data)
    except DecodeError:
        raise Corrupt(f"{what} is malformed") from None


SHAPES_AND_SLICES = {
    "Dimension": ["int64 size = 1"],
    "Shape": ["repeated Dimension dim = 2"],
    "Extent": ["int64 start = 1", "int64 length = 2"],
    "Slice": ["repeated Extent extent = 1"],
}


# TensorFlow's DataType enum, in order from 1.
_NAMES = """
    float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 qint32 bfloat16 qint16 quint16
    uint16 complex128 float16 resource variant uint32 uint64 float8_e5m2 float8_e4m3fn float8_e4m3fnuz
    float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2 float4_e2m1fn
"""
_BY_NUMBER = {number: DTYPES[name] for number, name in enumerate(_NAMES.split(), start=1)}
NUMBERS = {dtype: number for number, dtype in _BY_NUMBER.items()}


def dtype_numbered(number: int) -> DType:
    """A dtype from a newer TensorFlow is opaque: its tensors can still be moved and removed."""
    return _BY_NUMBER.get(number) or DType(f"tensorflow_dtype_{number}", "opaque", 0, "|V")
