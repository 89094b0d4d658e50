"""The steps that gc keeps whatever its rules say: those that are needed, and those that it has doubts about."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from contextlib import suppress
from functools import cached_property

from ckptfs import formats
from ckptfs.errors import CkptfsError
from ckptfs.formats.discovery.series import PROJECT_MARKS, count_steps, read_note, shapes_of
from ckptfs.formats.discovery.steps import BACKUP
from ckptfs.formats.interface import Options
from ckptfs.formats.orbax.layout import STORE_FILE
from ckptfs.regexes import lazy_regex
from ckptfs.runs.in_use import Use
from ckptfs.runs.maintenance import OWN_PREFIX, unsettled
from ckptfs.runs.metrics import recorded_best, update_counts
from ckptfs.runs.run import Run, Step
from ckptfs.text import some

_MOST_LINKS = 40
# Such as best.txt or latest.json.
_NOTE = lazy_regex(r"(?=.*(best|last|latest))([^.]*|.*\.(txt|json|ya?ml))", re.IGNORECASE)
# In such a file: "best_step": 200, or epoch 7. A setting such as max_epoch names no step.
_NOTED_NUMBER = lazy_regex(
    r"""(?<!max_)(?<!num_)(?:step|epoch|iter|iteration|best)["']?[\s:=]+["']?([0-9]{1,30})(?![0-9]|\.[0-9])""",
    re.IGNORECASE,
)
_LARGEST_NOTE = 64 << 10
# A trainer may write these in one step and not in the next.
_TRAINER_FILE = lazy_regex(r"(optim|sched|rng|random|scaler)[^/]*\Z", re.IGNORECASE)
# The share of a step's tensors that may be lists of other lengths, such as a history of losses.
_MOST_RESIZED = 0.1


def reasons_to_spare(run: Run, step: Step, use: Use, is_abandoned: bool) -> Iterator[str]:
    if step is run.latest:
        yield "latest"
    elif step.number is None:
        yield "no step number"
    elif step.problem is None and step.order == run.series[step.series][-1].order and not is_abandoned:
        # A trainer lists a step only after it has saved it.
        yield "highest of its series"
    elif step.problem is None and step.name == run.timelines[step.series].current[-1]:
        yield "latest of its series"
    if step.problem:
        yield "incomplete"
    elif reason := unsettled(run, step):
        yield reason
    yield from reasons_in_use(use)
    if step.is_directory:
        yield from _of_directory(run, step)


def reasons_in_use(use: Use) -> Iterator[str]:
    if use.mounted_at:
        yield f"mounted at {use.mounted_at}"
    if use.is_staged_upon:
        yield "staged edits"
    if use.is_linked:
        yield "staged edits read from it"


def _of_directory(run: Run, step: Step) -> Iterator[str]:
    inner = [name for name, status in step.files.items() if status.is_directory]
    if any(map(BACKUP.search, inner)):
        yield "holds a backup"
    if marks := sorted({os.path.basename(name) for name in step.files} & PROJECT_MARKS):
        yield f"holds {marks[0]}"
    if any(os.path.ismount(run.path(name)) for name in inner):
        yield "holds a mount point"
    # A whole model does not show that the optimizer's state beside it has been written.
    *earlier, last = run.current(step.series) if step.number is not None and step.name in run.whole else [step]
    if earlier and step is earlier[-1] and (lacking := _members(step).keys() - _members(last).keys()):
        yield f"{last.name} has no {some(sorted(map(_members(step).__getitem__, lacking)), most=1)} yet"


def _members(step: Step) -> dict[str, str]:
    """The names in a directory, by what they would be in any step."""
    names = {name.split("/")[1] for name in step.files if "/" in name}
    usual = (name for name in names if not (name.startswith(".") or BACKUP.search(name)))
    return {re.sub("(?<=step)[0-9]+", "*", name): name for name in usual}


def named_steps(run: Run) -> dict[str, str]:
    """The names of the steps that some file calls the best or the latest, each with the reason to keep it."""
    files = {name for step in run.steps for name in step.files}
    named: dict[str, str] = {}
    for note in (name for name in run.names if _NOTE.fullmatch(name) and name not in files):
        text = read_note(run.path(note), _LARGEST_NOTE)
        # A second TensorFlow state file lists all of its steps, and stands for one.
        if not (run.state and note in run.state.named_elsewhere.values()):
            words = set(re.split(r"""[\s/\\"',:]+""", text))
            numbers = {text.strip(), *(str(int(digits)) for digits in _NOTED_NUMBER.findall(text))}
            named |= {step.name: note for step in run.steps if step.name in words or str(step.number) in numbers}
    named |= run.state.named_elsewhere if run.state else {}
    reasons = {name: f"named in {file}" for name, file in named.items()}
    return reasons | {name: f"the best, says {file}" for name, file in recorded_best(run).items()}


def needed_by_others(run: Run, doomed: Set[Step]) -> dict[Step, str]:
    """Those of `doomed` that something that stays links to, or shares a file with."""
    owners: dict[str, list[Step]] = defaultdict(list)
    for step in run.steps:
        for name in step.save.files:
            owners[name].append(step)
    needed: dict[Step, str] = {}
    staying = [(name, name) for name in run.names if name not in owners]
    staying += ((name, name) for name in _links_around(run, owners.keys()))
    staying += ((step.name, name) for step in run.steps if step not in doomed for name in step.files)
    while staying:
        user, name = staying.pop()
        for entry in _entries_reached(run, name):
            for step in owners.get(entry, ()):
                if step in doomed and step not in needed:
                    needed[step] = f"needed by {user}"
                    staying += ((step.name, file) for file in step.files)
    return needed


