"""The one module that knows libfuse 3 from libfuse 2, and mfusepy from fusepy.

Either binding declares the C structures and runs the loop. Its Python wrappers copy every buffer, and lose rename
flags and truncate's handle, so the raw callbacks of `Callbacks` take their place.
"""

import ctypes
import errno
import importlib.util
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

from ckptfs.errors import Unavailable
from ckptfs.mount.callbacks import Callbacks
from ckptfs.tensors.paths import encode, leaf, parent
from ckptfs.vfs.interface import Filesystem, Kernel

INSTALL_ADVICE = "Install it: sudo apt install fuse3, or sudo dnf install fuse3 fuse3-libs"

_LIBFUSE_3 = ("libfuse3.so.3", "libfuse3.so.4")
_LIBFUSE_2 = ("libfuse.so.2",)
_MOST_THREADS = 1000
_ROOT_NODE = 1
# A capability of Linux 6.6 and libfuse 3.16. Without it, a handle that bypasses the page cache has no shared maps.
_DIRECT_IO_ALLOW_MMAP = 1 << 28
_GENERIC_CALLS = {"35": "unlink", "38": "rename", "276": "rename"}
# Linux's numbers for unlink, unlinkat, rename, renameat and renameat2, by machine.
_SYSTEM_CALLS: dict[str, dict[str, Any]] = {
    "x86_64": {"87": "unlink", "263": "unlink", "82": "rename", "264": "rename", "316": "rename"},
    "aarch64": _GENERIC_CALLS,
    "riscv64": _GENERIC_CALLS,
}
_INODES = """
import os, sys
for path in sys.stdin.buffer.read().split(b"\\0"):
    try:
        print(os.stat(path).st_ino)
    except OSError:
        print(0)
"""
_RENAMES = """
import os, sys
for old, new in zip(sys.argv[1::2], sys.argv[2::2]):
    os.rename(old, new)
"""
# A rename waits for calls on the files under it, and might wait for a lock that the kernel holds for the current call.
_RENAME_SECONDS = 5.0
_CALLS = """
    access chmod chown create flush fsync fsyncdir getattr getxattr link listxattr mkdir mknod open opendir read
    readdir readlink release releasedir removexattr rename rmdir setxattr statfs symlink truncate unlink utimens write
"""


def _import_binding() -> Any:
    names = [chosen] if (chosen := os.environ.get("CKPTFS_FUSE_BINDING")) else ["mfusepy", "fusepy"]
    for name in names:
        if name not in ("mfusepy", "fusepy"):
            raise Unavailable(f"CKPTFS_FUSE_BINDING is {name}", hint="Set it to mfusepy or fusepy, or unset it")
        module = "fuse" if name == "fusepy" else name
        if importlib.util.find_spec(module):
            only_2 = name == "fusepy" or os.environ.get("FUSE_LIBRARY_NAME") == "fuse"
            # Naming the library also saves the binding a slow search.
            os.environ["FUSE_LIBRARY_PATH"] = _find_library(_LIBFUSE_2 if only_2 else _LIBFUSE_3 + _LIBFUSE_2)
            return importlib.import_module(module)
    raise Unavailable(f"the Python package {names[0]} is missing", hint=f"Run: pip install {names[0]}")


def _find_library(candidates: tuple[str, ...]) -> str:
    if chosen := os.environ.get("FUSE_LIBRARY_PATH"):
        candidates = (chosen,)
    for candidate in candidates:
        try:
            ctypes.CDLL(candidate).fuse_version()
        except (OSError, AttributeError):
            continue
        return candidate
    raise Unavailable(f"libfuse is missing (looked for {', '.join(candidates)})", hint=INSTALL_ADVICE)


def _keeping_thread_states(call: Callable[..., int]) -> Callable[..., int]:
    """Python makes and frees a thread state around each callback from C, unless the thread holds on to one.

    That state is never freed, so this is only for libfuse 3, which can be told to keep its idle threads.
    """
    this_thread = threading.local()

    def wrapper(*arguments: Any) -> int:
        if not this_thread.__dict__:
            this_thread.state = ctypes.pythonapi.PyGILState_Ensure()
        return call(*arguments)

    return wrapper


