"""Where stages are kept, and who holds one.

STATE_DIR/ID/lock       held shared to look, exclusively to edit; names the mount point while one holds it
STATE_DIR/ID/stage.db   the journal
STATE_DIR/ID/reserve    room for the journal, given up when the disk is full
STATE_DIR/ID/blobs/     staged bytes
STATE_DIR/ID/socket     commands for the mount, while there is one
"""

import fcntl
import hashlib
import os
import time
from contextlib import suppress

from ckptfs import storage
from ckptfs.errors import Busy, StorageError
from ckptfs.storage import disk, progress
from ckptfs.tensors.paths import decode, encode

PRIVATE_PREFIX = "private-"
CHOOSE_ANOTHER = "Set CKPTFS_STATE_DIR to a directory for staged edits"
_PATIENCE = 10.0


def state_directory() -> str:
    if chosen := os.environ.get("CKPTFS_STATE_DIR"):
        return os.path.realpath(os.path.expanduser(chosen))
    import platformdirs

    return os.path.realpath(platformdirs.user_state_dir("ckptfs"))


def stage_directory(checkpoint: str) -> str:
    """It follows the bytes of a path, so it is the same in every locale."""
    root = state_directory()

    def named(name: bytes) -> str:
        return os.path.join(root, hashlib.sha256(name).hexdigest()[:16])

    if checkpoint.isascii() or storage.is_remote(checkpoint):
        return named(encode(checkpoint))
    import locale

    # The first release went by the path as the locale read it.
    path = os.fsencode(checkpoint)
    former = named(encode(path.decode(locale.nl_langinfo(locale.CODESET), "surrogateescape")))
    return former if os.path.isdir(former) else named(path)


def _is_out_of_reach(root: str) -> bool:
    """Whether this user can have no stages in `root`, as when HOME is someone else's."""
    try:
        return os.stat(root).st_uid != os.geteuid() and not os.access(root, os.X_OK)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return True


def private_directory() -> str:
    return os.path.join(state_directory(), PRIVATE_PREFIX + os.urandom(8).hex())


def stage_directories() -> list[str]:
    root = state_directory()
    names = sorted(os.listdir(root)) if os.path.isdir(root) and not _is_out_of_reach(root) else []
    return [os.path.join(root, name) for name in names if os.path.exists(os.path.join(root, name, "lock"))]


def mounted_at(directory: str) -> str | None:
    """The mount point of the living mount that holds this stage."""
    try:
        with open(os.path.join(directory, "lock"), "rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return decode(lock.read()) or None
    except (FileNotFoundError, NotADirectoryError):
        pass
    except PermissionError:
        if not _is_out_of_reach(os.path.dirname(directory)):
            raise
    return None


class Hold:
    """A lock on a stage's directory. It dies with its process."""

    def __init__(self, directory: str, descriptor: int) -> None:
        self.directory, self._descriptor = directory, descriptor

    @classmethod
    def exclusive(cls, directory: str, subject: str, patience: float = _PATIENCE) -> "Hold":
        while True:
            try:
                disk.make_directories(os.path.dirname(directory), 0o700)
                disk.make_directories(directory, 0o700)
                hold = cls._take(directory, subject, fcntl.LOCK_EX, patience)
            except OSError as error:
                raise StorageError.of(error, advice=CHOOSE_ANOTHER) from None
            if hold:
                os.ftruncate(hold._descriptor, 0)
                return hold

    @classmethod
    def shared(cls, directory: str, subject: str) -> "Hold | None":
        """None if there is no such stage."""
        if _is_out_of_reach(os.path.dirname(directory)):
            return None
        return cls._take(directory, subject, fcntl.LOCK_SH, _PATIENCE)

    @classmethod
    def _take(cls, directory: str, subject: str, kind: int, patience: float) -> "Hold | None":
        path, deadline = os.path.join(directory, "lock"), time.monotonic() + patience
        try:
            if os.lstat(directory).st_uid != os.geteuid():
                raise Busy(directory, "this stage is another user's", "Set CKPTFS_STATE_DIR to your own directory")
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT if kind == fcntl.LOCK_EX else os.O_RDONLY, 0o600)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            while not _try_lock(descriptor, kind):
                if mount_point := mounted_at(directory):
                    raise Busy(subject, f"is mounted at {mount_point}", "Use that mount, or unmount it first")
                if time.monotonic() >= deadline:
                    raise Busy(subject, "another ckptfs command is using it", "Try again when that has ended")
                progress.advance(0)
                time.sleep(0.01)
        except BaseException:
            os.close(descriptor)
            raise
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return cls(directory, descriptor)
        os.close(descriptor)  # the last holder removed the stage while we waited
        return None

    def name_mount_point(self, mount_point: str) -> None:
        os.pwrite(self._descriptor, encode(mount_point), 0)

    def release(self, remove: bool = False) -> None:
        try:
            if remove:
                with suppress(OSError):  # what is left holds no edits, and the next holder removes it
                    self.remove_stage()
        finally:
            os.close(self._descriptor)

    def remove_stage(self) -> None:
        # The journal goes first, so that nothing refers to missing bytes; the lock last, as others may then begin.
        for name in sorted(os.listdir(self.directory), key=lambda name: (name == "lock", name != "stage.db")):
            path = os.path.join(self.directory, name)
            if os.path.isdir(path):
                disk.remove_tree(path)
            else:
                disk.unlink(path)
        os.rmdir(self.directory)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def remove_abandoned_private_stages() -> None:
    for directory in stage_directories():
        if os.path.basename(directory).startswith(PRIVATE_PREFIX):
            with suppress(Busy):
                Hold.exclusive(directory, directory, patience=0).release(remove=True)
