"""Mounting with libfuse 3.18, which never answers a `statx` request if it was built without that call, as conda's is.

The caller, which may be `stat` or the safetensors library, then hangs and cannot be killed. The kernel stops asking
after one ENOSYS. So a child process provokes the request, and we answer it before libfuse's own loop begins.
"""

import ctypes
import errno
import os
import select
import struct
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_uint, c_void_p
from typing import Any

_STATX = 52
# The kernel hands over a request only to a buffer that the largest would fit.
_LARGEST_REQUEST = 32 << 20
_POLL_MILLISECONDS = 2
# It asks for the time of birth (0x800), which no other request gives.
_CALL = """
import ctypes, os, sys
ctypes.CDLL(None).statx(-100, os.fsencode(sys.argv[1]), 0, 0x800, ctypes.create_string_buffer(256))
"""


class _Arguments(ctypes.Structure):
    _fields_ = (("argc", c_int), ("argv", c_void_p), ("allocated", c_int))


class _CommandLine(ctypes.Structure):
    _fields_ = (
        ("flags", c_int * 4),
        ("mount_point", c_char_p),
        ("more_flags", c_int * 3),
        ("max_idle_threads", c_uint),
        ("max_threads", c_uint),
    )


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("flags", c_int),
        ("memory", c_char_p),
        ("descriptor", c_int),
        ("position", c_int64),
        ("capacity", c_size_t),
    )


def main_without_statx(
    library: Any, on_ready: Callable[[], None], argc: int, argv: Any, operations: Any, size: int, _data: None
) -> int:
    """libfuse's `fuse_main_real`, step by step. It mounts, serves until unmounted, and returns 0 if all went well."""
    for function in (library.fuse_new_31, library.fuse_get_session, library.fuse_loop_cfg_create):
        function.restype = c_void_p
    arguments, line = _Arguments(argc, ctypes.addressof(argv)), _CommandLine()
    if library.fuse_parse_cmdline_312(byref(arguments), byref(line)):
        return 1
    if not (fuse := c_void_p(library.fuse_new_31(byref(arguments), operations, c_size_t(size), None))):
        return 1
    with ExitStack() as at_the_end:
        at_the_end.callback(library.fuse_destroy, fuse)
        if library.fuse_mount(fuse, line.mount_point):
            return 1
        at_the_end.callback(library.fuse_unmount, fuse)
        session = c_void_p(library.fuse_get_session(fuse))
        library.fuse_set_signal_handlers(session)
        at_the_end.callback(library.fuse_remove_signal_handlers, session)
        _decline_statx(library, session, line.mount_point)
        on_ready()
        threads = c_void_p(library.fuse_loop_cfg_create())
        library.fuse_loop_cfg_set_max_threads(threads, line.max_threads)
        library.fuse_loop_cfg_set_idle_threads(threads, line.max_idle_threads)
        return int(library.fuse_loop_mt_312(fuse, threads))


def _decline_statx(library: Any, session: c_void_p, mount_point: bytes) -> None:
    device = library.fuse_session_fd(session)
    child = subprocess.Popen([sys.executable, "-IS", "-c", _CALL, mount_point], stderr=subprocess.DEVNULL)
    (requests := select.poll()).register(device, select.POLLIN)
    while child.poll() is None:
        if requests.poll(_POLL_MILLISECONDS):
            request = os.read(device, _LARGEST_REQUEST)
            _, opcode, number = struct.unpack_from("IIQ", request)
            if opcode == _STATX:
                os.write(device, struct.pack("IiQ", 16, -errno.ENOSYS, number))
            else:
                library.fuse_session_process_buf(session, byref(_Buffer(len(request), memory=request)))
