"""How the kernel fetches each open file: directly or through its page cache, and how far ahead of the reader.

A direct read saves a copy of the bytes, and keeps none. But each new map of a direct handle empties the file's pages.
So a file that has been mapped, and a view's weights, which most loaders map, go through the page cache.

FUSE lets a filesystem only lower the kernel's read-ahead of 128 KB, with which a reader waits for each of very many
small reads. Raising it takes a write to /sys, which only root may make. A file keeps the setting that it was opened
with, so each open can have its own.
"""

import os
import threading
from contextlib import suppress
from functools import cached_property

from ckptfs.mount import mounts
from ckptfs.vfs.interface import Reads

# A tensor gets one request of the largest size, as a program may want only a few of its values.
# For weights, two windows stay within the number of reads that the kernel lets be under way.
_AHEAD_KB: dict[Reads, int] = {"large tensor": 1024, "weights": 4096}


class Reading:
    def __init__(self, mount_point: str) -> None:
        self.can_map_direct_handles = False
        self._mount_point, self._lock = mount_point, threading.Lock()
        self._direct: dict[int, bytes] = {}
        self._mapped: set[bytes] = set()
        self._ahead_kb = 0

    def opened(self, handle: int, path: bytes, reads: Reads) -> bool:
        """Whether to read it directly. Call it before the open is answered."""
        if reads:
            self._read_ahead(_AHEAD_KB[reads])
        is_direct = self.can_map_direct_handles and reads == "large tensor" and path not in self._mapped
        if is_direct:
            self._direct[handle] = path
        return is_direct

    def note_paged(self, handle: int) -> None:
        """The kernel reads pages through this handle. Through a direct one, it does so only for a map."""
        if path := self._direct.pop(handle, None):
            self._mapped.add(path)

    def released(self, handle: int) -> None:
        self._direct.pop(handle, None)

    def _read_ahead(self, kilobytes: int) -> None:
        if kilobytes != self._ahead_kb:
            with self._lock, suppress(OSError):
                self._ahead_kb = kilobytes
                setting, usual = self._setting
                with open(setting, "w") as file:
                    file.write(str(max(kilobytes, usual)))

    @cached_property
    def _setting(self) -> tuple[str, int]:
        """Its file, and what it was before we changed it."""
        setting = os.path.join("/sys/class/bdi", mounts.device_at(self._mount_point) or "", "read_ahead_kb")
        with open(setting) as file:
            return setting, int(file.read())
