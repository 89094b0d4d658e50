"""Finding a directory's steps from its files."""

import errno
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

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
from ckptfs.formats import folders
from ckptfs.formats.interface import Format, Location, Options, RunState, Save
from ckptfs.formats.numbering import Number, Numbering
from ckptfs.formats.saves import locate_save, saves_in, state_in
from ckptfs.runs.model import Run, Step
from ckptfs.runs.walking import walk
from ckptfs.storage import Stat, progress
from ckptfs.text import natural_order, some

# Literal keys spare the work on an object graph.
_QUICKLY = Options(raw=True)
_MOST_LOOKED_INTO = 50


class _Candidate(NamedTuple):
    save: Save
    number: Number | None
    files: Mapping[str, Stat]
    is_directory: bool


def find_run(path: str, step_pattern: str | None = None) -> Run:
    path = storage.name_of(path)
    storage.look_afresh(path)
    return Survey(path, step_pattern).find()


def _holds_steps(path: str) -> bool:
    with suppress(CkptfsError):
        return any(step.number is not None for step in Survey(path, by_size=True).look().steps)
    return False


class Survey:
    """Looks at one directory again and again, and opens only what has changed in between."""

    def __init__(self, path: str, step_pattern: str | None = None, by_size: bool = False) -> None:
        """With `by_size`, a step whose files have just the sizes of a whole step's is taken to be whole too."""
        self.directory, self._numbering, self._by_size = _directory_at(path), Numbering(step_pattern), by_size
        self._known: dict[str, tuple[_Candidate, Step | None]] = {}
        self._whole_sizes: set[tuple[int, ...]] = set()

    def find(self) -> Run:
        """As `look`, but it is an error to find no step."""
        run, pattern = self.look(), self._numbering.pattern
        if not run.steps:
            names = filter(folders.may_be_step, sorted(run.names)[:_MOST_LOOKED_INTO])
            inner = [name for name in names if _holds_steps(run.path(name))]
            advice = f"Name one below it: {some(inner)}" if inner else "Name the directory that a trainer saves to"
            raise storage.why_unseen(run.directory) or NotFound(f"{run.directory}: has no steps in it. {advice}")
        if pattern is not None and all(step.number is None for step in run.steps):
            raise NotFound(f"{pattern}: matches no step. Their names are: {some(step.name for step in run.steps)}")
        return run

    def look(self) -> Run:
        names = storage.list_directory(self.directory)
        saves = saves_in(self.directory, names)
        state = self._state(names, saves)
        saves = [save for save in saves if not (state and state.file.path == self._path(save.name))]
        candidates = list(self._candidates(names, saves))
        progress.start("Looking at steps", sum(file.size for found in candidates for file in found.files.values()))
        self._known = {candidate.save.name: (candidate, self._step(candidate)) for candidate in candidates}
        steps = _of_first_rank([step for _, step in self._known.values() if step], state)
        steps.sort(key=lambda step: (step.number is None, step.number or 0, natural_order(step.name)))
        return Run(self.directory, names, steps, state)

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
        """Those with no number, such as best/, count only beside numbered ones, and only if they hold a checkpoint."""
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

    def _step(self, candidate: _Candidate) -> Step | None:
        """None if it is no checkpoint after all."""
        progress.advance(sum(status.size for status in candidate.files.values()))
        before, step = self._known.get(candidate.save.name, (None, None))
        if before == candidate:
            return step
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
            problem = str(error)
        value, series = number or (None, "")
        return Step(save, value, series, files, is_directory, location, problem)

    def _damage(self, location: Location, sizes: tuple[int, ...]) -> str | None:
        if self._by_size and sizes in self._whole_sizes:
            return None
        damage = formats.open_checkpoint(location, _QUICKLY).damage
        if not damage:
            self._whole_sizes.add(sizes)
        return damage[0] if damage else None

    def _path(self, name: str) -> str:
        return posixpath.join(self.directory, name)


def _directory_at(path: str) -> str:
    directory = storage.absolute(path) if path else path
    status = storage.stat(directory)
    if status and status.is_directory:
        return directory
    with suppress(CkptfsError):
        status = status or storage.stat((location := formats.locate(path)).path(location.anchor))
    if status:
        raise NotADirectory(f"{path}: is not a directory of steps. Name {posixpath.dirname(directory)}")
    raise storage.why_unseen(directory) or NotFound(
        f"{path}: no such directory. Name the directory that a trainer saves to"
    )


def _of_first_rank(steps: list[Step], state: RunState | None) -> list[Step]:
    """What lies beside the real steps, such as samples-100.npz, is not a step. What the state file lists is."""

    def rank(step: Step) -> int:
        return (step.save.format or Format).step_rank

    numbered = [step for step in steps if step.number is not None]
    first = min(map(rank, [step for step in numbered if step.problem is None] or numbered), default=None)
    listed = {mention.step for mention in state.mentions} if state else set()
    return [step for step in steps if first is None or rank(step) <= first or step.name in listed]


def _is_forbidden(error: StorageError) -> bool:
    return error.errno in (errno.EACCES, errno.ELOOP, errno.ENOTCONN)


@contextmanager
def _passing_over_the_forbidden() -> Iterator[None]:
    """A stranger's directory, a loop of links or a dead mount must not stop the search."""
    try:
        yield
    except StorageError as error:
        if not _is_forbidden(error):
            raise
