"""Between NumPy's arrays and those of PyTorch and other frameworks, without copying what is in main memory."""

import importlib
import sys
from typing import Any

import numpy as np

from ckptfs.errors import InvalidArray, Unavailable
from ckptfs.tensors.convert import numpy_dtype
from ckptfs.tensors.dtypes import DTYPES, DType
from ckptfs.tensors.layout import Array


def as_numpy(value: Any) -> Array:
    """The values of a PyTorch tensor, of an object with DLPack, or of anything else that NumPy takes as an array."""
    torch = sys.modules.get("torch")  # whoever has one of its tensors has imported it
    if torch and isinstance(value, torch.Tensor):
        return _from_torch(torch, value)
    if not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    if hasattr(value, "__array__"):
        try:
            return np.asarray(value)  # first, because this way knows bfloat16
        except TypeError:  # as for an array on a GPU
            pass
    try:
        is_in_main_memory = value.__dlpack_device__()[0] == 1
        return np.from_dlpack(value) if is_in_main_memory else np.from_dlpack(value, device="cpu")
    except (BufferError, RuntimeError, TypeError) as error:
        if torch:
            return _from_torch(torch, torch.from_dlpack(value))
        raise InvalidArray(f"NumPy cannot take it by DLPack: {error}", hint="Convert it to float32 first") from None


def _from_torch(torch: Any, tensor: Any) -> Array:
    dtype = DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None or not _is_shared(dtype):
        way_out = "Call dequantize() first" if tensor.is_quantized else "Convert it with to()"
        raise InvalidArray(f"cannot store values of {tensor.dtype}", hint=way_out)
    plain = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    if dtype.is_widened:
        plain = plain.view(getattr(torch, f"int{8 * dtype.itemsize}"))
    return np.asarray(plain.numpy()).view(numpy_dtype(dtype))


def _is_shared(dtype: DType) -> bool:
    """Whether the type's name, if PyTorch has it, means the same there."""
    return bool(dtype.itemsize) and (not dtype.is_widened or dtype.kind == "float")


def import_torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError:
        raise Unavailable("PyTorch is not installed", hint='Install torch, or give framework="numpy"') from None


def torch_dtype(dtype: DType) -> Any:
    """PyTorch's type of plain tensors for `dtype`, or None."""
    return getattr(import_torch(), dtype.name, None) if _is_shared(dtype) else None


def as_torch(array: Array, dtype: DType) -> Any:
    """A tensor over the memory of `array`, which is writable and of a `dtype` that PyTorch has."""
    plain = array.view(f"i{dtype.itemsize}") if dtype.is_widened else array
    return import_torch().from_numpy(plain).view(torch_dtype(dtype))
