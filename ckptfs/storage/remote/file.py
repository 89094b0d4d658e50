"""Reading a file behind a URL, pinned to the version that it had when opened."""

from ckptfs.errors import Damaged, FormatError, NotFound
from ckptfs.storage.remote import ahead, calls, lookup
from ckptfs.storage.remote.pages import Pages, covering
from ckptfs.storage.remote.store import PAGE
from ckptfs.storage.source import File

# A large read is taken in steps of this size, and no request is cut smaller.
_STEP = 1 << 20
_REQUESTS_PER_WINDOW = 8


class RemoteFile(File):
    def __init__(self, path: str) -> None:
        entry = lookup.find(path)
        if entry is None:
            raise NotFound(path, "no such file")
        if entry.is_directory:
            raise FormatError(path, "not a regular file")
        self.path, self.mtime_ns = path, entry.mtime_ns
        self.entry, self._pages = entry, Pages(path, entry)

    @property
    def size(self) -> int:
        return self.entry.size

    @property
    def version(self) -> str:
        return self.entry.version

    def is_current(self) -> bool:
        return not self._pages.is_stale and lookup.is_current(self.path, self.entry)

    def prefetch(self, offset: int, size: int) -> None:
        self._pages.request(covering(offset, min(offset + size, self.size)), _STEP // PAGE)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_part(offset, buffer, offset + len(buffer))

    def read_part(self, offset: int, buffer: memoryview, end: int) -> None:
        if buffer and offset + len(buffer) > self.size:
            raise Damaged(self.path, f"ends early, at byte {self.size:,}", "Copy or upload it again")
        for done in range(0, len(buffer), _STEP):
            step = buffer[done : done + _STEP]
            self._read_step(offset + done, step, end, needed=len(buffer) - done - len(step))

    def _read_step(self, start: int, buffer: memoryview, end: int, needed: int) -> None:
        stop = start + len(buffer)
        window = ahead.window(self.entry, start, stop, end, needed)
        limit = min(end, self.size) if stop < end else self.size
        # The window is topped up when half of it is used, which keeps requests large.
        is_low = self._pages.find((min(stop + window // 2, limit) - 1) // PAGE) is None
        reach = min(stop + window, limit) if is_low else stop
        states = self._pages.request(covering(start, reach), max(window // _REQUESTS_PER_WINDOW, _STEP) // PAGE)
        for number, state in zip(covering(start, stop), states, strict=False):
            page = state if isinstance(state, bytes) else calls.wait(state)[number]
            part = memoryview(page)[max(start - number * PAGE, 0) : stop - number * PAGE]
            buffer[: len(part)] = part
            buffer = buffer[len(part) :]
