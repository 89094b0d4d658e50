"""Stages seen from outside, with or without their checkpoints."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass

from ckptfs.errors import CkptfsError
from ckptfs.stage import home
from ckptfs.stage.blobs import BlobStore
from ckptfs.stage.content import Content
from ckptfs.stage.journal import Journal, NewerStage
from ckptfs.stage.stage import Stage
from ckptfs.stage.tree import is_marker
from ckptfs.stage.values import file_of
from ckptfs.storage import Source
from ckptfs.tensors.paths import decode, is_tensor_file


@dataclass(frozen=True)
class StageSummary:
    directory: str
    checkpoint: str | None = None
    anchor: str | None = None
    # How many drafts it has and tensors' names it has changed, whether or not that makes a net difference.
    entries: int = 0
    problem: str | None = None
    is_newer: bool = False

    @property
    def id(self) -> str:
        return os.path.basename(self.directory)

    def size(self) -> int:
        total = 0
        for directory, _, names in os.walk(self.directory):
            for name in names:
                with suppress(FileNotFoundError):
                    total += os.lstat(os.path.join(directory, name)).st_blocks * 512
        return total


def summaries() -> Iterator[StageSummary]:
    for directory in home.stage_directories():
        if not os.path.basename(directory).startswith(home.PRIVATE_PREFIX):
            yield summarise(directory)


def summarise(directory: str) -> StageSummary:
    try:
        with closing(Journal(directory, writable=False)) as journal:
            entries = journal.rows("SELECT count(*) FROM tensors")[0][0]
            entries += sum(is_tensor_file(decode(name)) for (name,) in journal.rows("SELECT name FROM loose"))
            return StageSummary(directory, journal.setting("checkpoint"), journal.setting("anchor"), entries)
    except CkptfsError as error:
        return StageSummary(directory, problem=str(error), is_newer=isinstance(error, NewerStage))


def written_files(directory: str) -> dict[str, Source]:
    """The files whose bytes are in the stage itself, and so need no checkpoint."""
    with closing(Journal(directory, writable=False)) as journal:
        stage = Stage(journal, BlobStore(directory))
    names = [name for name, node in stage.overlay.items() if node and isinstance(node.value, Content)]
    files = {name: file_of(stage, name) for name in (*names, *stage.loose) if not is_marker(name)}
    return {name: file for name, file in files.items() if file is not None}
