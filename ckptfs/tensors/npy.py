"""Tensors as .npy files, and .npy files as tensors.

    \\x93NUMPY | version (2 bytes) | header length (u16; u32 from version 2) | dict literal, spaces, \\n | data

A widened tensor's header is padded to 2048 + 64 * `DType.mark` bytes, so a copy of the file still tells its dtype.
"""

import math
import re
import threading
from functools import lru_cache
from typing import NamedTuple

from ckptfs.errors import CkptfsError, FormatError, IncompleteArray, InvalidArray
from ckptfs.regexes import lazy_regex
from ckptfs.storage import Source
from ckptfs.tensors import limits
from ckptfs.tensors.dtypes import BY_DESCR, BY_MARK, DTYPES, STRING, UNNAMED_BYTE, DType
from ckptfs.tensors.ranges import Concatenation, Memory, Range, Unreadable
from ckptfs.tensors.tensor import Shape, Tensor

MAGIC = b"\x93NUMPY"
LONGEST_HEADER = limits.NPY_HEADER_BYTES + 12

Descr = str | list[tuple[str, str]]

_ALIGNMENT = 64
_MARKED = 2048
_SIMPLE = lazy_regex(r"([<>|=]?)([a-zA-Z])([0-9]{1,10})")
# What np.save writes for the ml_dtypes types.
_ANONYMOUS = {"V2": DTYPES["bfloat16"], "f1": DTYPES["float8_e5m2"], "V1": UNNAMED_BYTE}
# Python 3.11's parser can raise SystemError if two threads are in it.
_parsing = threading.RLock()


