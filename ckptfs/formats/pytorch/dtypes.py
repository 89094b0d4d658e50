"""PyTorch's dtypes. The older ones have a class of storage each; a tensor of a newer one names it."""

from functools import lru_cache

from ckptfs.formats.keyed import lacks_dtype
from ckptfs.formats.pytorch.nodes import Global
from ckptfs.messages import Message, phrase
from ckptfs.tensors.dtypes import DTYPES, DType
from ckptfs.tensors.tensor import Tensor

UNTYPED_STORAGE = Global("torch.storage", "UntypedStorage")
STORAGE_CLASSES = {
    DTYPES[name]: Global("torch", f"{stem}Storage")
    for name, stem in {
        "bool": "Bool",
        "uint8": "Byte",
        "int8": "Char",
        "int16": "Short",
        "int32": "Int",
        "int64": "Long",
        "float16": "Half",
        "bfloat16": "BFloat16",
        "float32": "Float",
        "float64": "Double",
        "complex64": "ComplexFloat",
        "complex128": "ComplexDouble",
    }.items()
}
_NEWER = "uint16 uint32 uint64 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz float8_e8m0fnu"
BY_NAME = {dtype.name: dtype for dtype in (*STORAGE_CLASSES, *(DTYPES[name] for name in _NEWER.split()))}
# What each class of storage counts in.
ELEMENTS = {
    **{found.name: dtype for dtype, found in STORAGE_CLASSES.items()},
    **dict.fromkeys(
        ("UntypedStorage", "_UntypedStorage", "QInt8Storage", "QUInt8Storage", "QUInt4x2Storage", "QUInt2x4Storage"),
        DTYPES["uint8"],
    ),
    "QInt32Storage": DTYPES["int32"],
}


@lru_cache(maxsize=256)
def opaque(name: str) -> DType:
    """The type of a tensor that no array would show truly."""
    return DType(f"torch_{name}", "opaque", 0, "|V")


def unstorable(value: Tensor) -> str | None:
    """Why a PyTorch file cannot hold a new tensor."""
    if value.dtype.name.startswith("torch_"):
        return Message(
            f"a {value.dtype.name} value can only stay in its own file",
            hint=phrase("Leave it out, or use: `commit --to PATH`"),
        )
    return None if value.dtype.name in BY_NAME else lacks_dtype("a PyTorch file", value)
