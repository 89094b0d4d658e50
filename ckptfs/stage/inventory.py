"""Stages seen from outside, with or without their checkpoints."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from ckptfs import storage
from ckptfs.errors import CkptfsError
from ckptfs.stage import home
from ckptfs.stage.blobs import BlobStore
from ckptfs.stage.history import blobs_of
from ckptfs.stage.journal import Journal, NewerStage
from ckptfs.stage.nodes import is_side
from ckptfs.stage.rows import count_edits
from ckptfs.stage.stage import Stage
from ckptfs.stage.tree import is_marker
from ckptfs.stage.value import Value
from ckptfs.stage.values import file_of
from ckptfs.storage import Source
from ckptfs.tensors.paths import CONTROL_DIRECTORY, decode, is_tensor_file


class StageSummary(NamedTuple):
    directory: str
    checkpoint: str | None = None
    anchor: str | None = None
    # How many drafts it has and tensors' names it has changed, whether or not that makes a net difference.
    entries: int = 0
    problem: str | None = None
    is_newer: bool = False
    fingerprint: str | None = None
    # Whether a commit of it is running or was interrupted.
    is_committing: bool = False

    @property
    def id(self) -> str:
        return os.path.basename(self.directory)

    def size(self) -> int:
        return _size_on_disk(os.path.join(place, name) for place, _, names in os.walk(self.directory) for name in names)

    def is_gone(self) -> bool:
        """Whether its checkpoint is known not to be there. No server is asked."""
        return self.anchor is not None and not storage.is_remote(self.anchor) and not os.path.exists(self.anchor)


def _size_on_disk(paths: Iterable[str]) -> int:
    total = 0
    for path in paths:
        with suppress(FileNotFoundError):
            total += os.lstat(path).st_blocks * 512
    return total


def usage(stage: Stage) -> dict[str, int]:
    """The bytes of disk that staged values take, by what holds them. Shared bytes count for the first holder only."""
    with stage.lock:
        nodes = stage.copy_edits().others
        staged = [(name, content) for name, node in nodes.items() if node for content in node.value.contents]
        contents = [*staged, *stage.loose.items()]
        holders = {
            "edits": blobs_of(content for name, content in contents if is_tensor_file(name) or is_side(name)),
            "scratch": blobs_of(content for _, content in contents),
            "snapshots": stage.snapshots.blobs(),
            "undo": stage.history.blobs(),
        }
    sizes, counted = {}, set[str]()
    for holder, blobs in holders.items():
        paths = {blob.path for blob in blobs} - counted
        sizes[holder] = _size_on_disk(paths)
        counted |= paths
    return sizes


@contextmanager
def looking_at(directory: str) -> Iterator[Stage]:
    """A stage without its checkpoint, and without its lock."""
    with closing(Journal(directory, writable=False)) as journal:
        yield Stage(journal, BlobStore(directory))


def summaries(but: str | None = None) -> Iterator[StageSummary]:
    """Of every stage, except that of the checkpoint named `but`."""
    skipped = but and home.stage_directory(but)
    for directory in home.stage_directories():
        if directory != skipped and not os.path.basename(directory).startswith(home.PRIVATE_PREFIX):
            yield summarise(directory)


def summarise(directory: str) -> StageSummary:
    try:
        with closing(Journal(directory, writable=False)) as journal:
            entries = count_edits(journal)
            entries += sum(is_tensor_file(decode(name)) for (name,) in journal.rows("SELECT name FROM loose"))
            return StageSummary(
                directory,
                journal.setting("checkpoint"),
                journal.setting("anchor"),
                entries,
                fingerprint=journal.setting("fingerprint"),
                is_committing=bool(journal.setting("committing")),
            )
    except CkptfsError as error:
        return StageSummary(directory, problem=str(error), is_newer=isinstance(error, NewerStage))


def linked_checkpoints() -> set[str]:
    """The checkpoints that edits or snapshots in any stage read values from."""
    names: set[str] = set()
    for directory in home.stage_directories():
        with suppress(CkptfsError), looking_at(directory) as stage:
            for nodes in (stage.overlay, *map(stage.snapshots.load, stage.snapshots.created)):
                names.update(link.name for node in nodes.values() if node for link in node.value.links)
    return names


def _is_at_hand(stage: Stage, value: Value) -> bool:
    try:
        for link in value.links:
            link.tensors()
    except CkptfsError:
        return False
    return value.stored_path is None and all(path in stage.base for path in value.paths_read)


def written_files(stage: Stage) -> dict[str, Source]:
    """The files of new values: those written, and those computed from what is still there to be read."""
    names = [name for name, node in stage.overlay.items() if node and _is_at_hand(stage, node.value)]
    files = {name: file_of(stage, name) for name in (*names, *stage.loose) if not is_marker(name)}
    files |= {f"{CONTROL_DIRECTORY}/files/{name}": side.data for name, side in stage.side_edits("file").items()}
    files |= {f"{CONTROL_DIRECTORY}/meta/{path}": side.data for path, side in stage.side_edits("meta").items()}
    return {name: file for name, file in files.items() if file is not None}
