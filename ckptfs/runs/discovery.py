"""Finding a directory's steps from its files, once or again and again while a trainer writes to it."""

import errno
import os
import posixpath
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ckptfs import formats, storage
from ckptfs.errors import (
    CkptfsError,
    Damaged,
    FormatError,
    NotADirectory,
    NotFound,
    Refused,
    Stale,
    StorageError,
    UsageError,
)
from ckptfs.formats.discovery import steps as folders
from ckptfs.formats.discovery.interface import DiscoverableFormat, RunState, Save
from ckptfs.formats.discovery.numbering import Number, Numbering
from ckptfs.formats.discovery.saves import locate_save, saves_in, state_in
from ckptfs.formats.discovery.series import recorded_latest
from ckptfs.formats.discovery.side_files import is_weights
from ckptfs.formats.interface import Location, Options
from ckptfs.regexes import lazy_regex
from ckptfs.runs.in_use import Uses
from ckptfs.runs.run import Run, Step
from ckptfs.storage import Stat, progress
from ckptfs.tensors.paths import leaf
from ckptfs.text import natural_order, some

# Literal keys spare the work on an object graph.
_QUICKLY = Options(raw=True)
_MOST_LOOKED_INTO = 50
# How many steps of a series a listing opens on a server: the highest, and then the likeliest to be incomplete.
_HIGHEST_OPENED, _MOST_OPENED = 2, 6
# Notes and logs beside a step's weights, whose sizes differ from step to step.
_GROWS = lazy_regex(r"\.(csv|jsonl?|log|md|txt|ya?ml)\Z|tfevents|_METADATA\Z|/(scheduler|rng_state[^/]*)\.pth?\Z")
# A look is good for a few times as long as it took, so that a large run is not looked at all the time.
_REST_PER_LOOK = 10
# At most for a local directory, and at least for a server.
_REST_SECONDS = 2.0


class _Candidate(NamedTuple):
    save: Save
    number: Number | None
    files: Mapping[str, Stat]
    is_directory: bool


_Layout = tuple[DiscoverableFormat | None, bool, bool, frozenset[tuple[str, int]]]


def find_run(path: str, step_pattern: str | None = None, to_list: bool = False) -> Run:
    """With `to_list`, only a few steps are opened on a server, and the others may not be `is_checked`."""
    path = storage.name_of(path)
    storage.look_afresh(path)
    return Survey(path, step_pattern, to_list=to_list).find()


def _cut_off(path: str) -> Damaged | None:
    """The error for a URL whose files are missing because an overwrite of them has not finished."""
    if storage.is_remote(path):
        from ckptfs.storage.remote.overwrite import refuse_unsettled

        try:
            refuse_unsettled(path)
        except Damaged as error:
            return error
    return None


def _holds_steps(path: str) -> bool:
    with suppress(CkptfsError):
        return any(step.number is not None for step in Survey(path, by_size=True, to_list=True).look().steps)
    return False


