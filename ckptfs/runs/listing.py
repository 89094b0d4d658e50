"""A run's steps as plain data."""

from typing import Any

from ckptfs.runs.model import Run
from ckptfs.runs.use import Uses


def describe_steps(run: Run) -> list[dict[str, Any]]:
    uses = Uses(run)
    return [
        {
            "name": step.name,
            "step": step.number,
            "path": step.location.name if step.location else run.path(step.name),
            "time": run.time_of(step),
            "bytes": step.size,
            "latest": step is run.latest,
            "incomplete": step.problem is not None,
            "problem": step.problem,
            "listed": step.name in run.mentions if run.state else None,
            "staged": use.is_staged_upon,
            "mounted_at": use.mounted_at,
        }
        for step, use in zip(run.steps, map(uses.of, run.steps), strict=True)
    ]
