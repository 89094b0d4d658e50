"""TensorFlow's protobuf messages.

The classes are in private pools, so that they never clash with a TensorFlow in the same process.
Only the fields that we use are declared. The rest survive as unknown fields.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ckptfs.errors import Corrupt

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