class Survey:
    """Looks at one directory again and again, and opens only what has changed in between."""

    def __init__(
        self, path: str, step_pattern: str | None = None, by_size: bool = False, to_list: bool = False
    ) -> None:
        """With `by_size`, a step whose files have just the sizes of a whole step's is taken to be whole too."""
        self.directory, self._numbering, self._by_size = _directory_at(path), Numbering(step_pattern), by_size
        self._opens_few = to_list and storage.is_remote(self.directory)
        self._known: dict[str, tuple[_Candidate, Step | None]] = {}
        self._whole_sizes: set[tuple[int, ...]] = set()
        # For a server, where each look into a file is a request: a whole step for each layout.
        self._models: dict[_Layout, Step] = {}

    def find(self) -> Run:
        """As `look`, but it is an error to find no step."""
        run, pattern = self.look(), self._numbering.pattern
        if not run.steps:
            names = filter(folders.may_be_step, sorted(run.names)[:_MOST_LOOKED_INTO])
            inner = [name for name in names if _holds_steps(run.path(name))]
            advice = f"Name one below it: {some(inner)}" if inner else "Name the directory that a trainer saves to"
            reason = storage.why_unseen(run.directory) or _cut_off(run.directory)
            raise reason or NotFound(run.directory, "has no steps in it", advice)
        if pattern is not None and all(step.number is None for step in run.steps):
            raise NotFound(pattern, "matches no step", f"Their names are: {some(step.name for step in run.steps)}")
        return run

    def look(self) -> Run:
        with storage.listed_once(self.directory, self._is_numbered):
            return self._look()

    def _is_numbered(self, directory: str) -> bool:
        return folders.may_be_step(directory) and self._numbering.of_directory(directory) is not None

    def _look(self) -> Run:
        names = storage.list_directory(self.directory)
        saves = saves_in(self.directory, names)
        state = self._state(names, saves)
        saves = [save for save in saves if not (state and state.file.path == self._path(save.name))]
        candidates = list(self._candidates(names, saves))
        progress.start("Looking at steps", sum(file.size for found in candidates for file in found.files.values()))
        found = self._few(candidates) if self._opens_few else ((one, self._step(one)) for one in candidates)
        self._known = {candidate.save.name: (candidate, step) for candidate, step in found}
        run = self._run(names, state)
        for _ in range(_MOST_OPENED):
            if run.latest is None or run.latest.is_checked:
                break
            candidate, _step = self._known[run.latest.name]
            self._known[run.latest.name] = candidate, self._open(candidate)
            run = self._run(names, state)
        return run

    def _run(self, names: list[str], state: RunState | None) -> Run:
        steps = _of_first_rank([step for _, step in self._known.values() if step], state)
        steps.sort(key=lambda step: (step.number is None, step.order, natural_order(step.name)))
        numbers = {step.name: step.numbering for step in steps if step.numbering}
        return Run(self.directory, names, steps, state, recorded_latest(self.directory, names, numbers))

    def _state(self, names: list[str], saves: list[Save]) -> RunState | None:
        with suppress(Stale):  # a trainer that writes it in place
            return state_in(self.directory, names, saves)
        return state_in(self.directory, names, saves)

    def _candidates(self, names: list[str], saves: list[Save]) -> Iterator[_Candidate]:
        others = set(names)
        for save in saves:
            files = {name: status for name in save.files if (status := self._stat(name))}
            if (files or save.unfinished) and not any(status.is_directory for status in files.values()):
                others -= {save.name, *save.files, *save.unfinished}
                yield _Candidate(save, self._numbering.of_file(save.name), files, False)
        yield from self._directories(sorted(filter(folders.may_be_step, others)))

    def _directories(self, names: list[str]) -> Iterator[_Candidate]:
        """The subdirectories that may be steps. One with no number, such as best/, counts only beside numbered ones."""
        numbers = {name: self._numbering.of_directory(name) for name in names if self._is_directory(name)}
        for name, number in numbers.items() if any(numbers.values()) else ():
            if number or self._holds_checkpoint(name):
                with _passing_over_the_forbidden():
                    yield _Candidate(Save(None, name, (name,)), number, dict(walk(self.directory, name)), True)

    def _stat(self, name: str) -> Stat | None:
        with _passing_over_the_forbidden():
            return storage.stat(self._path(name))
        return None

    def _is_directory(self, name: str) -> bool:
        return bool((status := self._stat(name)) and status.is_directory)

    def _holds_checkpoint(self, name: str) -> bool:
        with suppress(CkptfsError):
            return folders.checkpoint_in(self._path(name)) is not None
        return False

    def _few(self, candidates: list[_Candidate]) -> Iterator[tuple[_Candidate, Step | None]]:
        """Open a few of each series. The others are steps if any of those is, but nothing says that they are whole."""
        series: dict[object, list[_Candidate]] = {}
        for candidate in candidates:
            if candidate.number is None or candidate.save.lacks:  # what lacks a file takes no request
                yield candidate, self._step(candidate)
            else:
                series.setdefault((candidate.number.series, candidate.save.format), []).append(candidate)
        for members in series.values():
            opened: list[Step | None] = []
            for candidate in _in_order_of_interest(members):
                if _layout(candidate) in self._models:
                    yield candidate, self._step(candidate)
                elif len(opened) < _MOST_OPENED:
                    opened.append(step := self._step(candidate))
                    yield candidate, step
                elif steps := list(filter(None, opened)):
                    yield candidate, Step(*candidate, self._likely_location(candidate, steps), None, is_checked=False)

    def _likely_location(self, candidate: _Candidate, like: list[Step]) -> Location | None:
        for step in like:
            if step.location and step.location.picked_from in (None, self._path(step.name)):
                location = _moved(step.location, self.directory, step.name, candidate.save.name)
                if location.path(location.anchor).removeprefix(self.directory + "/") in candidate.files:
                    return location
        return candidate.save.location

    def _step(self, candidate: _Candidate) -> Step | None:
        """Open a candidate, unless it is unchanged since the last look. None if it is no checkpoint."""
        progress.advance(sum(status.size for status in candidate.files.values()))
        before, step = self._known.get(candidate.save.name, (None, None))
        if before == candidate:
            return step
        if not storage.is_remote(self.directory):
            return self._open(candidate)
        layout = _layout(candidate)
        if model := self._models.get(layout):
            location = _moved(model.checkpoint, self.directory, model.name, candidate.save.name)
            return Step(*candidate, location, None)
        step = self._open(candidate)
        if step and step.problem is None and step.checkpoint.picked_from in (None, self._path(step.name)):
            self._models[layout] = step
        return step

    def _open(self, candidate: _Candidate) -> Step | None:
        save, number, files, is_directory = candidate
        location = problem = None
        try:
            location = (
                folders.checkpoint_in(self._path(save.name)) if is_directory else locate_save(self.directory, save)
            )
            if location is None:
                return None
            problem = self._damage(location, tuple(status.size for status in files.values()))
        except (Damaged, FormatError, NotFound, Refused, Stale, StorageError, UsageError) as error:
            if isinstance(error, StorageError) and not _is_forbidden(error):
                raise
            problem = str(_cut_off(self._path(save.name)) or _cut_off(error.subject or "") or error)
        return Step(save, number, files, is_directory, location, problem)

    def _damage(self, location: Location, sizes: tuple[int, ...]) -> str | None:
        if self._by_size and sizes in self._whole_sizes:
            return None
        damage = formats.open_checkpoint(location, _QUICKLY).damage
        if not damage:
            self._whole_sizes.add(sizes)
        return damage[0] if damage else None

    def _path(self, name: str) -> str:
        return posixpath.join(self.directory, name)


