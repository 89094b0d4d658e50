"""Bytes that a pickle spells as text: each is the character of that number, and so takes one or two bytes of UTF-8.

Only a pass over the text tells where a byte is. That pass notes where each chunk starts, and keeps nothing else.
"""

from collections.abc import Callable
from functools import cached_property

from ckptfs.errors import Damaged
from ckptfs.storage import CHUNK, Source
from ckptfs.tensors.ranges import Blocks, Concatenation, Range, Sized


class _Recoded(Blocks):
    """One chunk of a source, encoded or decoded each time that it is read."""

    def __init__(self, source: Source, recode: Callable[[bytes], bytes]) -> None:
        super().__init__(len(recode(source.read())))
        self._source, self._recode = source, recode

    def make(self, start: int, stop: int) -> bytes:
        return self._recode(self._source.read())[start:stop]


def as_text(data: Source) -> Source:
    chunks = (Range(data, start, min(CHUNK, data.size - start)) for start in range(0, data.size, CHUNK))
    return Concatenation([_Recoded(chunk, lambda part: part.decode("latin1").encode()) for chunk in chunks])


class FromText(Sized):
    """The `size` bytes that `text` spells. Reading raises `damage` if it spells anything else."""

    def __init__(self, text: Source, size: int, damage: Damaged) -> None:
        super().__init__(size)
        self._text, self._damage = text, damage

    @cached_property
    def _data(self) -> Source | None:
        text, start, chunks = self._text, 0, []
        while start < text.size:
            stop = min(start + CHUNK, text.size)
            if stop < text.size and text.read(stop - 1, 1) >= b"\xc0":  # the first byte of a pair
                stop += 1
            try:
                chunks.append(_Recoded(Range(text, start, stop - start), lambda part: part.decode().encode("latin1")))
            except UnicodeError:
                return None
            start = stop
        data = Concatenation(chunks)
        return data if data.size == self.size else None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.verify()
        assert self._data is not None
        self._data.read_into(offset, buffer)

    def verify(self) -> None:
        if self._data is None:
            raise Damaged(str(self._damage))
