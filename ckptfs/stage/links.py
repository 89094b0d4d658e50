"""Other checkpoints that staged values read from. Each is pinned by its fingerprint, and opened once in a process."""

import hashlib
import threading
import time
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ckptfs import storage
from ckptfs.errors import CkptfsError, NotFound, Stale
from ckptfs.messages import phrase
from ckptfs.tensors.paths import encode
from ckptfs.tensors.ranges import Range
from ckptfs.tensors.tensor import Tensor

if TYPE_CHECKING:
    from ckptfs.formats.interface import Checkpoint

# Reads look again whether the files are current only after this many times as long as the last look took.
_LOOKS_APART = 50
# At most this many tensors have bytes in a pin.
_SAMPLES = 8
# The index of a checkpoint with more tensors takes too much memory to be kept before any of them is read.
_MOST_KEPT_UNREAD = 30_000

_lock = threading.Lock()
_links: "weakref.WeakValueDictionary[tuple[str, str, bool], Link]" = weakref.WeakValueDictionary()
_pins: "weakref.WeakKeyDictionary[Checkpoint, str]" = weakref.WeakKeyDictionary()


def linked_files() -> list[storage.File]:
    """The files that links in this process keep open."""
    with _lock:
        checkpoints = [link._checkpoint for link in _links.values()]
    return [file for checkpoint in checkpoints if checkpoint for file in checkpoint.files]


def _pin_of(checkpoint: "Checkpoint") -> str:
    """Its fingerprint and a few of its bytes, made short: every value that reads from it repeats this.

    Where a format has no checksums, two tunings of one model differ in fingerprint only by their files' times.
    Those can be equal, and a server may not tell them.
    """
    if checkpoint not in _pins:
        sources = (checkpoint.tensors[path].data for path in sorted(checkpoint.tensors))
        plain = [data for data in sources if isinstance(data, Range) and isinstance(data.source, storage.File)]
        digest = hashlib.sha256(encode(checkpoint.fingerprint))
        for data in plain[:: len(plain) // _SAMPLES + 1]:
            digest.update(data.read(data.size // 2, min(data.size // 2, 256)))
        _pins[checkpoint] = digest.hexdigest()[:16]
    return _pins[checkpoint]


class Link:
    """Get one with `to` or `named`, so that values share it."""

    def __init__(self, name: str, pin: str, raw: bool) -> None:
        self.name, self.pin, self.raw = name, pin, raw
        self._checkpoint: Checkpoint | None = None
        self._lock, self._next_look = threading.Lock(), 0.0

    @staticmethod
    def named(name: str, pin: str, raw: bool) -> "Link":
        with _lock:
            return _links.get((name, pin, raw)) or _links.setdefault((name, pin, raw), Link(name, pin, raw))

    @staticmethod
    def to(checkpoint: "Checkpoint", raw: bool) -> "Link":
        link = Link.named(checkpoint.location.name, _pin_of(checkpoint), raw)
        link._checkpoint = checkpoint
        return link

    def needs_secret(self) -> bool:
        """Whether it was opened with a URL's query or password, which no stage keeps."""
        url = storage.with_secrets(self.name)
        return storage.is_remote(url) and ("?" in url or url.split("/")[2] != self.name.split("/")[2])

    def tensors(self, look_now: bool = False) -> Mapping[str, Tensor]:
        """Raises Stale, with the checkpoint's name, if it has changed or gone."""
        with self._lock:
            start = time.monotonic()
            if self._checkpoint and (look_now or start >= self._next_look):
                if not self._checkpoint.is_current():
                    self._checkpoint = None
                self._next_look = start + (time.monotonic() - start) * _LOOKS_APART
            self._checkpoint = self._checkpoint or self._open()
            return self._checkpoint.tensors

    def check(self) -> None:
        """Raise as `tensors` does, by its files as they now are."""
        was_open = self._checkpoint is not None
        if len(self.tensors(look_now=True)) > _MOST_KEPT_UNREAD and not was_open:
            with self._lock:
                self._checkpoint = None

    def _open(self) -> "Checkpoint":
        from ckptfs import formats
        from ckptfs.formats.interface import Options

        storage.look_afresh(self.name)
        try:
            checkpoint = formats.open_checkpoint(formats.locate_directly(self.name), Options(raw=self.raw))
            pin = _pin_of(checkpoint)
        except NotFound:
            raise self._refusal("is gone") from None
        except CkptfsError as error:
            raise self._refusal(f"cannot be opened ({error})") from None
        if pin != self.pin:
            raise self._refusal("has changed")
        return checkpoint

    def _refusal(self, what: str) -> Stale:
        return Stale(
            self.name,
            f"{what}, and staged values are read from it",
            phrase("Put it back as it was, or take those edits back with `undo` or `discard`"),
        )
