"""The daemon's end of the socket. Only the owner can reach it, and hanging up cancels a command."""

import os
import select
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from ckptfs.commands.request import Reply, Request
from ckptfs.commands.table import find_verb
from ckptfs.errors import CkptfsError
from ckptfs.mount import wire
from ckptfs.storage.progress import Progress

_PROGRESS_INTERVAL = 0.1


class Server:
    def __init__(self, home: str, run: Callable[[Request, Progress], Reply]) -> None:
        self._run, self._path = run, os.path.join(home, wire.SOCKET_NAME)
        self._waiting_for_end: list[socket.socket] = []
        self._serving: set[threading.Thread] = set()
        self._is_stopping = False
        self._listener = socket.socket(socket.AF_UNIX)
        with suppress(FileNotFoundError):
            os.unlink(self._path)
        with wire.address(home) as address:
            self._listener.bind(address)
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
                    connection.sendall(self._answer(wire.unpack(line), connection))
        finally:
            self._serving.discard(threading.current_thread())

    def _answer(self, message: wire.Message, connection: socket.socket) -> bytes:
        if "verb" not in message:
            self._waiting_for_end.append(connection.dup())
            return wire.pack()
        try:
            reply = self._run(Request(find_verb(message["verb"]), message["arguments"]), self._watcher(connection))
            return wire.pack(data=reply.data, notices=reply.notices)
        except Exception as error:
            if not isinstance(error, CkptfsError):
                traceback.print_exc()
            return wire.pack_error(error)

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

        return Progress(on_change=report, is_cancelled=lambda: self._is_stopping or bool(hang_up.poll(0)))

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
