"""GGUF as a Format: telling which model a file names."""

import posixpath
from collections.abc import Collection, Sequence

from ckptfs import storage
from ckptfs.errors import Blocked, FormatError, Refused, UsageError
from ckptfs.formats.discovery.directory import file_at, is_file
from ckptfs.formats.discovery.interface import DiscoverableFormat, Save
from ckptfs.formats.gguf.filenames import MAGIC, SUFFIX, alias, parts_named_like, stem_of
from ckptfs.formats.interface import Checkpoint, Contents, Location, Options
from ckptfs.formats.publication import Detour, Publication


class GgufFormat(DiscoverableFormat):
    name = "gguf"
    extensions = (SUFFIX,)
    # Beside checkpoints of another format these are exports.
    step_rank = 2

    def locate(self, path: str) -> Location | None:
        """Any part names the whole model, even one that is damaged or missing."""
        first, file = parts_named_like(path)[0], file_at(path)
        if first != path and _is_gguf(file_at(first)) and not (file and _is_whole(file)):
            return super().target(first)
        return super().target(path) if _is_gguf(file) else None

    def open(self, location: Location, options: Options) -> Checkpoint:
        from ckptfs.formats.gguf.checkpoint import GgufCheckpoint

        return GgufCheckpoint(location, options.raw)

    def target(self, path: str, max_shard_size: int | None = None) -> Location:
        if (first := parts_named_like(path)[0]) != path:
            raise UsageError(path, "a split model goes by its first part", f"Name {posixpath.basename(first)}")
        return super().target(path)

    def create(self, target: Location, contents: Contents, max_shard_size: int | None = None) -> Publication:
        raise Refused(
            target.name,
            "ckptfs does not write that format from another, which lacks the architecture and vocabulary",
            "Use llama.cpp's convert_hf_to_gguf.py",
        )

    def occupants(self, target: Location) -> list[str]:
        return [name for name in parts_named_like(target.anchor) if storage.stat(target.path(name))]

    def owns(self, location: Location, name: str) -> bool:
        return any(name in (part, alias(part)) for part in parts_named_like(location.anchor))

    def detour(self, anchor: storage.File, target: Location, shards: Sequence[str]) -> Detour:
        from ckptfs.formats.gguf.checkpoint import GgufCheckpoint

        whole = GgufCheckpoint(super().target(anchor.path), raw=True).merged(target.anchor, [])
        return Detour({alias(name): name for name in shards}, whole.write)

    def saves_in(self, directory: str, names: Collection[str]) -> list[Save]:
        saves, seen = [], set()
        for name in sorted(name for name in names if name.lower().endswith(SUFFIX)):
            if name in seen:
                continue
            seen.update(parts := parts_named_like(name))
            files, title = tuple(part for part in parts if part in names), stem_of(name) + SUFFIX
            if len(parts) == 1:
                saves.append(Save(self, name, files))
            elif is_file(first := posixpath.join(directory, parts[0])):
                saves.append(Save(self, name if title in names else title, files, super().target(first)))
            else:
                saves.append(Save(self, name if title in names else title, files, lacks=parts[0]))
        return saves


def _is_gguf(file: storage.File | None) -> bool:
    return file is not None and file.read(0, len(MAGIC)) == MAGIC


def _is_whole(file: storage.File) -> bool:
    """Whether it is a model by itself, whatever its name suggests."""
    from ckptfs.formats.gguf.file import PART_NUMBER, GgufFile

    try:
        return not GgufFile(file).integer(PART_NUMBER)
    except (FormatError, Blocked):
        return False


FORMAT = GgufFormat()
