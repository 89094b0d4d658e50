"""The element types, by their NumPy or ml_dtypes names."""

from dataclasses import dataclass
from typing import Literal

from ckptfs.errors import UsageError

Kind = Literal["float", "int", "bool", "complex", "string", "opaque"]


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: Kind
    # Types narrower than a byte take one byte each, in its low bits. Strings and opaque values have 0.
    itemsize: int
    # How a .npy file spells the type that it is shown as.
    descr: str
    # For a type that NumPy lacks: its number in a .npy header's padding. Users keep such files: never renumber.
    mark: int | None = None

    @property
    def is_widened(self) -> bool:
        return self.mark is not None

    @property
    def shown(self) -> "DType":
        """The NumPy type that holds every value exactly."""
        return BY_DESCR.get(self.descr, self)

    def __repr__(self) -> str:
        return self.name


_NUMPY = [
    DType("bool", "bool", 1, "|b1"),
    DType("int8", "int", 1, "|i1"),
    DType("uint8", "int", 1, "|u1"),
    *(DType(f"int{size * 8}", "int", size, f"<i{size}") for size in (2, 4, 8)),
    *(DType(f"uint{size * 8}", "int", size, f"<u{size}") for size in (2, 4, 8)),
    *(DType(f"float{size * 8}", "float", size, f"<f{size}") for size in (2, 4, 8)),
    *(DType(f"complex{size * 8}", "complex", size, f"<c{size}") for size in (8, 16)),
]
_WIDENED = [
    DType("bfloat16", "float", 2, "<f4", 1),
    DType("float8_e5m2", "float", 1, "<f4", 2),
    DType("float8_e4m3fn", "float", 1, "<f4", 3),
    DType("float8_e4m3fnuz", "float", 1, "<f4", 4),
    DType("float8_e4m3b11fnuz", "float", 1, "<f4", 5),
    DType("float8_e5m2fnuz", "float", 1, "<f4", 6),
    DType("float8_e8m0fnu", "float", 1, "<f4", 7),
    DType("float6_e2m3fn", "float", 1, "<f4", 8),
    DType("float6_e3m2fn", "float", 1, "<f4", 9),
    DType("float4_e2m1fn", "float", 1, "<f4", 10),
    DType("int4", "int", 1, "|i1", 11),
    DType("uint4", "int", 1, "|u1", 12),
    DType("int2", "int", 1, "|i1", 13),
    DType("uint2", "int", 1, "|u1", 14),
    DType("qint8", "int", 1, "|i1", 15),
    DType("quint8", "int", 1, "|u1", 16),
    DType("qint16", "int", 2, "<i2", 17),
    DType("quint16", "int", 2, "<u2", 18),
    DType("qint32", "int", 4, "<i4", 19),
]
STRING = DType("string", "string", 0, "|S")
VARIANT = DType("variant", "opaque", 0, "|V")
RESOURCE = DType("resource", "opaque", 0, "|V")
# What np.save leaves of ml_dtypes' one-byte types. Only the tensor that it replaces can tell which it was.
UNNAMED_BYTE = DType("void8", "opaque", 1, "|V1")

BY_DESCR = {dtype.descr: dtype for dtype in _NUMPY}
BY_MARK = {dtype.mark: dtype for dtype in _WIDENED}
DTYPES = {dtype.name: dtype for dtype in (*_NUMPY, *_WIDENED, STRING, VARIANT, RESOURCE)}
# What people type. `float` is left out: it has 32 bits in PyTorch and 64 in NumPy.
ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp64": "float64"}


def named(name: str) -> DType:
    name = ALIASES.get(name, name)
    if name not in DTYPES:
        numeric = ", ".join(dtype.name for dtype in DTYPES.values() if dtype.itemsize)
        raise UsageError(f"{name} is not a dtype", hint=f"Use one of: {numeric}")
    return DTYPES[name]
