"""From one dtype to another: exact widening for display, and rounding that counts what it loses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ckptfs.errors import Unavailable
from ckptfs.storage import progress
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.layout import Array, Translated
from ckptfs.tensors.small_types import values_by_pattern
from ckptfs.tensors.tensor import Tensor

# On fewer values, the extra calls of a short cut cost more than it saves.
_WORTH_A_SHORT_CUT = 4096
# For the common targets of a cast from float32: the bits that they lack, and the sizes that only ever lose those.
_PLAINLY_ROUNDED = {"bfloat16": (0xFFFF, 2.0**-126, 2.0**127), "float16": (0x1FFF, 2.0**-14, 65504.0)}


@cache
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    """The type of an array of a numeric tensor's stored bytes. Quantized types are plain integers."""
    if _is_plain(dtype):
        return np.dtype(dtype.descr)
    if _is_lacking(dtype):
        raise _needs_ml_dtypes(f"an array of {dtype.name}")
    import ml_dtypes

    stored: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype.name))
    return stored


def _is_plain(dtype: DType) -> bool:
    return not dtype.is_widened or dtype.name.startswith("q")


def _is_lacking(dtype: DType) -> bool:
    """Whether the installed ml_dtypes is too old to have the type, or there is none, as on musl."""
    if _is_plain(dtype):
        return False
    try:
        import ml_dtypes
    except ImportError:
        return True
    return not hasattr(ml_dtypes, dtype.name)


def _needs_ml_dtypes(purpose: str) -> Unavailable:
    return Unavailable(f"{purpose} needs ml_dtypes 0.5 or later", hint="Run: pip install 'ml_dtypes>=0.5'")


@cache
def _widening_table(dtype: DType) -> Array:
    """What each of the 256 bytes is shown as. NaNs carry their byte in their payload, to come back the same."""
    patterns = np.arange(256, dtype=np.uint8)
    if _is_lacking(dtype):
        table = np.resize(np.array(values_by_pattern(dtype.name), dtype.descr), 256)
    else:
        with np.errstate(all="ignore"):
            table = patterns.view(numpy_dtype(dtype)).astype(dtype.descr)
    if dtype.kind == "float":
        nan = np.isnan(table)
        table.view(np.uint32)[nan] = 0x7FC00000 | patterns[nan].astype(np.uint32) << 1 | 1
    return table


