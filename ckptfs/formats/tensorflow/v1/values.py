"""One slice's values. Floats are stored as they lie in memory; integers, float16 and bool as varints."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

from ckptfs.errors import Damaged, FormatError
from ckptfs.formats.tensorflow import protos
from ckptfs.formats.tensorflow.slices import unreadable
from ckptfs.formats.tensorflow.v1.records import field_of
from ckptfs.storage import Source
from ckptfs.tensors.dtypes import STRING, DType
from ckptfs.tensors.ranges import Blocks, Sized
from ckptfs.tensors.tensor import Shape, Tensor

# The fields of a TensorProto.
_FLOAT_FIELDS = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}
_VARINT_FIELDS = {"int64": 10, "bool": 11, "float16": 13, "bfloat16": 13, "uint32": 16, "uint64": 17}
_SMALL_INT_FIELD = 7
_Strings = protos.declare({"Strings": ["repeated bytes string_val = 8"]})["Strings"]
# A record is a message whose field 2 is the slice, whose field 3 is the TensorProto.
_SLICE_FIELD, _TENSOR_FIELD = 2, 3
_WRONG_COUNT = "it has more or fewer values than its shape"


def slice_tensor(key: str, path: str, dtype: DType, shape: Shape, find_record: Callable[[], Source]) -> Tensor:
    """One stored slice as a tensor. `path` is the file's, for messages."""

    def message() -> Source:
        return field_of(field_of(find_record(), _SLICE_FIELD), _TENSOR_FIELD)

    if dtype.itemsize:
        return Tensor(dtype, shape, _Numbers(key, path, dtype, math.prod(shape), message), key)
    try:
        with _as_damage(key, path):
            return _strings(key, dtype, shape, message())
    except Damaged as error:
        return Tensor(dtype, shape, unreadable(dtype, shape, error), key, 0)


def _strings(key: str, dtype: DType, shape: Shape, message: Source) -> Tensor:
    from ckptfs.tensors.strings import ListedStrings

    values = protos.parse(_Strings, message.read(), "its record").string_val
    if dtype is not STRING or len(values) != math.prod(shape):
        raise FormatError(_WRONG_COUNT)
    return Tensor(dtype, shape, ListedStrings(list(values)), key, message.size)


@contextmanager
def _as_damage(key: str, path: str) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise Damaged(key, f"in {path}, {error}", "Copy the file again, or replace or remove this tensor") from None


class _Numbers(Sized):
    """They are looked for at the first read, which checks their whole block."""

    def __init__(self, key: str, path: str, dtype: DType, count: int, message: Callable[[], Source]) -> None:
        super().__init__(count * dtype.itemsize)
        self._key, self._path, self._dtype, self._count, self._message = key, path, dtype, count, message

    @cached_property
    def _values(self) -> Source:
        name = self._dtype.name
        with _as_damage(self._key, self._path):
            if name not in _FLOAT_FIELDS:
                packed = field_of(self._message(), _VARINT_FIELDS.get(name, _SMALL_INT_FIELD))
                return _Varints(packed, self._count, self._dtype.itemsize)
            packed = field_of(self._message(), _FLOAT_FIELDS[name])
            if packed.size != self.size:
                raise FormatError(_WRONG_COUNT)
            return packed

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._values.read_into(offset, buffer)

    def verify(self) -> None:
        self._values.verify()


class _Varints(Blocks):
    block_size = 1 << 20

    def __init__(self, packed: Source, count: int, itemsize: int) -> None:
        from ckptfs.formats.tensorflow.varints import varint_batches

        super().__init__(count * itemsize)
        self._packed, self._itemsize = packed, itemsize
        # Places from which decoding can start: so many values lie before such an offset.
        self._counts, self._offsets = [0], [0]
        for numbers, offset in varint_batches(packed, 0, count):
            self._counts.append(self._counts[-1] + numbers.size)
            self._offsets.append(offset)
        if self._offsets[-1] != packed.size:
            raise FormatError(_WRONG_COUNT)

    def make(self, start: int, stop: int) -> bytes:
        from ckptfs.formats.tensorflow.varints import varint_batches

        mark = bisect_right(self._counts, start // self._itemsize) - 1
        batches = varint_batches(self._packed, self._offsets[mark], stop // self._itemsize - self._counts[mark])
        data = b"".join(numbers.astype(f"<u{self._itemsize}").tobytes() for numbers, _ in batches)
        return data[start - self._counts[mark] * self._itemsize :]
