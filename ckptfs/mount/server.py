"""The daemon's end of the socket. Only the owner can reach it, and hanging up or sending more cancels a command."""

import os
import select
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from ckptfs import storage
from ckptfs.commands.request import Reply, Request
from ckptfs.commands.table import find_verb
from ckptfs.commands.verb import Rows, Streamed
from ckptfs.errors import CkptfsError
from ckptfs.mount import wire
from ckptfs.storage.progress import Progress, noting_written

_PROGRESS_INTERVAL = 0.1
_ROWS_AT_ONCE = 1000


class Server:
    def __init__(self, home: str, run: Callable[[Request, Progress], Reply]) -> None:
        self._run, self._path = run, os.path.join(home, wire.SOCKET_NAME)
        self._waiting_for_end: list[socket.socket] = []
        self._serving: set[threading.Thread] = set()
        self._is_stopping = False
        self._listener = socket.socket(socket.AF_UNIX)
        with suppress(FileNotFoundError):
            os.unlink(self._path)
        wire.bind(self._listener, home)
        os.chmod(self._path, 0o600)
        self._listener.listen(64)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                thread = threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True)
                self._serving.add(thread)
                thread.start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, connection.makefile("rb") as reader, suppress(OSError):
                if line := reader.readline():
                    for answer in self._answers(wire.unpack(line), connection):
                        self._send(connection, answer)
        finally:
            self._serving.discard(threading.current_thread())

    def _send(self, connection: socket.socket, answer: bytes) -> None:
        """A client that has stopped reading, as under a pager, must not hold up unmounting."""
        unsent = memoryview(answer)
        connection.settimeout(_PROGRESS_INTERVAL)
        while unsent:
            try:
                unsent = unsent[connection.send(unsent) :]
            except TimeoutError:
                if self._is_stopping:
                    raise

    def _answers(self, message: wire.Message, connection: socket.socket) -> Iterator[bytes]:
        if "verb" not in message:
            self._waiting_for_end.append(connection.dup())
            yield wire.pack()
            return
        try:
            for url in message.get("urls", ()):
                storage.name_of(url)  # which keeps its secrets for the arguments that name it
            is_first_release = "command" not in message
            verb = find_verb(message["verb" if is_first_release else "command"], internal=True)
            request = Request(verb, message["arguments"])
            with noting_written() as written:
                reply = self._run(request, self._watcher(connection))
            if isinstance(reply.data, Streamed):
                yield wire.pack(head=reply.data.head, notices=reply.notices)
                yield from (wire.pack(batch=batch) for batch in reply.data.batches)
                yield wire.pack()
            else:
                data = reply.data
                for field, rows in reply.data.items() if isinstance(data, dict) else ():
                    if isinstance(rows, Rows) and is_first_release:
                        data = data | {field: list(rows)}
                    elif isinstance(rows, Rows):  # they go ahead, a few at a time
                        data, rest = data | {field: []}, iter(rows)
                        while some := list(islice(rest, _ROWS_AT_ONCE)):
                            yield wire.pack(field=field, rows=some)
                yield wire.pack(data=data, notices=reply.notices, written=written)
        except Exception as error:
            if not isinstance(error, CkptfsError):
                traceback.print_exc()
            yield wire.pack_error(error)

    def _watcher(self, connection: socket.socket) -> Progress:
        last_report = time.monotonic()
        hang_up, has_room = select.poll(), select.poll()
        hang_up.register(connection, select.POLLIN)
        has_room.register(connection, select.POLLOUT)

        def report(progress: Progress) -> None:
            nonlocal last_report
            if time.monotonic() - last_report >= _PROGRESS_INTERVAL:
                last_report = time.monotonic()
                # A client that has been suspended must not hold up its commit.
                if has_room.poll(0):
                    with suppress(OSError):
                        connection.sendall(wire.pack(progress=[progress.label, progress.done, progress.total]))

        def notify(notice: str) -> None:
            with suppress(OSError):
                connection.sendall(wire.pack(progress=["", 0, 0], notice=notice))

        return Progress(
            on_change=report, is_cancelled=lambda: self._is_stopping or bool(hang_up.poll(0)), on_notice=notify
        )

    def stop(self) -> None:
        """Take no more commands, cancel those that have not taken effect, and wait for them."""
        self._is_stopping = True
        with suppress(OSError):
            os.unlink(self._path)
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for thread in list(self._serving):
            if thread.is_alive():
                thread.join(timeout=60)

    def announce_end(self, message: bytes) -> None:
        for connection in self._waiting_for_end:
            with connection, suppress(OSError):
                connection.sendall(message)
