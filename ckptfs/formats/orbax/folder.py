"""The files of one Orbax tree by name: those on a disk or a server, or those that a commit is about to write."""

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from ckptfs import storage
from ckptfs.errors import Corrupt
from ckptfs.formats.discovery.directory import is_directory, is_file
from ckptfs.formats.discovery.unrecognised import refuse_placeholder
from ckptfs.storage import File, Source
from ckptfs.tensors import limits
from ckptfs.tensors.paths import join
from ckptfs.tensors.ranges import Concatenation, Memory, Sized

# The temporary files and the backups of ckptfs.
_OURS = re.compile(r"\..*\.ckptfs-.*|\.ckptfs-backup|.*\.bak[0-9]*", re.DOTALL)
_NO_NAMES = frozenset({"", ".", ".."})
_DEEPEST = 80
_LARGEST_JSON = 256 << 20
_LARGEST_PLAIN = 64 << 10
AGAIN = "Copy or download the checkpoint again"


def is_plain_name(name: str) -> bool:
    """Whether it leads to a file within the directory."""
    return "\0" not in name and _NO_NAMES.isdisjoint(name.split("/"))


def files_under(directory: str, within: str = "") -> Iterator[str]:
    limits.check(f"{directory}: the depth of its subdirectories", within.count("/"), _DEEPEST)
    for name in sorted(storage.list_directory(posixpath.join(directory, within) if within else directory)):
        if not _OURS.fullmatch(name):
            path = posixpath.join(directory, inner := join(within, name))
            if is_directory(path):
                yield from files_under(directory, inner)
            elif is_file(path):
                yield inner


class Folder:
    def __init__(self, directory: str, files: Mapping[str, Source] | None = None) -> None:
        """With `files`, it holds those and nothing is looked for in `directory`."""
        self.directory, self._given = directory, files
        # By path. A subfolder shares it.
        self.opened: dict[str, File] = {}

    def subfolder(self, name: str) -> "Folder":
        if not name:
            return self
        inner = Folder(self.path(name), None if self._given is None else within(name, self._given))
        inner.opened = self.opened
        return inner

    def path(self, name: str) -> str:
        return posixpath.join(self.directory, name)

    def get(self, name: str) -> Source | None:
        if self._given is not None:
            return self._given.get(name)
        if (path := self.path(name)) not in self.opened and is_plain_name(name) and is_file(path):
            self.opened[path] = storage.open_file(path, len(self.opened) + 1)
        return self.opened.get(path)

    def put_last(self, names: Iterable[str]) -> None:
        """Give those that exist the next places in `opened`. A fingerprint has that order, and stages store it."""
        for name in names:
            if self.get(name) and (path := self.path(name)) in self.opened:
                self.opened[path] = self.opened.pop(path)

    def __getitem__(self, name: str) -> Source:
        return self.get(name) or storage.open_file(self.path(name))

    def json_source(self, name: str) -> Source:
        """A JSON file that is not too large to parse."""
        file = self[name]
        limits.check(f"{self.path(name)}: the size of this file", file.size, _LARGEST_JSON)
        if isinstance(file, File):
            refuse_placeholder(file)
        return file

    def json(self, name: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
        """What the file holds. An empty object if there is no such file."""
        if self.get(name) is None:
            return {}
        file = self.json_source(name)
        try:
            return json.loads(file.read(), object_hook=object_hook)
        except (ValueError, RecursionError):
            raise Corrupt(self.path(name), "is not valid JSON", AGAIN) from None

    @cached_property
    def names(self) -> list[str]:
        return list(files_under(self.directory) if self._given is None else self._given)


def within(directory: str, files: Mapping[str, Source]) -> dict[str, Source]:
    """Those of `files` that are in `directory`, by their names there."""
    prefix = f"{directory}/" if directory else ""
    return {name.removeprefix(prefix): file for name, file in files.items() if name.startswith(prefix)}


class _Compressed(Sized):
    def __init__(self, data: bytes) -> None:
        import cramjam

        super().__init__(len(data))
        self._snappy, self._stored = cramjam.snappy, bytes(cramjam.snappy.compress_raw(data))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = memoryview(self._snappy.decompress_raw(self._stored))[offset : offset + len(buffer)]


def kept_small(pieces: Iterable[bytes]) -> Source:
    """The pieces end to end, compressed until they are read. An index of many arrays is large, and mostly repeats."""
    return Concatenation([_Compressed(piece) if len(piece) > _LARGEST_PLAIN else Memory(piece) for piece in pieces])
