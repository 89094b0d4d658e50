"""A run: a directory of steps, as it was when looked at."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckptfs.formats.discovery.interface import Mention, RunState, Save
from ckptfs.formats.discovery.numbering import Number
from ckptfs.formats.discovery.series import Dated, Recorded, Timeline, timeline
from ckptfs.formats.interface import Location
from ckptfs.storage import Stat


@dataclass(frozen=True, eq=False)
class Step:
    """One checkpoint of a run, whatever files make it up. Names are relative to the run's directory."""

    save: Save
    # What its name says.
    numbering: Number | None
    # Every file, also those inside a step that is a directory.
    files: Mapping[str, Stat]
    is_directory: bool
    # None if too little of it is there.
    location: Location | None
    # Why it is not whole.
    problem: str | None
    # If not, only its files' names and sizes were seen. Such steps are only ever listed.
    is_checked: bool = True

    @property
    def name(self) -> str:
        return self.save.name

    @property
    def number(self) -> int | None:
        return self.numbering.value if self.numbering else None

    @property
    def order(self) -> tuple[int, ...]:
        return self.numbering.order if self.numbering else ()

    @property
    def series(self) -> str:
        return self.numbering.series if self.numbering else ""

    @property
    def written_ns(self) -> int:
        """When its model was written. Other files may have been put beside that since."""
        anchor = self.location.path(self.location.anchor) if self.location else ""
        times = (status.mtime_ns for name, status in self.files.items() if anchor.endswith(f"/{name}"))
        return next(times, self.mtime_ns)

    @property
    def size(self) -> int:
        return sum(status.size for status in self.files.values() if not status.is_directory)

    @property
    def mtime_ns(self) -> int:
        return max((status.mtime_ns for status in self.files.values()), default=0)

    @property
    def checkpoint(self) -> Location:
        """Where its checkpoint is. Only for a step that is whole."""
        assert self.location
        return self.location


@dataclass(frozen=True)
class Run:
    # Absolute.
    directory: str
    # All that it holds, part of a step or not.
    names: Sequence[str]
    # By number. Those with none are last.
    steps: Sequence[Step]
    state: RunState | None
    # What a file such as DeepSpeed's `latest` names.
    pointer: Recorded | None

    def path(self, name: str) -> str:
        return posixpath.join(self.directory, name)

    @cached_property
    def hidden_names(self) -> list[str]:
        return [name for name in self.names if name.startswith(".")]

    @cached_property
    def whole(self) -> dict[str, Step]:
        return {step.name: step for step in self.steps if step.problem is None}

    @cached_property
    def incomplete(self) -> set[str]:
        return {step.name for step in self.steps if step.problem}

    @cached_property
    def mentions(self) -> dict[str | None, Mention]:
        return {mention.step: mention for mention in (self.state.mentions if self.state else ())}

    @cached_property
    def series(self) -> dict[str, list[Step]]:
        """The whole steps that have numbers, grouped so that the numbers can be compared."""
        grouped: dict[str, list[Step]] = {}
        for step in self.whole.values():
            if step.number is not None:
                grouped.setdefault(step.series, []).append(step)
        return grouped

    @cached_property
    def recorded(self) -> Recorded | None:
        """The last whole step that the state file lists, or else the one that the pointer names."""
        for mention in reversed(self.state.mentions if self.state else ()):
            if self.state and mention.step is not None and mention.step in self.whole:
                return Recorded(mention.step, posixpath.basename(self.state.file.path))
        return self.pointer if self.pointer and self.pointer.step in self.whole else None

    @cached_property
    def timelines(self) -> dict[str, Timeline]:
        return {
            series: timeline(
                (Dated(step.name, step.numbering, step.written_ns) for step in steps if step.numbering), self.recorded
            )
            for series, steps in self.series.items()
        }

    def current(self, series: str) -> list[Step]:
        """The steps that lead up to the latest of a series."""
        return [self.whole[name] for name in self.timelines[series].current]

    def set_aside(self, series: str) -> list[Step]:
        """Its other steps, such as those from before a restart."""
        return [self.whole[name] for name in self.timelines[series].set_aside]

    @cached_property
    def lines(self) -> list[list[Step]]:
        """For each series its current steps, and by themselves any that are set aside."""
        return [line for series in self.series for line in (self.current(series), self.set_aside(series)) if line]

    @cached_property
    def latest(self) -> Step | None:
        """The one that the trainer has recorded, or else the latest of the series that was written last."""
        if self.recorded:
            return self.whole[self.recorded.step]
        ends = [self.current(series)[-1] for series in self.series] or list(self.whole.values())
        return max(reversed(ends), key=lambda step: step.mtime_ns, default=None)

    @property
    def main_series(self) -> list[Step]:
        """The steps that lead up to the latest, or if that has no number, those of the longest series."""
        if self.latest and self.latest.number is not None:
            return self.current(self.latest.series)
        return max(map(self.current, self.series), key=len, default=[])

    def time_of(self, step: Step) -> float:
        """Seconds since the epoch. The state file knows best: copying a run changes the times of its files."""
        mention = self.mentions.get(step.name)
        return mention.time if mention and mention.time and 0 < mention.time < 2**35 else step.mtime_ns / 1e9
