"""How far the kernel reads ahead of a program that loads a model.

FUSE lets a filesystem only lower the kernel's 128 KB, with which a loader waits for each of very many small reads.
Raising it takes a write to /sys, which only root may make. A file keeps the setting that it was opened with, so it is
raised just while weights are open: programs that pick a few values out of a tensor are better off without.
"""

import threading
from contextlib import suppress
from pathlib import Path

from ckptfs.mount import mounts

# Two such windows, in reads of 1 MB, stay within the number of reads that the kernel lets be under way.
_FAR_KB = 4096


class ReadAhead:
    def __init__(self, mount_point: str) -> None:
        self._mount_point, self._lock = mount_point, threading.Lock()
        self._handles: set[int] = set()
        self._to_restore: tuple[Path, str] | None = None

    def opened(self, handle: int) -> None:
        """Call it before the open is answered."""
        with self._lock, suppress(OSError):
            self._handles.add(handle)
            if len(self._handles) == 1 and (device := mounts.device_at(self._mount_point)):
                setting = Path("/sys/class/bdi", device, "read_ahead_kb")
                if int(usual := setting.read_text()) < _FAR_KB:
                    setting.write_text(str(_FAR_KB))
                    self._to_restore = setting, usual

    def released(self, handle: int) -> None:
        with self._lock, suppress(OSError):
            self._handles.discard(handle)
            if self._to_restore and not self._handles:
                (setting, usual), self._to_restore = self._to_restore, None
                setting.write_text(usual)
