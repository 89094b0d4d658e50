"""The format's names for dtypes, and the packing of those that are narrower than a byte."""

from ckptfs.storage import Source
from ckptfs.tensors.dtypes import DTYPES, DType

_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
}
BY_CODE = {code: DTYPES[name] for code, name in _NAMES.items()}
CODES = {dtype: code for code, dtype in BY_CODE.items()}
# Bits in an element, and the fewest bytes that hold whole elements. The first element is in the lowest bits.
_PACKED = {BY_CODE["F4"]: (4, 1), BY_CODE["F6_E2M3"]: (6, 3), BY_CODE["F6_E3M2"]: (6, 3)}
UNPACKED_BY_CODE = {code: dtype for code, dtype in BY_CODE.items() if dtype not in _PACKED}


def bits_of(dtype: DType) -> int:
    return _PACKED[dtype][0] if dtype in _PACKED else dtype.itemsize * 8


def unpacked(stored: Source, dtype: DType) -> Source:
    """The stored values with one byte for each element, if `dtype` packs several into a byte."""
    if dtype not in _PACKED:
        return stored
    bits, size = _PACKED[dtype]
    return _regrouped(stored, size, size * 8 // bits, bits, 8)


def packed(data: Source, dtype: DType) -> Source:
    if dtype not in _PACKED:
        return data
    bits, size = _PACKED[dtype]
    return _regrouped(data, size * 8 // bits, size, 8, bits)


def _regrouped(source: Source, old_size: int, new_size: int, old_bits: int, new_bits: int) -> Source:
    """Move each element from a field of `old_bits` to one of `new_bits`, a group of `old_size` bytes at a time."""
    import numpy as np

    from ckptfs.tensors.layout import Array, Translated

    mask = (1 << min(old_bits, new_bits)) - 1

    def translate(old: Array) -> Array:
        groups = np.zeros((old.size // old_size, 4), np.uint8)
        groups[:, :old_size] = old.reshape(-1, old_size)
        words = groups.view("<u4")
        result = np.zeros_like(words)
        for index in range(max(old_size, new_size)):
            result |= (words >> index * old_bits & mask) << index * new_bits
        return result.view(np.uint8)[:, :new_size]

    return Translated(source, old_size, new_size, translate)