def header(descr: Descr, shape: Shape, mark: int | None = None) -> bytes:
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape!r}, }}"
    # NumPy leaves room for the first axis to grow. Doing the same makes our files equal to np.save's.
    room = len(text) + 12 + (21 - len(str(shape[0])) if shape else 0)
    size = _MARKED + _ALIGNMENT * mark if mark else -(-room // _ALIGNMENT) * _ALIGNMENT
    return MAGIC + b"\1\0" + (size - 10).to_bytes(2, "little") + text.ljust(size - 11).encode() + b"\n"


def view(tensor: Tensor, raw: bool = False) -> Concatenation:
    """The tensor as a file. With `raw`, a type that NumPy lacks keeps its bytes, as one named void field."""
    dtype, data = tensor.dtype, tensor.data
    if dtype is STRING:
        from ckptfs.tensors.strings import strings_of

        try:
            start = header(strings_of(tensor).descr, tensor.shape)
        except CkptfsError as error:  # a file that cannot be read still needs a size
            return Concatenation([Unreadable(len(header("|S1", tensor.shape)), error)])
    elif dtype.kind == "opaque":
        start = header("|u1", (data.size,))
    elif dtype.is_widened and raw:
        start = header([(dtype.name, f"|V{dtype.itemsize}")], tensor.shape)
    elif dtype.is_widened:
        from ckptfs.tensors.arrays import widened

        start, data = header(dtype.descr, tensor.shape, dtype.mark), widened(tensor).data
    else:
        start = header(dtype.descr, tensor.shape)
    return Concatenation([Memory(start), data])


class Header(NamedTuple):
    descr: Descr
    dtype: DType
    itemsize: int
    shape: Shape
    fortran_order: bool
    size: int

    @property
    def file_size(self) -> int:
        return self.size + math.prod(self.shape) * self.itemsize

    @property
    def marked(self) -> DType | None:
        """The dtype of the widened tensor that this file is a copy of."""
        mark, rest = divmod(self.size - _MARKED, _ALIGNMENT)
        dtype = None if rest else BY_MARK.get(mark)
        return dtype if dtype and dtype.descr == self.descr else None


def parse_header(start: bytes) -> Header:
    """Raises IncompleteArray if more bytes could make `start` a header, and InvalidArray if none could."""
    if not MAGIC.startswith(start[:6]):
        raise InvalidArray("not a .npy file: it does not begin with NumPy's magic bytes")
    if len(start) >= 8 and (start[6] not in (1, 2, 3) or start[7]):
        raise InvalidArray(f"unknown .npy version {start[6]}.{start[7]}")
    text_start = 10 if start[6:7] == b"\1" else 12
    size = text_start + int.from_bytes(start[8:text_start], "little")
    if size > LONGEST_HEADER:
        raise InvalidArray(f"its header of {size:,} bytes is over the limit of {limits.NPY_HEADER_BYTES:,}")
    if len(start) < size:
        raise IncompleteArray("its header is incomplete" if start else "it is empty")
    descr, fortran_order, shape = _fields(start[text_start:size].decode("latin-1"))
    dtype, itemsize = _dtype_of(descr)
    try:
        limits.check_shape("its header", shape, itemsize)
    except FormatError as error:
        raise InvalidArray(str(error)) from None
    return Header(descr, dtype, itemsize, shape, fortran_order, size)


@lru_cache(maxsize=256)  # an archive of many arrays repeats a few headers
def _fields(text: str) -> tuple[Descr, bool, Shape]:
    import ast

    try:
        # Nothing else is needed, and the parser warns of odd escapes and of digits that run into letters.
        text = re.sub(r"(?<=\d)L\b", "", text).strip()
        if "\\" in text or re.search(r"\d[a-zA-Z]", re.sub(r"'[^']*'|\"[^\"]*\"", "", text)):
            raise ValueError
        with _parsing:
            fields = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        fields = None
    match fields:
        case {"descr": str() | list(), "fortran_order": bool(), "shape": tuple(shape)} if len(fields) == 3:
            if all(type(length) is int and length.bit_length() < 64 for length in shape):
                return fields["descr"], fields["fortran_order"], shape
    raise InvalidArray("its header is not a dictionary of descr, fortran_order and shape")


def _dtype_of(descr: object) -> tuple[DType, int]:
    match descr:
        case str() if simple := _SIMPLE.fullmatch(descr):
            code, size = simple[2] + simple[3], int(simple[3])
            if simple[2] in "SU" and size < 1 << 29:
                return STRING, size * (4 if simple[2] == "U" else 1)
            if dtype := BY_DESCR.get("<" + code) or BY_DESCR.get("|" + code) or _ANONYMOUS.get(code):
                return dtype, size
        case [("len", "<u8"), ("data", str(data))] if re.fullmatch(r"\|S[1-9][0-9]{0,8}", data):
            return STRING, 8 + int(data[2:])
        case [(str(name), void)] if name in DTYPES and DTYPES[name].is_widened:
            if void == f"|V{DTYPES[name].itemsize}":
                return DTYPES[name], DTYPES[name].itemsize
    if "|O" in str(descr):
        raise InvalidArray("holds pickled objects, which are never loaded", hint="Save numbers, bytes or str")
    raise InvalidArray(f"no checkpoint can hold the dtype {str(descr)[:60]}", hint="Convert it with astype")


def read_header(file: Source) -> Header:
    """The header of a file that holds a whole array. Bytes after the array are ignored, as NumPy does."""
    try:
        found = parse_header(file.read(0, 4096))
    except IncompleteArray:
        found = parse_header(file.read(0, LONGEST_HEADER))
    if file.size < found.file_size:
        raise IncompleteArray(f"it has {file.size:,} of the {found.file_size:,} bytes that its header needs")
    return found


def tensor_in(file: Source, found: Header | None = None) -> Tensor:
    """The array in a .npy file, in the type that its header spells. See `Header.marked` for widened copies."""
    found = found or read_header(file)
    data: Source = Range(file, found.size, found.file_size - found.size)
    if found.fortran_order and data.size:
        from ckptfs.tensors.layout import fortran_strides, strided

        data = strided(data, found.shape, fortran_strides(found.shape), found.itemsize)
    if found.dtype is STRING:
        from ckptfs.tensors.strings import RecordStrings

        strings = RecordStrings(data, math.prod(found.shape), found.descr)
        return Tensor(STRING, found.shape, strings, stored_size=data.size)
    if isinstance(found.descr, str) and found.descr.startswith(">"):
        from ckptfs.tensors.layout import byte_swapped

        data = byte_swapped(data, found.dtype)
    return Tensor(found.dtype, found.shape, data)
