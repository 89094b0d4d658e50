"""What a format provides so that its checkpoints are found in a directory, as the steps of a training run."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ckptfs.errors import CkptfsError
from ckptfs.formats.interface import Checkpoint, Format, Location
from ckptfs.formats.publication import Publication
from ckptfs.storage import File


class Save(NamedTuple):
    """The files of one checkpoint among a directory's, told by their names. All names are relative to it."""

    # None if the name does not suggest one.
    format: "DiscoverableFormat | None"
    name: str
    # The anchor first.
    files: tuple[str, ...]
    # Given if the names leave no doubt of it.
    location: Location | None = None
    # The anchor, if that is not there.
    lacks: str | None = None
    # What its writer makes on the way and removes at the end.
    unfinished: tuple[str, ...] = ()


class Mention(NamedTuple):
    """One path in a run's state file."""

    written: str
    # The name in the run's directory that it stands for, if there is one.
    step: str | None = None
    # What leads there, if `written` leads a loader elsewhere.
    corrected: str | None = None
    # Seconds since the epoch.
    time: float | None = None


class RunState(ABC):
    """The file in which a trainer lists its steps."""

    file: File
    # Oldest first. The last is the one to resume from. There are none if the file cannot be read.
    mentions: Sequence[Mention]
    # What is wrong with its form.
    flaw: str | None
    # Steps that another such file resumes from, each with the name of that file.
    named_elsewhere: Mapping[str, str]

    @abstractmethod
    def mention_of(self, name: str) -> Mention | None:
        """How it would list the save called `name`, if it can."""

    @abstractmethod
    def listing(self, mentions: Sequence[Mention]) -> bytes:
        """The file with these mentions, corrected, in place of its own."""


class DiscoverableFormat(Format):
    """A format in the registry. The defaults suit one whose checkpoints are single files with a known extension."""

    # In a directory with numbered files of several formats, only those of the lowest rank are steps.
    step_rank = 1
    # Whether a directory that also has a file of another format stands for that one.
    gives_way = False
    # The file in which its trainer lists a directory's steps, if it keeps one.
    state_name: str | None = None

    def saves_in(self, directory: str, names: Collection[str]) -> list[Save]:
        """The checkpoints that some of the directory's `names` seem to make up, whole or not."""
        return [Save(self, name, (name,)) for name in names if name.lower().endswith(self.extensions)]

    def stray_files(self, location: Location, save: Save) -> list[str]:
        """The files of a whole checkpoint's `save` that nothing reads."""
        return []

    def state_in(self, directory: str, names: Collection[str], saves: Collection[Save]) -> RunState | None:
        """The file in which this format's trainer lists the directory's steps, if there is one."""
        return None

    def new_state(self, saves: Sequence[Save]) -> bytes:
        """A file `state_name` that lists these, oldest first."""
        raise NotImplementedError

    def restoring(self, saved: Checkpoint, location: Location, differing: Sequence[str]) -> Publication | None:
        """How to put back the backup `saved`, whose files `differing` are not as at `location`, if no detour can."""
        return None

    def explain(self, path: str) -> CkptfsError | None:
        """What is wrong with a path that no format locates, if it looks like part of a checkpoint of this one."""
        return None
