"""TensorFlow's numbers for dtypes."""

from ckptfs.tensors.dtypes import DTYPES, DType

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
