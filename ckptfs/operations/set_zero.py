"""Giving tensors plain values, in the dtypes that they have."""

import ast
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckptfs.analysis.slicing import picks_of
from ckptfs.errors import InvalidArray, Refused
from ckptfs.messages import phrase
from ckptfs.recipes.elements import Constant
from ckptfs.recipes.overwrite import Overwrite
from ckptfs.regexes import lazy_regex
from ckptfs.stage.value import Value
from ckptfs.stage.values import kept_dtype
from ckptfs.tensors import arrays, convert
from ckptfs.tensors.dtypes import STRING, DType
from ckptfs.tensors.paths import encode
from ckptfs.tensors.strings import ListedStrings
from ckptfs.tensors.tensor import Shape, Tensor
from ckptfs.text import counted, format_shape
from ckptfs.workspace import Workspace
from ckptfs.workspace.computing import as_dtype, captured, computed

# Its values are powers of two.
_WITHOUT_ZERO = "float8_e8m0fnu"
_WORD = lazy_regex(r"[^\[\](),\s]+")


def zero(workspace: Workspace, paths: Sequence[str]) -> list[str]:
    """Returns those of `paths` that were zeroed: the ones that hold numbers."""
    edit, zeroed = workspace.edit(), []
    for path in paths:
        tensor, dtype = workspace.tensors[path], kept_dtype(workspace.stage, path)
        if dtype.itemsize and dtype.name != _WITHOUT_ZERO:
            edit.write(path, computed(workspace, Constant(dtype.name, tensor.shape), label="zeroed"))
            zeroed.append(path)
    if paths and not zeroed:
        raise Refused(
            paths[0],
            f"a {kept_dtype(workspace.stage, paths[0]).name} has no zero",
            phrase("Give it a value with: `set`"),
        )
    edit.apply()
    return zeroed


def zero_one(workspace: Workspace, path: str, index: str) -> None:
    """For a tensor that is named, or a slice of it. A string is emptied."""
    dtype = kept_dtype(workspace.stage, path)
    if dtype is STRING or (index and dtype.name != _WITHOUT_ZERO):
        fill(workspace, path, "" if dtype is STRING else "0", index)
    else:
        zero(workspace, [path])


def constant(workspace: Workspace, path: str, number: float, label: str) -> Value:
    """A value for `path` that is `number` throughout."""
    given = in_dtype(path, number, kept_dtype(workspace.stage, path))
    return computed(workspace, _broadcast(path, given, workspace.tensors[path].shape), label=label)


def fill(workspace: Workspace, path: str, text: str, index: str = "", where: str | None = None) -> list[str]:
    """Set a tensor from typed text: a string, a number, or a list that broadcasts to its shape. Returns warnings.

    Only the slice `index` is set, and in that only the values that are as `where` says.
    """
    warnings = []
    old, dtype = workspace.tensors[path], kept_dtype(workspace.stage, path)
    value: Tensor | Value
    if where and dtype.kind not in ("float", "complex"):
        raise Refused(path, f"is {dtype.name}, which is never NaN or infinite")
    if dtype is STRING and index:
        raise Refused(path, "strings cannot be set by a slice", "Save it, change the file, and load that")
    if dtype is STRING:
        value = Tensor(STRING, old.shape, ListedStrings([encode(text)] * old.count))
    elif dtype.itemsize:
        given = in_dtype(path, numbers := _parse(path, text), dtype)
        if flushed := int(np.count_nonzero(numbers) - np.count_nonzero(arrays.to_array(given))):
            warnings.append(f"{path}: underflow in {dtype.name} turns {counted(flushed, 'value')} into zero")
        if index or where:
            value = _in_part(workspace, path, given, index, where)
        else:
            value = computed(workspace, _broadcast(path, given, old.shape), label="set")
    else:
        raise Refused(path, f"a {dtype.name} cannot be written, only moved, copied or removed")
    edit = workspace.edit()
    edit.write(path, value)
    edit.apply()
    return warnings


def _in_part(workspace: Workspace, path: str, given: Tensor, index: str, where: str | None) -> Value:
    picks = picks_of(path, index, workspace.tensors[path].shape)
    shape = tuple(len(pick) for pick in picks if isinstance(pick, range))
    if 0 in shape:
        raise Refused(path + index, "has no values", phrase("See: `shape`", python=""))
    values = _broadcast(path + index, given, shape)
    lengths = iter(values.given_shape)
    given_shape = tuple(1 if isinstance(pick, int) else next(lengths) for pick in picks)
    ranges = tuple((at, at + 1, 1) if isinstance(at, int) else (at.start, at.stop, at.step) for at in picks)
    old = as_dtype(workspace, captured(workspace, path), given.dtype)
    return computed(workspace, Overwrite(ranges, values.given, given_shape, where or ""), [old], "set in part")


def in_dtype(path: str, numbers: Any, dtype: DType) -> Tensor:
    """Python numbers, or lists of them, as `dtype`. Floats round; any other loss is refused."""
    try:
        array = np.asarray(numbers)
        if dtype.kind in ("float", "complex") and array.dtype.kind in "iuO":
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InvalidArray(path, "the value must be numbers, in lists of equal length") from None
    given = arrays.from_array(array) if array.dtype.kind in "biufc" else None
    if given is None or convert.loss(given, dtype).unfit:
        raise Refused(
            path, f"is {dtype.name}, which cannot hold that value", phrase("Give one that fits, or first: `cast`")
        )
    return convert.converted(given, dtype)


def _parse(path: str, text: str) -> Any:
    """Numbers from typed text. Besides Python's syntax it takes NumPy's lists without commas, true, nan and 007."""

    def numbers(words: Any) -> Any:
        return _number(words) if isinstance(words, str) else [numbers(word) for word in words]

    quoted = _WORD.sub(lambda word: repr(word[0]), text.strip())
    try:
        words = ast.literal_eval(re.sub(r"(?<=['\])])\s+(?=['\[(])", ",", quoted))
        if isinstance(words, str) or text.lstrip().startswith(("[", "(")):  # 1,000 is not a list
            return numbers(words)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        pass
    raise InvalidArray(path, f"{text[:40]!r} is not a number", "Write it like 7, -0.5, 1e-3, nan, true or [1, 2]")


def _number(word: str) -> complex:
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    if re.fullmatch(r"[+-]?[\d_]+", word):
        return int(word)
    number = complex(word) if word.lower().endswith("j") else float(word)
    if np.isinf(number) and "inf" not in word.lower():
        raise ValueError(word)
    return number


def _broadcast(path: str, value: Tensor, shape: Shape) -> Constant:
    given = (1,) * (len(shape) - len(value.shape)) + value.shape
    if len(given) != len(shape) or any(length not in (1, wanted) for length, wanted in zip(given, shape, strict=True)):
        raise Refused(
            path,
            f"has the shape {format_shape(shape)}, and the value {format_shape(value.shape)}",
            "To change a shape, use: load",
        )
    return Constant(value.dtype.name, shape, value.data.read().hex(), given)
