"""The `.ckptfs` directory: a file that takes commands, reports, and the tree as it is on disk."""

import os
import stat
import time
from collections.abc import Mapping

from ckptfs.commands.request import HelpWanted, Request, output_lines, parse, split_words
from ckptfs.commands.table import find_verb
from ckptfs.commands.verb import Place, Streamed
from ckptfs.errors import CkptfsError, UsageError
from ckptfs.storage.progress import Progress
from ckptfs.tensors.paths import decode, encode, join
from ckptfs.tensors.ranges import Memory
from ckptfs.text import printable
from ckptfs.vfs.interface import (
    DIRECTORY,
    READ_ONLY,
    WRITABLE,
    Attributes,
    Filesystem,
    FixedHandle,
    Handle,
    Kernel,
    no_such_file,
    read_from,
    wants_to_write,
)
from ckptfs.vfs.name_links import NameLinks
from ckptfs.vfs.runner import BASE_DIRECTORY, Runner
from ckptfs.vfs.sides import SIDE_DIRECTORIES
from ckptfs.vfs.views import AS, PREVIEW

# File name -> its verb, and whether it is JSON.
_REPORTS = {"status": ("status", False), "status.json": ("status", True), "tensors": ("tensors", False)}
# A shorter write is not a piece of a longer one, so it ends a command.
_SHORT_WRITE = 512
_LONGEST_COMMAND = 1 << 20
# A reply is held in memory.
_LONGEST_STREAM = 4 << 20


class ControlDirectory(Filesystem):
    def __init__(self, runner: Runner, kernel: Kernel, names: NameLinks) -> None:
        self._runner, self._kernel, self._names = runner, kernel, names
        self.latest_reply = b""

    def _base(self, name: str) -> tuple[Filesystem, str] | None:
        first, _, rest = name.partition("/")
        if first == "names":
            return self._names, rest
        if first != "base":
            return None
        if rest:
            self._runner.base_names.add(join(BASE_DIRECTORY, rest))
        return self._runner.base, rest

    def attributes(self, name: str) -> Attributes:
        if base := self._base(name):
            return base[0].attributes(base[1])
        if name and name != "control" and name not in _REPORTS:
            raise no_such_file(name)
        return Attributes(WRITABLE if name == "control" else READ_ONLY if name else DIRECTORY, 0, time.time_ns())

    def listing(self, name: str) -> Mapping[str, int]:
        if base := self._base(name):
            return base[0].listing(base[1])
        return {
            "base": stat.S_IFDIR,
            "names": stat.S_IFDIR,
            **dict.fromkeys([*SIDE_DIRECTORIES, PREVIEW, AS], stat.S_IFDIR),
            **dict.fromkeys(["control", *_REPORTS], stat.S_IFREG),
        }

    def extended_attributes(self, name: str) -> Mapping[str, str]:
        base = self._base(name)
        return base[0].extended_attributes(base[1]) if base else {}

    def read_link(self, name: str) -> str:
        base = self._base(name)
        return base[0].read_link(base[1]) if base else super().read_link(name)

    def open(self, name: str, flags: int) -> Handle:
        if base := self._base(name):
            return base[0].open(base[1], flags)
        attributes = self.attributes(name)
        if name == "control":
            is_writer = wants_to_write(flags)
            return _ControlHandle(self) if is_writer else FixedHandle(Memory(self.latest_reply), attributes, True)
        if wants_to_write(flags):
            raise self.read_only(name)
        verb, as_json = _REPORTS[name]
        return FixedHandle(Memory(self._reply_to(Request(find_verb(verb), {}, as_json))), attributes, True)

    def create(self, name: str, flags: int) -> Handle:
        return self.open(name, flags & ~os.O_CREAT) if name == "control" else super().create(name, flags)

    def truncate(self, name: str, size: int) -> None:
        if name != "control":
            raise self.read_only(name)

    def obey(self, line: str) -> bytes:
        words = split_words(line.lstrip("\ufeff"))
        try:
            return self._reply_to(parse(words, Place(has_working_directory=False))) if words else b""
        except HelpWanted as wanted:
            return f"{wanted}\n".encode()

    def _reply_to(self, request: Request) -> bytes:
        reply = self._runner.run(request, Progress(is_cancelled=self._kernel.is_interrupted))
        text = bytearray()
        for piece in output_lines(request, reply.data):
            text += encode(piece)
            if len(text) > _LONGEST_STREAM and isinstance(reply.data, Streamed):
                raise UsageError(request.verb.name, "too much for a reply here", "Use a slice, or the command line")
        return bytes(text)


class _ControlHandle(Handle):
    direct_io = True

    def __init__(self, directory: ControlDirectory) -> None:
        self._directory = directory
        self._unfinished = b""
        self._failure: CkptfsError | None = None
        self._reply, self._replied = b"", 0

    def attributes(self) -> Attributes:
        return self._directory.attributes("control")

    def read_into(self, offset: int, buffer: memoryview) -> int:
        # Writing has moved the caller's offset, so the reply is a stream. Seeking to 0 starts it again.
        start = self._replied if offset else 0
        count = read_from(Memory(self._reply), start, buffer)
        self._replied = start + count
        return count

    def write(self, offset: int, data: memoryview) -> None:
        if self._failure:
            raise self._failure  # a shell goes on after a failed line, and the next may be `commit`
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if len(data) < _SHORT_WRITE or len(self._unfinished) > _LONGEST_COMMAND:
            lines, self._unfinished = [*lines, self._unfinished], b""
        self._obey(lines)

    def truncate(self, size: int) -> None:
        pass

    def flush(self) -> None:
        line, self._unfinished = self._unfinished, b""
        if not self._failure:
            self._obey([line])

    def _obey(self, lines: list[bytes]) -> None:
        if not any(map(bytes.strip, lines)):
            return
        self._reply, self._replied = self._reply[self._replied :], 0
        try:
            for line in lines:
                if len(line) > _LONGEST_COMMAND:
                    raise UsageError(f"a command has at most {_LONGEST_COMMAND:,} bytes")
                self._reply += self._directory.obey(decode(line))
        except CkptfsError as error:
            self._failure = error
            self._reply += f"error: {printable(str(error))}\n".encode()
            raise
        finally:
            self._directory.latest_reply = self._reply
