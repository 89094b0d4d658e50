"""Choosing the step that a directory stands for."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptfs import storage
from ckptfs.errors import FormatError, StorageError
from ckptfs.formats.discovery.directory import is_file
from ckptfs.formats.discovery.series import Dated, timeline
from ckptfs.formats.tensorflow.filenames import STATE_FILE, prefix_of
from ckptfs.formats.tensorflow.state_file import State, read_state
from ckptfs.formats.tensorflow.steps import Step, step_at, steps_in
from ckptfs.text import some


class Choice(NamedTuple):
    step: Step
    # Anything surprising about it.
    remark: str | None = None


def latest_in(directory: str, state_name: str = STATE_FILE) -> Choice | None:
    steps, state_path = steps_in(directory), posixpath.join(directory, state_name)
    if not is_file(state_path):
        if len(steps) == 1 or (steps and steps[0].kind == "SavedModel"):
            return Choice(steps[-1])
        return _guess(steps, f"{directory} has no `{state_name}` file")
    try:
        state = read_state(state_path)
    except (FormatError, StorageError) as error:
        return _guess(steps, str(error))
    if step := resolve(directory, state.latest):
        return Choice(step, _later_steps(state_path, step, steps) or _other_place(state_path, state, step))
    problem = f"{state_path} names {state.latest}, which is not in this directory"
    for written in reversed(state.paths):
        if step := resolve(directory, written):
            return Choice(step, f"{problem}; took {step.name}, the last that it lists and that is")
    return _guess(steps, problem)


def resolve(directory: str, written: str) -> Step | None:
    """The step that a path in `directory`'s state file means. It is never outside `directory`: TensorFlow follows
    an absolute path, which in a copied directory would have us edit the original."""
    for tail in _tails(written):
        parent, name = posixpath.split(posixpath.join(directory, tail))
        if step := step_at(posixpath.join(storage.resolved(parent), name)):
            return step
    return None


def _tails(written: str) -> Iterator[str]:
    """Where a path may lie under the state file's directory, likeliest first."""
    if "\0" in written:
        return
    if re.search(r"(\A|[/\\])\.?\Z", written):
        yield ""
    for separators in ("/", r"[/\\]") if "\\" in written else ("/",):
        parts = [part for part in re.split(separators, written) if part not in ("", ".")]
        if parts and not _is_absolute(written) and ".." not in parts:
            yield "/".join(parts)
        for count, part in enumerate(reversed(parts[-8:]), start=1):
            if part == "..":
                break
            yield "/".join(parts[-count:])


def _is_absolute(written: str) -> bool:
    return re.match(r"[/\\]|[A-Za-z][A-Za-z0-9+.-]*:[/\\]", written) is not None


def _guess(steps: Sequence[Step], problem: str) -> Choice | None:
    if not steps:
        return None
    step, reason = steps[-1], "the highest step" if len(steps) > 1 else "the only one here"
    ends = {step.series: step for step in steps}
    if len(ends) > 1:
        step = max(reversed(ends.values()), key=_written_at)
        reason = f"written after {some(other.name for other in ends.values() if other is not step)}"
    series = {found.name: found for found in steps if found.series == step.series}
    dated = [Dated(name, found.number, _written_at(found)) for name, found in series.items() if found.number]
    if dated and (remark := (line := timeline(dated)).remark):
        return Choice(series[line.current[-1]], f"{problem}; took {line.current[-1]}: {remark}")
    return Choice(step, f"{problem}; took {step.name}, {reason}")


def _written_at(step: Step) -> int:
    status = storage.stat(step.anchor)
    return status.mtime_ns if status else 0


def _later_steps(state_path: str, chosen: Step, steps: Sequence[Step]) -> str | None:
    last = next((step for step in reversed(steps) if step.series == chosen.series), chosen)
    if last.order > chosen.order:
        return f"{state_path} names {chosen.name} as the latest, though {last.name} is here too"
    return None


def _other_place(state_path: str, state: State, chosen: Step) -> str | None:
    followed = posixpath.join(posixpath.dirname(state_path), state.latest)
    if chosen.prefix.rstrip("/") in (state.latest, storage.resolved(prefix_of(followed))):
        return None
    return (
        f"{state_path} points to {state.latest}; took the {chosen.name} in this directory. "
        "TensorFlow would follow that path, so give it this prefix, not the directory"
    )
