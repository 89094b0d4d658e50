"""Reading a deflated stream at any offset, by resuming from a saved state of the decompressor."""

import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator

from ckptfs.errors import CkptfsError
from ckptfs.storage import CHUNK, Source
from ckptfs.tensors.ranges import Blocks

_INPUT_STEP = 32 << 10
# A saved state takes up to 72 kB. The first bound is for all streams together.
_MOST_STATES = 192
_STATES_PER_STREAM = 64

_states: "OrderedDict[tuple[object, int], _Cursor]" = OrderedDict()
_lock = threading.Lock()


class _Cursor:
    """A place in a stream."""

    def __init__(self, other: "_Cursor | None" = None) -> None:
        self.decompressor: zlib._Decompress = other.decompressor.copy() if other else zlib.decompressobj(-15)
        self.consumed: int = other.consumed if other else 0

    def take(self, stored: Source, size: int) -> bytes:
        parts = []
        while size:
            pending = self.decompressor.unconsumed_tail
            if not pending:
                pending = stored.read(self.consumed, _INPUT_STEP)
                self.consumed += len(pending)
            part = self.decompressor.decompress(pending, size)
            if not part and (self.decompressor.eof or not pending):
                raise zlib.error("the stream ends early")
            parts.append(part)
            size -= len(part)
        return b"".join(parts)


class Inflated(Blocks):
    block_size = CHUNK

    def __init__(self, stored: Source, size: int, failure: Callable[[], CkptfsError]) -> None:
        super().__init__(size)
        self._stored, self._failure = stored, failure
        self._spacing = (size // self.block_size // _STATES_PER_STREAM + 1) * self.block_size

    def make(self, start: int, stop: int) -> bytes:
        position, cursor = self._resume(start)
        for skipped in range(position, start, self.block_size):
            self._take(cursor, skipped)
        block = self._take(cursor, start)
        self._save(stop, cursor)
        return block

    def chunks(self) -> Iterator[memoryview]:
        cursor = _Cursor()
        for start in range(0, self._size, self.block_size):
            yield memoryview(bytearray(self._take(cursor, start)))

    def _take(self, cursor: _Cursor, start: int) -> bytes:
        if start and not start % self._spacing:
            self._save(start, _Cursor(cursor))
        try:
            return cursor.take(self._stored, min(self.block_size, self._size - start))
        except zlib.error:
            raise self._failure() from None

    def _resume(self, start: int) -> tuple[int, _Cursor]:
        """The nearest state at or before `start`. It is taken away: `_take` puts back those that are to last."""
        with _lock:
            saved = (position for stream, position in _states if stream is self._cache_key and position <= start)
            position = max(saved, default=0)
            return position, _states.pop((self._cache_key, position)) if position else _Cursor()

    def _save(self, position: int, cursor: _Cursor) -> None:
        if position < self._size:
            with _lock:
                _states[self._cache_key, position] = cursor
                if len(_states) > _MOST_STATES:
                    _states.popitem(last=False)
