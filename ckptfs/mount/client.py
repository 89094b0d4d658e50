"""Sending a command to the mount that holds a stage."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from ckptfs import storage
from ckptfs.commands.request import Reply, Request
from ckptfs.commands.verb import Data, Streamed
from ckptfs.errors import CkptfsError, StorageError, UsageError
from ckptfs.mount import wire
from ckptfs.storage import progress

# A mount outlives an upgrade. One of the first release reads `verb`, and must refuse it: its replies lack fields.
_NO_VERB = "from-a-later-version"


@contextmanager
def connected(home: str) -> Iterator[IO[bytes] | None]:
    """A connection to the mount that holds a stage, or None if no mount is listening."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            with wire.address(home) as address:
                connection.connect(address)
        except (FileNotFoundError, ConnectionRefusedError):
            yield None
            return
        except OSError as error:
            raise StorageError.of(error, home, "Only the user who made a mount can send it commands") from None
        stream = connection.makefile("rwb")
        try:
            yield stream  # type: ignore[misc]
        finally:
            with suppress(BrokenPipeError):  # closing tries again to send what the mount did not wait for
                stream.close()


def send(stream: IO[bytes], **message: object) -> None:
    stream.write(wire.pack(**message))
    stream.flush()


def receive(stream: IO[bytes]) -> wire.Message:
    try:
        line = stream.readline()
    except ConnectionError:
        line = b""
    if not line.endswith(b"\n"):
        raise StorageError("the mount's process ended without answering", hint="Staged edits are kept: see status")
    return wire.unpack(line)


def ask(home: str, request: Request) -> Reply | None:
    """Have the mount run a request, and return its reply. None if no mount is listening."""
    with ExitStack() as connection:
        stream = connection.enter_context(connected(home))
        if stream is None:
            return None
        urls = [storage.with_secrets(path) for path in request.verb.disk_paths(request.arguments)]
        send(stream, verb=_NO_VERB, command=request.verb.name, arguments=request.arguments, urls=urls)
        try:
            message = _answer(stream)
        except KeyboardInterrupt:
            if request.verb.replaces_files or request.verb.writes_tensors:
                _cancel(stream)
            raise
        except UsageError as error:
            if str(error).startswith(_NO_VERB):
                raise CkptfsError(
                    "the mount was made by an earlier version of ckptfs",
                    hint="Unmount it and mount it again. Staged edits are kept",
                ) from None
            raise
        if "head" in message:
            return Reply(Streamed(message["head"], _batches(stream, connection.pop_all())), message["notices"])
        return Reply(message["data"], message["notices"])


def _answer(stream: IO[bytes]) -> wire.Message:
    while "progress" in (message := receive(stream)):
        label, done, total = message["progress"]
        progress.start(label, total, done)
        if "notice" in message:
            progress.notify(message["notice"])
    rows: dict[str, list[Data]] = {}
    while "rows" in message:
        rows.setdefault(message["field"], []).extend(message["rows"])
        message = receive(stream)
    if rows:
        message["data"] |= rows
    for name in message.get("written", ()):
        progress.note_written(name)
    return message


def _cancel(stream: IO[bytes]) -> None:
    """Ask the mount to stop, and hear whether that came too late. A second Ctrl-C ends the wait."""
    with suppress(CkptfsError, OSError, ValueError):
        with suppress(OSError):  # it may have answered and hung up
            send(stream)
        _answer(stream)


def _batches(stream: IO[bytes], connection: ExitStack) -> Iterator[Data]:
    with connection:
        while "batch" in (message := receive(stream)):
            yield message["batch"]
