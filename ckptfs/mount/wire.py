"""Messages between the daemon and its clients: one JSON object a line, over a socket in the stage's directory."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ckptfs import errors, messages
from ckptfs.errors import CkptfsError, Unavailable

SOCKET_NAME = "socket"
Message = dict[str, Any]


@contextmanager
def address(home: str) -> Iterator[str]:
    """A socket's address has room for 107 bytes, so it goes by a descriptor of its directory."""
    descriptor = os.open(home, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET_NAME}"
    finally:
        os.close(descriptor)


def bind(listener: socket.socket, home: str) -> None:
    try:
        with address(home) as place:
            listener.bind(place)
    except OSError as error:
        with suppress(OSError):  # exFAT leaves a plain file
            os.unlink(os.path.join(home, SOCKET_NAME))
        raise Unavailable(
            os.path.dirname(home),
            f"cannot hold the socket that a mount needs ({error.strerror})",
            "Set CKPTFS_STATE_DIR to a directory on a Linux filesystem with room",
        ) from None


def pack(**message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"


def pack_error(error: Exception) -> bytes:
    if isinstance(error, CkptfsError):
        return pack(error=str(error), kind=type(error).__name__, parts=messages.Message(error).to_json())
    return pack(error=f"the mount failed unexpectedly: {error!r}", kind=CkptfsError.__name__)


def unpack(line: bytes) -> Message:
    """Decode a message, and raise the error that it carries, if any."""
    message: Message = json.loads(line)
    if "error" in message:
        said = messages.Message.from_json(message["parts"]) if "parts" in message else message["error"]
        raise getattr(errors, message["kind"], CkptfsError)(said)
    return message
