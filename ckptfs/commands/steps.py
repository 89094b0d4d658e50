"""`steps`: list the steps of a run, or follow one tensor across them."""

import time
from collections.abc import Iterator

import click

from ckptfs.commands.render import columns
from ckptfs.commands.verb import DISK_PATH, Data, verb
from ckptfs.errors import UsageError
from ckptfs.messages import phrase
from ckptfs.runs.discovery import describe_steps, find_run
from ckptfs.runs.run import Run
from ckptfs.text import format_size

directory_argument = click.argument("directory", metavar="DIR", type=DISK_PATH)
step_pattern_option = click.option(
    "--step-pattern", metavar="REGEX", help="Read a step's number from its name with this regex's first group."
)


def number_cell(row: Data) -> str:
    return "-" if row["step"] is None else str(row["step"])


def _render(data: Data) -> Iterator[str]:
    if isinstance(data, dict):
        yield from _render_tracked(data)
        return
    rows = [
        (number_cell(row), row["name"], _time(row["time"]), format_size(row["bytes"]), ", ".join(_notes(row)))
        for row in data
    ]
    yield from columns([("STEP", "NAME", "TIME", "SIZE"), *rows], right={0, 3})
    yield from (f"{row['name']} is incomplete: {row['problem']}" for row in data if row["problem"])
    if not all(row["checked"] for row in data):
        yield "On a server only a few steps are opened. To see whether another is whole: ckptfs check STEP"


def _time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds)) if seconds else "-"


def _notes(row: Data) -> Iterator[str]:
    notes = {
        "latest": row["latest"],
        "set aside": row["set_aside"],
        "incomplete": row["incomplete"],
        "not checked": not row["checked"],
        "not listed": row["listed"] is False,
        "staged edits": row["staged"],
        f"mounted at {row['mounted_at']}": row["mounted_at"],
    }
    return (note for note, applies in notes.items() if applies)


def _render_tracked(data: Data) -> Iterator[str]:
    rows = []
    for row in data["steps"]:
        figures = ("-" if row[measure] is None else f"{row[measure]:.6g}" for measure in ("norm", "change", "drift"))
        counts = (f"{row[key]:,} {kind}" for key, kind in (("nan", "NaN"), ("inf", "Inf")) if row[key])
        rows.append((number_cell(row), row["name"], *figures, row["problem"] or ", ".join(counts)))
    yield from columns([("STEP", "NAME", "NORM", "CHANGE", "DRIFT"), *rows], right={0, 2, 3, 4})
    if data["first_nan"]:
        yield f"{data['path']} first has a NaN in {data['first_nan']}"
    else:
        yield f"{data['path']} has no NaN in any step" + (
            " that was read" if any(row["problem"] for row in data["steps"]) else ""
        )
    if data["file"]:
        yield f"Wrote {data['file']}"


@verb(
    "steps",
    render=_render,
    example="steps runs/bert\nsteps runs/bert --track bert/pooler/kernel -o kernel.png",
    takes_target=False,
)
@directory_argument
@click.option("--track", metavar="PATH", help="Show this tensor's norm and drift, and the first step with a NaN.")
@click.option("--output", "-o", type=DISK_PATH, help="With --track, also draw it in this .png, .svg or .pdf file.")
@step_pattern_option
def steps(directory: str, track: str | None = None, output: str | None = None, step_pattern: str | None = None) -> Data:
    """List the steps in a training or serving directory, or follow one tensor through them.

    CHANGE is the L2 distance from the step before, and DRIFT that from the first.
    """
    if output and track is None:
        raise UsageError("-o draws one tensor over the run", hint=phrase("Add `--track PATH`"))
    run = find_run(directory, step_pattern, to_list=track is None)
    return describe_steps(run) if track is None else _tracked(run, track, output) | {"file": output}


def _tracked(run: Run, path: str, output: str | None) -> Data:
    from ckptfs.analysis.figures import drawing
    from ckptfs.runs import track

    if output is None:
        return track.track(run, path)
    with drawing(output, track.PLOT_INCHES) as figure:
        track.draw(figure, tracked := track.track(run, path))
    return tracked
