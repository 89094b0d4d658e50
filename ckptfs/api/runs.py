"""Directories of steps. Each function returns what its command prints with --json."""

import os
from collections.abc import Iterable
from typing import Any

from ckptfs.api.access import Names, PathLike, chosen, listed, python_errors
from ckptfs.errors import UsageError
from ckptfs.runs import average as averaging
from ckptfs.runs import repair as repairing
from ckptfs.runs import retention
from ckptfs.runs.discovery import describe_steps, find_run
from ckptfs.runs.gc import Policy, collect


def steps(directory: PathLike, *, step_pattern: str | None = None) -> list[dict[str, Any]]:
    """The steps in a training or serving directory, by number."""
    with python_errors():
        return describe_steps(find_run(os.fspath(directory), step_pattern, to_list=True))


def average(
    checkpoints: PathLike | Iterable[PathLike],
    to: PathLike,
    *,
    last: int | None = None,
    weights: Iterable[float] | None = None,
    only: str | None = None,
    role: Names | None = None,
    trainable: bool = False,
    exclude: Names | None = None,
    step_pattern: str | None = None,
    format: str | None = None,
    overwrite: bool = False,
    latest: bool = False,
) -> dict[str, Any]:
    """Write the average of several checkpoints, or of the `last` steps of one directory.

    What `only`, `role`, `trainable` and `exclude` do not select comes from the newest.
    """
    sources = [checkpoints] if isinstance(checkpoints, str | os.PathLike) else checkpoints
    paths, shares = [os.fspath(source) for source in sources], None if weights is None else list(weights)
    with python_errors():
        return averaging.average(
            paths,
            os.fspath(to),
            last,
            shares,
            step_pattern,
            format,
            overwrite,
            latest,
            only,
            chosen(role, trainable, exclude),
        )


def gc(
    directory: PathLike,
    *rules: retention.Rule,
    keep: Names | None = None,
    keep_best: int | None = None,
    metric: str | None = None,
    unlisted: bool = False,
    force: bool = False,
    step_pattern: str | None = None,
    apply: bool = False,
) -> dict[str, Any]:
    """Say which steps no rule, glob in `keep` or `keep_best` keeps, and with `apply`, delete them.

    A step that may not be an older one of the same run stays unless `force`, and one that the `checkpoint` file has
    dropped stays unless `unlisted`.
    """
    if not (rules or keep or keep_best or unlisted) or not all(map(callable, rules)):
        raise UsageError("gc needs a rule, such as ckptfs.retention.largest(3), or keep=GLOB")
    labelled = {f"rule {number}": rule for number, rule in enumerate(rules, 1)}
    with python_errors():
        policy = Policy(labelled, listed(keep), keep_best, metric, unlisted, force)
        return collect(os.fspath(directory), policy, apply, step_pattern)


def repair(directory: PathLike, *, step_pattern: str | None = None, apply: bool = False) -> dict[str, Any]:
    """Say what is wrong with a run's state file and which shards are strays, and with `apply`, mend that."""
    with python_errors():
        return repairing.repair(os.fspath(directory), apply, step_pattern)
