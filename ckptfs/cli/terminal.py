"""Everything that is printed. Names are users' text, so nothing in them may reach the terminal as a command."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from ckptfs.storage import progress
from ckptfs.text import printable, without_secrets

if TYPE_CHECKING:
    from ckptfs.commands.request import Reply, Request

_QUIET_SECONDS = 0.3


def write(lines: Iterable[str]) -> None:
    try:
        sys.stdout.writelines(lines)
        sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`: the reader has what it wanted
        _drop_output()


def flush() -> None:
    """Write what waits for standard output, or drop it: the interpreter's own try, at exit, would be a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        _drop_output()


def _drop_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def set_up() -> None:
    """Whatever the locale, make file names UTF-8, as keys are, by starting again. A closed stream becomes /dev/null."""
    if sys.getfilesystemencoding() != "utf-8" and "utf8" not in sys._xoptions:
        os.execve(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]], os.environ | _in_utf8())
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115 (it takes the free descriptor for good)
        if mode == "w" and hasattr(stream := getattr(sys, name), "reconfigure"):
            stream.reconfigure(errors="backslashreplace")


def _in_utf8() -> dict[str, str]:
    """The variables that give a mount's daemon UTF-8 file names too, and leave the terminal its own encoding."""
    return {"PYTHONUTF8": "1", "PYTHONIOENCODING": os.environ.get("PYTHONIOENCODING") or sys.getfilesystemencoding()}


def despite(problem: str, written: list[str]) -> str:
    """The message of a command that was cut short, perhaps after the checkpoints `written` were."""
    return f"{problem}, but only after {', '.join(map(short, written))} had been written" if written else problem


def say(*lines: str) -> None:
    write(printable(line) + "\n" for line in lines)


def notify(*notices: str) -> None:
    for notice in notices:
        print(printable(notice), file=sys.stderr)


def complain(message: str) -> None:
    notify(f"ckptfs: {without_secrets(message)}")


def show(request: "Request", reply: "Reply") -> None:
    from ckptfs.commands.render import TERMINAL_WIDTH
    from ckptfs.commands.request import output_lines

    before = TERMINAL_WIDTH.set(_width())
    try:
        write(output_lines(request, reply.data))
    finally:
        TERMINAL_WIDTH.reset(before)
    notify(*reply.notices)


def _width() -> int | None:
    if not sys.stdout.isatty():
        return None
    import shutil

    return shutil.get_terminal_size().columns


def short(path: str, working_directory: str | None = None) -> str:
    """A path for display: relative to the working directory, if it is in there."""
    return path.removeprefix((working_directory or os.getcwd()).rstrip("/") + "/")


@contextmanager
def showing_progress() -> Iterator[None]:
    """A bar on standard error, if that is a terminal and the command takes a while."""
    if not sys.stderr.isatty():
        with progress.watched_by(progress.Progress(on_notice=notify)):
            yield
        return
    due, bar = time.monotonic() + _QUIET_SECONDS, None

    def update(state: progress.Progress) -> None:
        nonlocal due, bar
        if time.monotonic() >= due and state.label:
            due = time.monotonic() + 0.1
            bar = bar or stack.enter_context(_bar())
            task = bar.task_ids[0] if bar.task_ids else bar.add_task("")
            done = min(state.done, state.total)
            bar.update(task, description=printable(state.label), completed=done, total=state.total, refresh=True)

    with ExitStack() as stack, progress.watched_by(progress.Progress(on_change=update, on_notice=notify)):
        yield


def _bar() -> Any:
    from rich import console
    from rich import progress as bars

    label = bars.TextColumn("{task.description}", markup=False)
    columns = label, bars.BarColumn(), bars.DownloadColumn(), bars.TimeRemainingColumn()
    return bars.Progress(*columns, console=console.Console(stderr=True), transient=True, auto_refresh=False)
