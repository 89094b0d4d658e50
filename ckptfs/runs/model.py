"""A run: a directory of steps, as it was when looked at."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckptfs.formats.interface import Location, Mention, RunState, Save
from ckptfs.storage import Stat


@dataclass(frozen=True, eq=False)
class Step:
    """One checkpoint of a run, whatever files make it up. Names are relative to the run's directory."""

    save: Save
    number: int | None
    series: str
    # Every file, also those inside a step that is a directory.
    files: Mapping[str, Stat]
    is_directory: bool
    # None if too little of it is there.
    location: Location | None
    # Why it is not whole.
    problem: str | None

    @property
    def name(self) -> str:
        return self.save.name

    @property
    def size(self) -> int:
        return sum(status.size for status in self.files.values() if not status.is_directory)

    @property
    def mtime_ns(self) -> int:
        return max((status.mtime_ns for status in self.files.values()), default=0)

    @property
    def checkpoint(self) -> Location:
        """Of a whole step."""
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
    def latest(self) -> Step | None:
        """The last whole step that the state file lists, or else the highest of the series that was written last."""
        for mention in reversed(self.state.mentions if self.state else ()):
            if mention.step is not None and mention.step in self.whole:
                return self.whole[mention.step]
        ends = [steps[-1] for steps in self.series.values()] or list(self.whole.values())
        return max(reversed(ends), key=lambda step: step.mtime_ns, default=None)

    @property
    def main_series(self) -> list[Step]:
        """That of the latest step, or if that has no number, the longest."""
        if self.latest and self.latest.number is not None:
            return self.series[self.latest.series]
        return max(self.series.values(), key=len, default=[])

    def time_of(self, step: Step) -> float:
        """Seconds since the epoch. The state file knows best: copying a run changes the times of its files."""
        mention = self.mentions.get(step.name)
        return mention.time if mention and mention.time and 0 < mention.time < 2**35 else step.mtime_ns / 1e9
