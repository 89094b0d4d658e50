"""What trainers record of their steps: metrics, in names, trainer_state.json or Lightning's files, and counters."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote

from ckptfs import formats
from ckptfs.errors import CkptfsError, NotFound, UsageError
from ckptfs.formats.discovery.numbering import HIGHER_IS_BETTER, LOWER_IS_BETTER
from ckptfs.formats.discovery.series import read_note
from ckptfs.messages import phrase
from ckptfs.regexes import lazy_regex
from ckptfs.runs.run import Run, Step
from ckptfs.text import some

_TRAINER_STATE = "trainer_state.json"
_LARGEST_TRAINER_STATE = 256 << 20
# A ModelCheckpoint's state is under a key that has its settings in it. Its scores are tensors, by file name.
_LIGHTNING_SCORE = lazy_regex(
    r"callbacks/.*\{'monitor': '([^']+)', 'mode': '(min|max)'.*/best_k_models/(.*)", re.DOTALL
)
# Keras 3 saves an optimizer's variables by position, and its count is the first.
_UPDATE_COUNT = lazy_regex(r".*(step|iter|iterations?|num_batches_tracked|optimizer/vars/0)")
_MOST_COUNTS = 4
_MODES = {"min": LOWER_IS_BETTER, "max": HIGHER_IS_BETTER}
# Taken if there are several, and the trainer has chosen none.
_USUAL = ("eval_loss", "val_loss")


class _Score(NamedTuple):
    metric: str
    value: float
    # "min" or "max", if the trainer picks its best step by this metric.
    mode: str | None = None


@dataclass(frozen=True)
class Metric:
    # Empty for a bare figure in a name.
    name: str
    mode: str
    values: Mapping[Step, float]

    def best_first(self, steps: Sequence[Step]) -> list[Step]:
        """The steps that have a score other than NaN, the best first, and of equals the later."""
        scored = [step for step in reversed(steps) if not math.isnan(self.values.get(step, math.nan))]
        return sorted(scored, key=self.values.__getitem__, reverse=self.mode == "max")

    def describe(self, step: Step) -> str:
        return f"{self.name} {self.values[step]:.6g}".lstrip()


def chosen_metric(run: Run, wish: str | None) -> Metric:
    """The metric to rank steps by. `wish` is NAME, NAME:min, NAME:max, min or max."""
    values: dict[str, dict[Step, float]] = defaultdict(dict)
    modes: dict[str, str] = {}
    for step in (step for steps in run.series.values() for step in steps):
        for score in (
            *_in_name(step),
            *_in_trainer_state(run, step),
            *_own_lightning_scores(step),
            *_of_orbax(run, step),
        ):
            values[score.metric][step] = score.value
            if score.mode:
                modes[score.metric] = score.mode
    if not values:
        raise NotFound(
            run.directory,
            f"no metric is recorded in its steps' names, in {_TRAINER_STATE} or by Lightning or Orbax",
            phrase("Name the best with `--keep GLOB`"),
        )
    name, _, mode = (wish or "").rpartition(":")
    if mode not in _MODES:
        name, mode = wish or "", ""
    known = some(sorted(filter(None, values)), most=8) or "a figure with no name"
    if not name:
        likeliest = list(modes) or [usual for usual in _USUAL if usual in values] or list(values)
        if len(likeliest) > 1:
            raise UsageError(run.directory, "records several metrics", phrase("Give `--metric` with one of: {}", known))
        name = likeliest[0]
    if name not in values:
        raise NotFound(name, "is not recorded for any step", f"There is: {known}")
    if not (mode := mode or modes.get(name) or _mode_by_name(name)):
        stem = f"{name}:" if name else ""
        raise UsageError(
            run.directory,
            f"nothing says whether {name or 'the figure in the names'} is better low or high",
            phrase("Add `--metric {}min` or `--metric {}max`", stem, stem),
        )
    return Metric(name, mode, values[name])


def recorded_best(run: Run) -> dict[str, str]:
    """The names of the steps that a trainer now holds to be its best, each with the file that says so."""
    unnumbered = [step for step in run.whole.values() if step.number is None]
    best: dict[str, str] = {}
    for files in ([_TRAINER_STATE], *([f"{step.name}/{_TRAINER_STATE}" for step in line] for line in run.lines)):
        # The last step's may not have been written yet.
        states = ((file, _trainer_state(run, file)) for file in reversed(files))
        file, state = next(((file, state) for file, state in states if state), ("", {}))
        if isinstance(path := state.get("best_model_checkpoint"), str):
            best[_base_name(path)] = file
    for step in (*(line[-1] for line in run.lines), *unnumbered):
        scores = list(_lightning_scores(step))
        for name, score in scores:
            rivals = [other.value for _, other in scores if other.metric == score.metric]
            if score.value == (min if score.mode == "min" else max)(rivals):
                best |= {found.name: step.name for found in run.steps if _is_called(found, name)}
    return best


def _base_name(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def _mode_by_name(name: str) -> str:
    modes = [mode for mode, words in _MODES.items() if re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower())]
    return modes[0] if len(modes) == 1 else ""


def _in_name(step: Step) -> list[_Score]:
    """The scores in the step's name. Figures that share a name, or are several without one, are left out."""
    metrics = step.numbering.metrics if step.numbering else ()
    names = [name for name, _ in metrics]
    return [_Score(name, value) for name, value in metrics if names.count(name) == 1]