def widen(stored: Array, dtype: DType) -> Array:
    """The values of a flat, contiguous array of stored bytes, as `dtype.shown`."""
    if _is_plain(dtype):
        return stored.view(dtype.descr)
    if dtype.name == "bfloat16":
        return np.left_shift(stored.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    shown: Array = _widening_table(dtype).take(stored.view(np.uint8))
    return shown


def narrow(values: Array, dtype: DType) -> Array:
    """A flat array of a NumPy type as `dtype`, rounded to nearest even. It undoes `widen` bit for bit.

    For a type that ml_dtypes lacks, it is an array of the bit patterns.
    """
    if values.dtype.kind == "c" and dtype.kind != "complex":
        values = values.real
    if _is_lacking(dtype):
        return _bfloat16_patterns(values) if dtype.name == "bfloat16" else _exact_patterns(values, dtype)
    with np.errstate(all="ignore"):
        if dtype.name == "float16" and values.dtype == np.float32 and values.size > _WORTH_A_SHORT_CUT:
            return _to_float16(values)
        if dtype.name in ("int4", "uint4"):  # ml_dtypes 0.2 would leave the high bits to chance
            low: Array = values.astype(dtype.descr) & 0x0F
            return low.view(numpy_dtype(dtype))
        if not dtype.is_widened or dtype.kind != "float":
            return values.astype(dtype.descr).astype(numpy_dtype(dtype), copy=False)
        single = _to_odd_float32(values)
        result = single.astype(numpy_dtype(dtype))
        has_nan = np.isnan(single.max(initial=0))
    if has_nan:
        nan = np.flatnonzero(np.isnan(single))
        bits = single.view(np.uint32)[nan]
        pattern = (bits >> 16).astype(np.uint16) if dtype.itemsize == 2 else (bits >> 1).astype(np.uint8)
        ours = widen(pattern, dtype).view(np.uint32) == bits
        result.view(pattern.dtype)[nan[ours]] = pattern[ours]
    return result


def _exact_patterns(values: Array, dtype: DType) -> Array:
    """For a type that ml_dtypes lacks: the bytes of values that need no rounding, as in a copy of a tensor's file."""
    table = _widening_table(dtype)
    with np.errstate(all="ignore"):
        shown = values.astype(table.dtype)
    bits = f"u{table.itemsize}"  # which tell -0 from 0
    known, patterns = np.unique(table.view(bits), return_index=True)
    found: Array = patterns.astype(np.uint8)[np.searchsorted(known, shown.view(bits)).clip(max=known.size - 1)]
    if not np.array_equal(table[found], values, equal_nan=True):
        raise _needs_ml_dtypes(f"rounding to {dtype.name}")
    return found


def narrow_bytes(values: Array, dtype: DType) -> Array:
    """The bytes of `narrow`, as uint8. For bfloat16 it needs no ml_dtypes, which can take a second to import."""
    is_direct = dtype.name == "bfloat16" and values.dtype.kind == "f"
    return (_bfloat16_patterns(values) if is_direct else narrow(values, dtype)).view(np.uint8)


def _bfloat16_patterns(values: Array) -> Array:
    with np.errstate(all="ignore"):
        single = _to_odd_float32(values)
        has_nan = np.isnan(single.max(initial=0))
    bits = single.view(np.uint32) >> 16
    bits &= 1  # halfway goes up only from an odd number
    bits += 0x7FFF
    bits += single.view(np.uint32)
    bits >>= 16
    if has_nan:  # one that bfloat16 can hold keeps its payload
        given = single.view(np.uint32)[nan := np.isnan(single)]
        bits[nan] = np.where(given & 0xFFFF, given >> 16 & 0x8000 | 0x7FC0, given >> 16)
    return bits.astype(np.uint16)


def _to_float16(single: Array) -> Array:
    """What `astype` gives, in under half the time."""
    size = np.abs(single)
    if not size.max() < np.finfo(np.float16).max:
        return single.astype(np.float16)
    # Adding a number 2**13 times as large has the processor round off the 13 bits that float16 lacks.
    large = size.view(np.uint32) & 0x7F800000
    np.maximum(large.view(np.float32), np.float32(2**-14), out=large.view(np.float32))
    large += 13 << 23
    size += large.view(np.float32)
    half = size.view(np.uint32)  # its low 16 bits are now the significand, with its leading one
    large >>= 13
    half += large
    half -= (127 - 14 + 13) << 10  # from the exponent of `large` to that of float16, less that leading one
    np.right_shift(single.view(np.uint32), 16, out=large)
    large &= 0x8000
    half |= large
    return half.astype(np.uint16).view(np.float16)


def _to_odd_float32(values: Array) -> Array:
    """Rounding to an odd last bit on the way keeps the final rounding from being a second, wrong one."""
    single = values.astype(np.float32, copy=False)
    if values.dtype.itemsize > 2 and values.dtype != np.float32:
        exact = values.astype(np.float64)
        inexact = np.isfinite(single) & (single != exact)
        bits = single.view(np.uint32)
        bits -= inexact & (np.abs(single) > np.abs(exact))
        bits |= inexact
    return single


def converted(tensor: Tensor, dtype: DType) -> Tensor:
    """A numeric tensor as another numeric dtype, computed as it is read. Ask `loss` first."""
    old = tensor.dtype
    if old is dtype:
        return tensor
    return Tensor(dtype, tensor.shape, Translated(tensor.data, old.itemsize, dtype.itemsize, _translation(old, dtype)))


@cache
def _translation(old: DType, new: DType) -> Callable[[Array], Array]:
    def translate(stored: Array) -> Array:
        values = widen(stored, old)
        return values if new is old.shown else narrow_bytes(values, new)

    return translate


@dataclass(frozen=True, slots=True)
class Loss:
    # Floats that move to a neighbouring value.
    rounded: int = 0
    # Values that the type cannot hold: too large, an integer that would change, a lost imaginary part.
    unfit: int = 0
    # Of those that are rounded, the ones that are too small for the type and become zero.
    flushed: int = 0


def loss(tensor: Tensor, dtype: DType) -> Loss:
    """What `converted` would do to the values."""
    rounded = unfit = flushed = 0
    for chunk in tensor.data.chunks():
        before = widen(np.frombuffer(chunk, np.uint8), tensor.dtype)
        progress.advance(len(chunk))
        if dtype.name in _PLAINLY_ROUNDED and before.dtype in (np.float32, np.float16):
            count, before = _count_plainly_rounded(before.astype(np.float32, copy=False), dtype)
            rounded += count
        if not before.size or (
            before.dtype.kind == "f" and not dtype.is_widened and np.can_cast(before.dtype, dtype.descr)
        ):
            continue
        after = widen(narrow_bytes(before, dtype), dtype)
        with np.errstate(all="ignore"):
            changed = (before != after) & ((before == before) | (after == after))
            if tensor.dtype.kind in ("float", "complex") and dtype.kind in ("float", "complex"):
                lost = changed & _out_of_range(before, after, dtype)
            else:
                # Comparing a 64-bit integer with a float rounds it, so also make the trip back.
                lost = changed | (after.real.astype(before.dtype) != before)
        unfit += int(np.count_nonzero(lost))
        rounded += int(np.count_nonzero(changed & ~lost))
        flushed += int(np.count_nonzero(changed & ~lost & (after == 0)))
    return Loss(rounded, unfit, flushed)


def _count_plainly_rounded(single: Array, dtype: DType) -> tuple[int, Array]:
    """How many values of an ordinary size are rounded, as their bits tell, and the values that need a closer look."""
    lacking, least, most = _PLAINLY_ROUNDED[dtype.name]
    with np.errstate(all="ignore"):
        size = np.abs(single)
        if not size.max() < most:
            return 0, single
        others = single[:0] if size.min() >= least else single[np.flatnonzero((size < least) & (size > 0))]
    return int(
        np.count_nonzero(single.view(np.uint32) & lacking) - np.count_nonzero(others.view(np.uint32) & lacking)
    ), others


def _out_of_range(before: Array, after: Array, dtype: DType) -> Array:
    lost: Array = ~(np.isfinite(before) & np.isfinite(after))
    if before.dtype.kind == "c" and dtype.kind != "complex":
        lost |= before.imag != 0
    if dtype.itemsize == 1:  # some of these saturate instead of overflowing
        table = _widening_table(dtype)
        second, largest = np.unique(table[np.isfinite(table)])[-2:].astype(np.float64)
        lost |= np.abs(before) > largest + (largest - second) / 2
    return lost