def _in_order_of_interest(series: list[_Candidate]) -> list[_Candidate]:
    """The highest, which may be half-written, and then those with the fewest files and bytes."""
    by_number = sorted(series, key=lambda candidate: candidate.number.order if candidate.number else (), reverse=True)
    rest = by_number[_HIGHEST_OPENED:]
    rest.sort(key=lambda candidate: (len(candidate.files), sum(status.size for status in candidate.files.values())))
    return by_number[:_HIGHEST_OPENED] + rest


def _layout(candidate: _Candidate) -> _Layout:
    """What steps of one run have in common: their files' names within the step, and the sizes of the weights."""
    save = candidate.save
    files = (
        (name.replace(save.name, "", 1), 0 if _GROWS.search(name) and not is_weights(leaf(name)) else status.size)
        for name, status in candidate.files.items()
    )
    return save.format, candidate.is_directory, bool(save.lacks or save.unfinished), frozenset(files)


def _moved(location: Location, run: str, old: str, new: str) -> Location:
    """Where the step `new` has its checkpoint, if it is laid out like the step `old`."""

    def move(path: str) -> str:
        return path.replace(f"{run}/{old}", f"{run}/{new}", 1)

    directory = move(location.directory)
    anchor = move(location.path(location.anchor)).removeprefix(directory + "/")
    picked_from = location.picked_from and move(location.picked_from)
    return Location(location.format, move(location.name), directory, anchor, picked_from)


