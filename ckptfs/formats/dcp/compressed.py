"""Chunks that PyTorch's ZStandard extension has compressed, each as one stream."""

import threading
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from ckptfs.errors import Damaged, FormatError
from ckptfs.storage import CHUNK, Source
from ckptfs.storage.stream import Stream
from ckptfs.tensors import limits
from ckptfs.tensors.ranges import Blocks
from ckptfs.text import some

_ZSTANDARD = "stream.zstd/1"
# Each holds a window of a few megabytes, so only those of the streams that were read last are kept.
_MOST_READERS = 8

_readers: dict[object, Any] = {}
_lock = threading.Lock()


def decompressed(key: str, stored: Source, transforms: Sequence[str]) -> Source:
    if tuple(transforms) != (_ZSTANDARD,):
        cause = f"was saved through an extension that ckptfs does not know ({some(transforms)})"
        raise FormatError(key, cause, "Load it with PyTorch and save it without")
    if find_spec("zstandard") is None:
        raise FormatError(key, "is compressed with Zstandard", "Run: pip install zstandard")
    return _Decompressed(key, stored)


class _Decompressed(Blocks):
    """A stream can only be read forwards, so going back starts it again. Its size takes one pass to find."""

    block_size = CHUNK

    def __init__(self, key: str, stored: Source) -> None:
        super().__init__(0)
        self._key, self._stored = key, stored
        while block := self.make(self._size, self._size + CHUNK):
            self._size += len(block)
            limits.check(f"{key}: the size of a chunk", self._size, limits.TENSOR_BYTES)

    def make(self, start: int, stop: int) -> bytes:
        import zstandard

        with _lock:
            reader = _readers.pop(self._cache_key, None)
        if reader is None or reader.tell() > start:
            stream: Any = Stream(self._stored)
            reader = zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
        try:
            reader.seek(start)
            block: bytes = reader.read(stop - start)
        except zstandard.ZstdError:
            raise Damaged(self._key, "one of its chunks cannot be decompressed", "Replace or remove it") from None
        with _lock:
            _readers[self._cache_key] = reader
            if len(_readers) > _MOST_READERS:
                del _readers[next(iter(_readers))]
        return block
