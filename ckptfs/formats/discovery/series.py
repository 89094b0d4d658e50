"""Whether checkpoints with like names are steps of one run, and which of them is the latest."""

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from ckptfs import storage
from ckptfs.errors import FormatError, NotFound, Stale, StorageError
from ckptfs.formats.discovery.numbering import Number
from ckptfs.formats.interface import Checkpoint
from ckptfs.regexes import lazy_regex
from ckptfs.text import some

# A directory with one of these is somebody's project, or one job of a sweep.
PROJECT_MARKS = frozenset({".git", ".hg", ".svn", ".hydra"})
# Of DeepSpeed, Megatron, and detectron2 or MMEngine.
_LATEST_FILES = ("latest", "latest_checkpointed_iteration.txt", "last_checkpoint")
_LONGEST_PATH = 4096
# Before a number, these words name no particular model, data set or experiment.
_PLAIN_STEM = lazy_regex(
    r"(\A|(?<![a-z])(model|weights?|net|network|params|state|dict|save|export|ema|generator|discriminator))[-_.]?\*",
    re.IGNORECASE,
)
# Before a number, these words name a setting, or things that exist side by side.
_OTHER_COUNT = lazy_regex(
    r"(?<![a-z])(agent|alpha|batch|block|bs|chunk|class|client|depth|dim|exp|experiment|expert|head|hidden|job|len"
    r"|lr|member|run|sample|size|sparsity|subject|task|user|width|worker)s?[-_=.]?\*",
    re.IGNORECASE,
)
# A copy writes files in any order, and small ones within this time.
_SLACK_NS = 2 * 10**9


def count_steps(numbers: Collection[Number]) -> bool:
    """Whether the numbers of one series count steps, as opposed to model sizes, seeds or versions."""
    if any(number.is_surely_a_step for number in numbers):
        return True
    if any(_OTHER_COUNT.search(number.series) for number in numbers):
        return False
    is_plain = all(_PLAIN_STEM.search(number.series) for number in numbers)
    padded_width = max((len(number.digits) for number in numbers if number.digits != str(number.value)), default=0)
    # Keras callbacks write weights.05-0.23, and people write model_5_acc0.93. But run_5_acc0.93 is a whole run.
    if any(is_plain or padded_width or not name for number in numbers for name, _ in number.metrics):
        return True
    interval = 5 if is_plain else 100
    # Counting from 0, a trainer saves at 99, 199 and so on.
    is_regular = any(all((number.value + start) % interval == 0 for number in numbers) for start in (0, 1))
    if all(number.series == "*" for number in numbers):
        return is_regular  # the jobs of a sweep are padded too: 0001/, 0002/
    return is_regular or padded_width >= (2 if is_plain else 4)


def shapes_of(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """Without the scalars, which are a trainer's bookkeeping and come and go."""
    return {
        path: tuple(tensor.shape)
        for path, tensor in checkpoint.tensors.items()
        if tensor.shape and tensor.dtype.kind not in ("string", "opaque")
    }


def read_note(path: str, limit: int) -> str:
    """The text of a small file that a trainer may have left. Empty if there is none, or it is over `limit`."""
    with suppress(FormatError, NotFound, Stale, StorageError):
        if (status := storage.stat(path)) and not status.is_directory and status.size:
            return storage.read_small(path, limit).decode(errors="surrogateescape")
    return ""


class Recorded(NamedTuple):
    """The step that a trainer would resume from, and the name of the file that says so."""

    step: str
    file: str


def recorded_latest(directory: str, names: Collection[str], numbers: Mapping[str, Number]) -> Recorded | None:
    for file in (file for file in _LATEST_FILES if file in names):
        text = posixpath.basename(read_note(posixpath.join(directory, file), _LONGEST_PATH).strip().rstrip("/"))
        for name, number in numbers.items():
            if text in (name, str(number.value)):
                return Recorded(name, file)
    return None


class Dated(NamedTuple):
    name: str
    number: Number
    written_ns: int


class Timeline(NamedTuple):
    """The names of one series' steps, each list in the order of their numbers."""

    # Those that lead up to the latest, which is last.
    current: Sequence[str]
    # Those that do not, such as what a run had saved before it was started again.
    set_aside: Sequence[str] = ()
    # Those of `current` that were written after its last: edited, copied, or saved by a run that went back.
    late: Sequence[str] = ()
    # Why the latest is not simply the highest, or may not be.
    remark: str | None = None


def timeline(steps: Iterable[Dated], recorded: Recorded | None = None) -> Timeline:
    """The trainer's record decides. Without one, the highest is the latest unless the times show a restart."""
    ordered = sorted(steps, key=lambda step: (step.number.order, step.written_ns, step.name))
    names = [step.name for step in ordered]
    if recorded and recorded.step in names:
        end = names.index(recorded.step) + 1
        remark = f"{recorded.file} names {recorded.step} as the latest, though {names[-1]} is here too"
        return Timeline(names[:end], names[end:], _names(_late(ordered[:end])), remark if end < len(names) else None)
    late = _late(ordered)
    after = [step for step in ordered if step.written_ns > ordered[-1].written_ns]
    before = [step for step in ordered if step.written_ns <= ordered[-1].written_ns]
    # Times that are close together say little, so it then takes two steps on either side.
    if (late or len(before) > 1) and _is_restart(before, after):
        remark = f"the run seems to have been restarted: {after[-1].name} was written after {names[-1]}"
        return Timeline(_names(after), _names(before), (), remark)
    remark = f"{names[-1]} is taken for the latest, though it was written before {some(_names(late[::-1]))}"
    return Timeline(names, (), _names(late), remark if late else None)


def _names(steps: Iterable[Dated]) -> list[str]:
    return [step.name for step in steps]


def _late(ordered: Sequence[Dated]) -> list[Dated]:
    return [step for step in ordered if step.written_ns > ordered[-1].written_ns + _SLACK_NS]


def _is_restart(before: Sequence[Dated], after: Sequence[Dated]) -> bool:
    """Editing or copying old steps in order also makes them the newest files, but their numbers lead on to the rest."""
    if len(after) < 2 or any(first.written_ns > second.written_ns for first, second in pairwise(after)):
        return False
    old, new = ([step.number.order[0] for step in steps] for steps in (before, after))
    if {step.number.order for step in before} >= {step.number.order for step in after}:
        return True
    interval = max(1, *(second - first for first, second in pairwise(new)))
    return min(number for number in old if number >= new[-1]) - new[-1] > interval