def _directory_at(path: str) -> str:
    directory = storage.absolute(path) if path else path
    status = storage.stat(directory)
    if status and status.is_directory:
        return directory
    with suppress(CkptfsError):
        status = status or storage.stat((location := formats.locate(path)).path(location.anchor))
    if status:
        raise NotADirectory(path, "is not a directory of steps", f"Name {posixpath.dirname(directory)}")
    raise storage.why_unseen(directory) or NotFound(
        path, "no such directory", "Name the directory that a trainer saves to"
    )


def _of_first_rank(steps: list[Step], state: RunState | None) -> list[Step]:
    """The steps of the run's own format, and any that the state file lists: not samples-100.npz beside them."""

    def rank(step: Step) -> int:
        return (step.save.format or DiscoverableFormat).step_rank

    numbered = [step for step in steps if step.number is not None]
    first = min(map(rank, [step for step in numbered if step.problem is None] or numbered), default=None)
    listed = {mention.step for mention in state.mentions} if state else set()
    return [step for step in steps if first is None or rank(step) <= first or step.name in listed]


def _is_forbidden(error: StorageError) -> bool:
    return error.errno in (errno.EACCES, errno.ELOOP, errno.ENOTCONN)


@contextmanager
def _passing_over_the_forbidden() -> Iterator[None]:
    """Ignore what cannot be entered: another user's directory, a loop of links or a dead mount."""
    try:
        yield
    except StorageError as error:
        if not _is_forbidden(error):
            raise


def walk(directory: str, name: str) -> Iterator[tuple[str, Stat]]:
    """`name` and all that is under it. Links and mounts inside it are not entered."""
    path = posixpath.join(directory, name)
    if status := storage.stat(path):
        yield name, status
        is_boundary = "/" in name and status.is_directory and (os.path.islink(path) or os.path.ismount(path))
        if status.is_directory and not is_boundary:
            for member in sorted(storage.list_directory(path)):
                yield from walk(directory, posixpath.join(name, member))


class Watch:
    """Follows a directory that a trainer is writing to."""

    def __init__(self, path: str, step_pattern: str | None) -> None:
        self._survey = Survey(path, step_pattern, by_size=True)
        self._is_remote = storage.is_remote(path)
        self._lock = threading.Lock()
        self._look()

    def run(self, afresh: bool = False) -> Run:
        """The run as last seen, after another look if one is due. If a look fails, the last one stands.

        It never waits for another thread's look, which may itself be waiting for us through a link to the mount.
        """
        if self._lock.acquire(blocking=False):
            try:
                with suppress(CkptfsError):
                    if self._is_due(afresh):
                        self._look()
            finally:
                self._lock.release()
        return self._run

    def _is_due(self, afresh: bool) -> bool:
        if time.monotonic() >= self._good_until:
            return True
        return not self._is_remote and (afresh or storage.stat(self._survey.directory) != self._status)

    def _look(self) -> None:
        started = time.monotonic()
        try:
            storage.look_afresh(self._survey.directory)
            self._status = storage.stat(self._survey.directory)
            self._run = self._survey.look()
        finally:
            rest = _REST_PER_LOOK * (time.monotonic() - started)
            rest = max(rest, _REST_SECONDS) if self._is_remote else min(rest, _REST_SECONDS)
            self._good_until = time.monotonic() + rest


def describe_steps(run: Run) -> list[dict[str, Any]]:
    """The rows that `steps --json` prints."""
    uses, set_aside = Uses(run), {name for line in run.timelines.values() for name in line.set_aside}
    return [
        {
            "name": step.name,
            "step": step.number,
            "path": step.location.name if step.location else run.path(step.name),
            "time": run.time_of(step),
            "bytes": step.size,
            "latest": step is run.latest,
            "set_aside": step.name in set_aside,
            "incomplete": step.problem is not None,
            "checked": step.is_checked,
            "problem": step.problem,
            "listed": step.name in run.mentions if run.state else None,
            "staged": use.is_staged_upon,
            "mounted_at": use.mounted_at,
        }
        for step, use in zip(run.steps, map(uses.of, run.steps), strict=True)
    ]
