"""The shell at a terminal."""

import os
import sys
from contextlib import suppress
from functools import partial

from ckptfs.cli import terminal, words
from ckptfs.cli.shell.interpreter import Interpreter, Leave
from ckptfs.cli.shell.line_editing import line_editing
from ckptfs.cli.target import Target, run_watched
from ckptfs.commands.request import Request
from ckptfs.commands.table import find_verb
from ckptfs.commands.verb import Data
from ckptfs.errors import CkptfsError
from ckptfs.text import counted, printable


def run(place: Target) -> int:
    interpreter, status = Interpreter(partial(run_watched, place)), _status(place)
    terminal.say(f"{terminal.short(status['checkpoint'])}. Tab completes, `help` lists the commands, `exit` leaves.")
    if staged := _staged(status):
        terminal.say(f"{counted(staged, 'edit is', 'edits are')} already staged. See: status")
    if hasattr(sys.stdin, "reconfigure"):
        sys.stdin.reconfigure(errors="surrogateescape")
    with line_editing(place, interpreter), suppress(Leave):
        while True:
            _take_line(os.path.basename(status["checkpoint"]), interpreter)
    _offer_to_discard(place, interpreter)
    return 0


def _take_line(name: str, interpreter: Interpreter) -> None:
    try:
        for command in words.commands(input(printable(f"{name}:/{interpreter.scope}> "))):
            interpreter.obey(command.words)
    except CkptfsError as error:
        terminal.complain(str(error))
    except KeyboardInterrupt:
        terminal.say("")
    except EOFError:
        terminal.say("")
        raise Leave from None


def _status(place: Target) -> Data:
    return run_watched(place, Request(find_verb("status"))).data


def _staged(status: Data) -> int:
    return len(status["changes"]) + len(status["drafts"])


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