def _links_around(run: Run, owned: Set[str]) -> Iterator[str]:
    """The links beside the run's directory, and those at any depth in it that are part of no step."""
    for name in ("..", *(name for name in run.names if name not in owned and not name.startswith(OWN_PREFIX))):
        yield from _links_in(run, name, is_deep=name != "..")


def _links_in(run: Run, name: str, is_deep: bool) -> Iterator[str]:
    waiting = [name]
    while waiting:
        path = run.path(name := waiting.pop())
        if is_deep and (os.path.islink(path) or os.path.ismount(path)):
            continue
        with suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if entry.is_symlink():
                    yield f"{name}/{entry.name}"
                elif is_deep and entry.is_dir():
                    waiting.append(f"{name}/{entry.name}")


def _entries_reached(run: Run, name: str) -> Iterator[str]:
    """The names in the run's directory that `name` is, lies under, or leads to link by link."""
    path, root = run.path(name), run.path("")
    for _ in range(_MOST_LINKS):
        if path.startswith(root):
            yield path[len(root) :].partition("/")[0]
        if not os.path.islink(path):
            return
        target = os.path.join(os.path.dirname(path), os.readlink(path)).rstrip("/")
        # The way there may pass through a step that is itself a link.
        if (written := os.path.normpath(target)).startswith(root):
            yield written[len(root) :].partition("/")[0]
        parent, leaf = os.path.split(target)
        path = os.path.normpath(os.path.join(os.path.realpath(parent), leaf))


def dropped_steps(run: Run) -> set[Step]:
    """The whole steps that the state file does not list, though it lists others of their series."""
    listed = {step.series for step in run.steps if step.name in run.mentions and step.number is not None}
    return {step for series in listed for step in run.series.get(series, ()) if step.name not in run.mentions}


class Evidence:
    """Says what is lacking to show that a step is an older one of the same run as the latest of its series."""

    def __init__(self, run: Run, series: str) -> None:
        self._run, self._steps, self._timeline = run, run.series[series], run.timelines[series]
        self._latest = run.current(series)[-1]
        self._orders = Counter(step.order for step in self._steps)
        self._listed = [step for step in self._steps if step.name in run.mentions]

    @cached_property
    def is_listed_in_full(self) -> bool:
        """Whether a step that is not listed was dropped. Keras and Checkpoint.save only ever list their last."""
        if len(self._listed) != 1:
            return bool(self._listed)
        if self._run.mentions[self._listed[0].name].time is not None:
            return True
        with suppress(CkptfsError):
            return "object-based" not in formats.open_checkpoint(self._listed[0].checkpoint, Options(raw=True)).kind
        return True

    def doubt(self, step: Step, is_abandoned: bool) -> str | None:
        latest = self._latest.name
        if step.name in self._timeline.set_aside and not is_abandoned:
            return f"does not lead up to {latest}"
        if step.name in self._run.mentions:
            return None
        if step.name in self._timeline.late:
            return f"written after {latest}"
        if step.series and self._orders[step.order] > 1 and not self._timeline.set_aside:
            return "another step has its number"
        try:
            if not self._has_like_tensors(step):
                return f"has other tensors than {latest}"
        except CkptfsError:
            return f"cannot be compared with {latest}"
        if step.is_directory and (extra := self._extra_files(step)):
            return f"holds {some(extra, most=1)}, which {latest} does not"
        if self._count_steps or self._has_trained_in_proportion(step):
            return None
        return f"nothing shows that {step.number} counts steps"

    def _has_trained_in_proportion(self, step: Step) -> bool:
        """Whether its count of updates suits its number: after 2 epochs of 5, two fifths of the latest step's."""
        number, last = step.order[-1], self._latest.order[-1]
        return any(
            0 < count < (total := self._latest_counts.get(path, 0))
            and count * (last + start) == total * (number + start)
            for path, count in update_counts(step).items()
            for start in (0, 1)
        )

    @cached_property
    def _latest_counts(self) -> dict[str, float]:
        return update_counts(self._latest)

    @cached_property
    def _count_steps(self) -> bool:
        if self._latest.name.isdigit() and self._latest.checkpoint.format.has_numbered_versions:
            return True
        return self.is_listed_in_full or count_steps([step.numbering for step in self._steps if step.numbering])

    @cached_property
    def _latest_shapes(self) -> list[dict[str, tuple[int, ...]]]:
        """The shapes of each step with the latest number. A user's pattern may give several models one number."""
        return [_shapes(step) for step in self._steps if step.order == self._latest.order]

    def _has_like_tensors(self, step: Step) -> bool:
        ours = _shapes(step)
        if not (step.numbering and step.numbering.is_surely_a_step):
            return ours in self._latest_shapes
        # An early step may lack the optimizer's state.
        for theirs in self._latest_shapes:
            unlike = [shape for path, shape in ours.items() if theirs.get(path) != shape]
            if len(unlike) <= _MOST_RESIZED * len(ours) and all(len(shape) == 1 for shape in unlike):
                return True
        return False

    def _extra_files(self, step: Step) -> list[str]:
        """The step's files of a kind that the latest step lacks, such as an export or results."""
        usual = set(map(_kind_of_file, self._latest.files))
        names = (name for name, status in step.files.items() if not status.is_directory)
        extra = (name for name in names if _kind_of_file(name) not in usual and not _TRAINER_FILE.search(name))
        return [name.partition("/")[2] for name in extra if not os.path.islink(self._run.path(name))]


def _shapes(step: Step) -> dict[str, tuple[int, ...]]:
    return shapes_of(formats.open_checkpoint(step.checkpoint, Options(raw=True)))


def _kind_of_file(name: str) -> str:
    """The files of an Orbax store, whose names are random, are all of one kind."""
    return re.sub("[0-9]+", "0", STORE_FILE.sub("store", name.partition("/")[2]))