def _writes_made_by(thread: int) -> int:
    """How many write calls one of our threads has made; 0 if it has ended, or the kernel does not count."""
    try:
        with open(f"/proc/self/task/{thread}/io") as counts:
            return next((int(line.split()[1]) for line in counts if line.startswith("syscw:")), 0)
    except OSError:
        return 0


class Fuse(Kernel):
    def __init__(self) -> None:
        self._module = _import_binding()
        self._library = self._module._libfuse
        number = self._library.fuse_version()
        self.version: tuple[int, int] = divmod(number, 100 if number >= 100 else 10)
        self._is_3 = self.version[0] >= 3
        self._session: ctypes.c_void_p | None = None
        self._mount_point = ""
        self._system_calls = _SYSTEM_CALLS.get(os.uname().machine)
        self.was_mounted = False

    def describe(self) -> str:
        binding = "fusepy" if self._module.__name__ == "fuse" else "mfusepy"
        return f"libfuse {self.version[0]}.{self.version[1]} through {binding}"

    def caller(self) -> int:
        context = self._library.fuse_get_context()
        return int(context.contents.pid) if context and context.contents.fuse else -threading.get_ident()

    def lineage(self) -> Iterator[Hashable]:
        """Each one's number and when it started, since numbers are used again."""
        caller = self.caller()
        with suppress(OSError):
            with open(f"/proc/{caller}/status", "rb") as status:
                number = next(int(line.split()[1]) for line in status if line.startswith(b"Tgid:"))
            while number:
                with open(f"/proc/{number}/stat", "rb") as status:
                    fields = status.read().rpartition(b")")[2].split()
                yield number, fields[19]
                number = int(fields[1])
        yield caller

    def system_call(self) -> Literal["unlink", "rename"] | None:
        for _ in range(20):
            if not self._system_calls:
                break
            try:
                with open(f"/proc/{self.caller()}/syscall") as state:
                    number = state.read().partition(" ")[0].strip()
            except OSError as error:
                if isinstance(error, PermissionError):  # as under Yama, which logs each attempt
                    self._system_calls = None
                break
            if number != "running":
                return (self._system_calls or {}).get(number)
            time.sleep(0.0005)  # it has sent its request, and has yet to fall asleep
        return None

    def watch_answer(self) -> Callable[[], bool]:
        # The thread that serves a call answers it with a write to /dev/fuse.
        thread = threading.get_native_id()
        writes = _writes_made_by(thread)
        return (lambda: _writes_made_by(thread) != writes) if writes else super().watch_answer()

    def is_interrupted(self) -> bool:
        return bool(self._library.fuse_interrupted())

    def invalidate(self, names: Collection[str], open_names: Collection[str]) -> None:
        if self._is_3:
            for name in names:
                if session := self._session:
                    self._library.fuse_invalidate_path(session, b"/" + encode(name))
        elif open_names and self._session:
            # Opening a changed file drops its pages, and closing any file writes them back. Another process does it.
            paths = [os.path.join(self._mount_point, name) for name in open_names]
            script = 'for path; do true < "$path"; done'
            subprocess.run(["sh", "-c", script, "sh", *paths], stderr=subprocess.DEVNULL, check=False)

    def invalidate_directory(self, name: str) -> bool:
        session = self._session
        return (
            not (self._is_3 and session)
            or self._library.fuse_invalidate_path(session, b"/" + encode(name)) != -errno.ENOENT
        )

    def forget(self, names: Collection[str]) -> None:
        if not (self._is_3 and names and self._session):
            return
        numbers = self._node_numbers({parent(name) for name in names})
        self._library.fuse_get_session.restype = ctypes.c_void_p
        for name in names:
            if (session := self._session) and (number := numbers[parent(name)]):
                low_level, entry = ctypes.c_void_p(self._library.fuse_get_session(session)), encode(leaf(name))
                self._library.fuse_lowlevel_notify_inval_entry(
                    low_level, ctypes.c_uint64(number), entry, ctypes.c_size_t(len(entry))
                )

    def move(self, names: Mapping[str, str]) -> bool:
        paths = [os.path.join(self._mount_point, name) for pair in names.items() for name in pair]
        try:
            child = subprocess.Popen([sys.executable, "-IS", "-c", _RENAMES, *paths], stderr=subprocess.DEVNULL)
        except OSError:
            return True
        (waiter := threading.Thread(target=child.wait, daemon=True)).start()
        waiter.join(_RENAME_SECONDS)
        return not waiter.is_alive()

    def _node_numbers(self, directories: set[str]) -> dict[str, int]:
        """libfuse tells a node's number only to callers, as its inode. So another process asks. 0 is unknown."""
        asked = list(directories - {""})
        if not asked:
            return {"": _ROOT_NODE}
        paths = b"\0".join(encode(os.path.join(self._mount_point, name)) for name in asked)
        answer = subprocess.run([sys.executable, "-IS", "-c", _INODES], input=paths, capture_output=True, check=True)
        return {"": _ROOT_NODE, **dict(zip(asked, map(int, answer.stdout.split()), strict=True))}

    def serve(
        self, filesystem: Filesystem, mount_point: str, space: str, on_ready: Callable[[], None], **options: object
    ) -> None:
        """Returns once unmounted. `space` is the directory whose disk statfs reports. Raises RuntimeError."""
        self._mount_point = mount_point
        callbacks = Callbacks(
            filesystem, mount_point, space, self._module.c_stat, filler_flags=(0,) if self._is_3 else ()
        )

        if may_drop_statx := self.version >= (3, 18):
            from ckptfs.mount.statx import main_without_statx

            self._module.fuse_main_real = partial(main_without_statx, self._library, on_ready)

        def init(connection: Any, config: Any = None) -> None:
            if self.version >= (3, 16) and connection.contents.capable & _DIRECT_IO_ALLOW_MMAP:
                connection.contents.want |= _DIRECT_IO_ALLOW_MMAP
                callbacks.reading.can_map_direct_handles = True
            if config:
                config.contents.nullpath_ok = True
                if self.version >= (3, 11):
                    config.contents.no_rofd_flush = True  # np.load closes a file twice, and each is a round trip
            self._session = ctypes.c_void_p(self._library.fuse_get_context().contents.fuse)
            self.was_mounted = True
            if not may_drop_statx:
                on_ready()

        def destroy(_: Any) -> None:
            self._session = None

        calls: dict[str, Any] = {name: getattr(callbacks, name) for name in _CALLS.split()}
        calls |= {"init": init, "destroy": destroy}
        # With no paths for calls on handles, they work even after the file's directory is removed.
        declared = SimpleNamespace(use_ns=True, flag_nullpath_ok=1, flag_nopath=1, **calls)
        calls |= {"fgetattr": callbacks.getattr, "ftruncate": callbacks.truncate}
        wrapper = _keeping_thread_states(callbacks.guarded) if self._is_3 else callbacks.guarded
        members = {self._method_name(name): staticmethod(call) for name, call in calls.items()}
        raw = type("RawFuse", (self._module.FUSE,), {**members, "_wrapper": staticmethod(wrapper)})
        try:
            raw(
                declared,
                encode(mount_point).decode("latin-1"),
                encoding="latin-1",
                **self._options(filesystem),
                **options,
            )
        finally:
            self._session = None
            signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # libfuse 2 leaves it fatal

    def _method_name(self, call: str) -> str:
        versioned = f"{call}_fuse_{self.version[0]}"
        return versioned if hasattr(self._module.FUSE, versioned) else call

    def _options(self, filesystem: Filesystem) -> dict[str, object]:
        options = {"foreground": True, "noatime": True, "negative_timeout": 0}
        if not self._is_3:
            # It cannot be told to forget, so the kernel must not remember.
            return {**options, "entry_timeout": 0, "attr_timeout": 0, "big_writes": True, "atomic_o_trunc": True}
        # Calls that wait for a commit must leave threads for those that the commit waits for.
        threads = {"max_threads": _MOST_THREADS} if self.version >= (3, 12) else {}
        timeouts = {"entry_timeout": 60 if filesystem.reports_lost_names else 0.1, "attr_timeout": 60}
        return {**options, **timeouts, "max_idle_threads": _MOST_THREADS, **threads}