def _trainer_state(run: Run, file: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(state := json.loads(read_note(run.path(file), _LARGEST_TRAINER_STATE), parse_int=float), dict):
            return state
    return {}


def _of_orbax(run: Run, step: Step) -> list[_Score]:
    """What a CheckpointManager was given as `metrics`. Which of them it ranks by is only in the program."""
    if f"{step.name}/metrics/metrics" in step.files:
        found: object = _trainer_state(run, f"{step.name}/metrics/metrics")
    else:
        file = f"{step.name}/_CHECKPOINT_METADATA"
        found = _trainer_state(run, file).get("metrics") if file in step.files else None
    items = found.items() if isinstance(found, dict) else ()
    return [_Score(name, value) for name, value in items if isinstance(value, float)]


def _in_trainer_state(run: Run, step: Step) -> Iterator[_Score]:
    """The scores in trainer_state.json. Whether less or more is better is told from its best value and its history."""
    state = _trainer_state(run, f"{step.name}/{_TRAINER_STATE}") if step.is_directory else {}
    log = state.get("log_history")
    entries = [entry for entry in log if isinstance(entry, dict)] if isinstance(log, list) else []
    own = {name: value for entry in entries if entry.get("step") == step.number for name, value in entry.items()}
    best = state.get("best_metric")
    for name, value in own.items():
        if isinstance(value, float) and name not in ("step", "epoch"):
            history = [entry[name] for entry in entries if isinstance(entry.get(name), float)]
            ends = {min(history): "min", max(history): "max"}
            is_chosen = isinstance(best, float) and name.startswith("eval_") and len(ends) == 2
            yield _Score(name, value, ends.get(best) if is_chosen else None)


def _lightning_scores(step: Step) -> Iterator[tuple[str, _Score]]:
    """The scores that Lightning's callbacks saved in the step, each with the path of the file that got it."""
    if step.is_directory or not step.name.endswith(".ckpt") or not step.checkpoint.format.is_saved_by_lightning:
        return
    for match, value in _scalars(step, _LIGHTNING_SCORE):
        yield unquote(match[3]), _Score(unquote(match[1].replace("/", ".")), value, match[2])


def update_counts(step: Step) -> dict[str, float]:
    """By path, a few of the counters that its optimizer or its batch normalization keeps."""
    return {match[0]: value for match, value in islice(_scalars(step, _UPDATE_COUNT), _MOST_COUNTS)}


def _scalars(step: Step, pattern: re.Pattern[str]) -> Iterator[tuple[re.Match[str], float]]:
    """The step's numeric scalars whose paths match, as far as they can be read."""
    from ckptfs.analysis.scan import is_numeric, numbers

    with suppress(CkptfsError):
        for path, tensor in formats.open_checkpoint(step.checkpoint).tensors.items():
            if not tensor.shape and is_numeric(tensor) and (match := pattern.fullmatch(path)):
                yield match, float(next(numbers(tensor))[0].real)


def _own_lightning_scores(step: Step) -> list[_Score]:
    return [score for path, score in _lightning_scores(step) if _is_called(step, path)]


def _is_called(step: Step, path: str) -> bool:
    """Whether `path` ends in the step's name. In a tensor's path, the dots of a key have become slashes."""
    return re.sub(r"[.\\]", "/", f"/{path}").endswith("/" + step.name.replace(".", "/"))
