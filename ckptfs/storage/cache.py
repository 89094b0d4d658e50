"""The one cache: decoded, reassembled and downloaded blocks, bounded in bytes.

Plain ranges of local files are left to the kernel's page cache.
"""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cachetools import LRUCache

DEFAULT_SIZE = 32_000_000
# Below this a block would be made again for every small read of it.
SMALLEST_SIZE = 8 << 20

_lock = threading.Lock()
_size = DEFAULT_SIZE
_blocks: "LRUCache[Hashable, bytes] | None" = None
_making: "weakref.WeakValueDictionary[Hashable, threading.RLock]" = weakref.WeakValueDictionary()


def resize(size: int) -> None:
    global _blocks, _size
    with _lock:
        _blocks, _size = None, max(size, SMALLEST_SIZE)


def capacity() -> int:
    return _size


def get(key: Hashable) -> bytes | None:
    with _lock:
        return None if _blocks is None else _blocks.get(key)


def put(key: Hashable, block: bytes) -> None:
    global _blocks
    with _lock:
        if _blocks is None:
            from cachetools import LRUCache

            _blocks = LRUCache(_size, getsizeof=len)
        if len(block) <= _size:
            _blocks[key] = block


def cached(key: Hashable, make: Callable[[], bytes]) -> bytes:
    """Threads that want the same block wait for the one that makes it."""
    if (block := get(key)) is not None:
        return block
    with _lock:
        making = _making.setdefault(key, threading.RLock())
    with making:
        if (block := get(key)) is None:
            put(key, block := make())
    return block
