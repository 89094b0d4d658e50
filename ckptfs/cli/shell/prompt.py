"""The shell at a terminal, with history and tab completion where Python has readline."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import click

from ckptfs.cli import terminal, words
from ckptfs.cli.shell.interpreter import OWN_COMMANDS, Interpreter, Leave
from ckptfs.cli.suggest import files, suggest
from ckptfs.cli.target import Target, run_at, run_watched
from ckptfs.commands.request import Request
from ckptfs.commands.table import VERBS, find_verb, verbs_with_target
from ckptfs.commands.verb import TREE_PATH, Data
from ckptfs.errors import CkptfsError
from ckptfs.stage import home
from ckptfs.storage import disk, progress
from ckptfs.text import counted, printable, without_secrets

_HISTORY_FILE = "shell_history"
_HISTORY_LINES = 1000
# The argument of `cd`.
_SCOPE = click.Argument(["scope"], type=TREE_PATH)


def run(place: Target) -> int:
    """Take commands until the user leaves, and then offer to discard what is not committed."""
    interpreter, status = Interpreter(partial(run_watched, place)), _status(place)
    terminal.say(f"{terminal.short(status['checkpoint'])}. Tab completes, `help` lists the commands, `exit` leaves.")
    if staged := _staged(status):
        terminal.say(f"{counted(staged, 'edit is', 'edits are')} already staged. See: status")
    if hasattr(sys.stdin, "reconfigure"):
        sys.stdin.reconfigure(errors="surrogateescape")
    with _line_editing(place, interpreter), suppress(Leave):
        while True:
            _take_line(os.path.basename(status["checkpoint"]), interpreter)
    _offer_to_discard(place, interpreter)
    return 0


def _take_line(name: str, interpreter: Interpreter) -> None:
    try:
        with progress.noting_written() as written:
            for command in words.commands(input(printable(f"{name}:/{interpreter.scope}> "))):
                interpreter.obey(command.words)
    except CkptfsError as error:
        terminal.complain(str(error))
    except KeyboardInterrupt:
        terminal.say("")
        if written:
            terminal.complain(terminal.despite("interrupted", written))
    except EOFError:
        terminal.say("")
        raise Leave from None


def _status(place: Target) -> Data:
    return run_watched(place, Request(find_verb("status"))).data


def _staged(status: Data) -> int:
    return sum(len(status[kind]) for kind in ("changes", "metadata", "side_files", "drafts"))


def _offer_to_discard(place: Target, interpreter: Interpreter) -> None:
    if not (staged := _staged(_status(place))):
        return
    terminal.say(f"{counted(staged, 'edit is', 'edits are')} not committed, and will stay staged for next time.")
    try:
        answer = input(f"Discard {'it' if staged == 1 else 'them'} instead? [y/N] ")
    except (EOFError, KeyboardInterrupt):
        terminal.say("")
        return
    if answer.strip().lower() in ("y", "yes"):
        interpreter.obey(["discard"])


@contextmanager
def _line_editing(place: Target, interpreter: Interpreter) -> Iterator[None]:
    """Give `input` tab completion and a history that is kept between shells, without secrets."""
    try:
        import readline
    except ImportError:
        yield
        return
    found: list[str] = []

    def complete(fragment: str, number: int) -> str | None:
        if number == 0:
            found[:] = completions(
                place, interpreter.scope, readline.get_line_buffer()[: readline.get_endidx()], fragment
            )
        return found[number] if number < len(found) else None

    readline.set_completer(complete)
    readline.set_completer_delims(" \t;/'\"")
    readline.parse_and_bind("bind ^I rl_complete" if "libedit" in (readline.__doc__ or "") else "tab: complete")
    readline.set_history_length(_HISTORY_LINES)
    history = os.path.join(home.state_directory(), _HISTORY_FILE)
    with suppress(OSError):
        readline.read_history_file(history)
    try:
        yield
    finally:
        for number in range(readline.get_current_history_length()):
            readline.replace_history_item(number, without_secrets(readline.get_history_item(number + 1) or ""))
        with suppress(OSError):
            disk.make_directories(os.path.dirname(history), 0o700)
            readline.write_history_file(history)


def completions(place: Target, scope: str, line: str, fragment: str) -> list[str]:
    """The completions of `fragment`, which is the end of `line`, quoted as readline is to insert them."""
    before, current = words.being_typed(line)
    start, quote = words.unquoted(current)
    candidates = _candidates(place, scope, before, start)
    found = list(words.insertions(current, fragment, candidates))
    return [found[0] + quote + " "] if len(found) == 1 and not found[0].endswith(("/", ".")) else found


def _candidates(place: Target, scope: str, before: list[str], start: str) -> list[str]:
    if before in ([], ["help"]):
        return [name for name in (*verbs_with_target(), *OWN_COMMANDS) if name.startswith(start)]
    name, *arguments = before
    if name != "cd" and name not in VERBS:
        return []
    command = find_verb(name).command() if name in VERBS else click.Command(name, params=[_SCOPE])
    found = suggest(command, arguments, start, lambda _, request: run_at(place, request), scope)
    return (
        files(start)
        if found.wants_file
        else [word for word in found.words if name != "cd" or word.endswith(("/", "."))]
    )
