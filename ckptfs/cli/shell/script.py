"""Running the shell's commands as a script: all of its edits are staged, or none."""

import os

from ckptfs.cli import terminal, words
from ckptfs.cli.shell.interpreter import Interpreter, Leave
from ckptfs.cli.target import Target, run_watched
from ckptfs.commands.request import EDITS_PENDING, Reply, Request
from ckptfs.commands.table import find_verb
from ckptfs.commands.verb import Data
from ckptfs.errors import CkptfsError


def run(place: Target, text: str) -> int:
    """The exit status is that of the last command."""
    transaction = _Transaction(place)
    interpreter, status, line = Interpreter(transaction.run), 0, 0
    try:
        for line, typed in words.commands(text):  # noqa: B007 (the handler reads `line`)
            status = interpreter.obey(typed) if typed else status
    except Leave:
        pass
    except CkptfsError as error:
        place_in_script = f"line {line}: " if "\n" in text.strip() else ""
        transaction.roll_back(f"{place_in_script}{error}")
        return 2
    except BaseException:
        transaction.roll_back()
        raise
    transaction.release()
    if transaction.has_edits:
        terminal.notify(EDITS_PENDING)
    return status


class _Transaction:
    """Takes a savepoint before the first edit, and again before the first after each commit or rollback."""

    def __init__(self, place: Target) -> None:
        self._place, self._name = place, f"before-script-{os.urandom(3).hex()}"
        self._savepoint: Data = None
        self._own_steps, self._has_undone = 0, False
        self.has_edits = False

    def run(self, request: Request) -> Reply:
        verb = request.verb
        if verb.replaces_files and not (verb.commits or self.has_edits):
            self.release()  # it would refuse to lose the savepoint, which is a snapshot
        if request.edits and not verb.replaces_files and self._savepoint is None:
            self._savepoint, self._own_steps, self._has_undone = self._send("savepoint", name=self._name), 0, False
        reply = run_watched(self._place, request)
        if not verb.reports_stage:
            self.has_edits = reply.data["staged"] if verb.commits else EDITS_PENDING in reply.notices
        if request.edits:
            self._own_steps += verb.undo_steps > 0
            self._has_undone |= verb.undo_steps < 0
            if verb.commits or verb.ends_savepoint(reply.data):
                self.release()
        return Reply(verb.hide_snapshot(reply.data, self._name), reply.notices) if verb.hide_snapshot else reply

    def release(self) -> None:
        if self._savepoint:
            self._savepoint = None
            self._send("release", name=self._name)

    def roll_back(self, complaint: str | None = None) -> None:
        """Take the script's edits back, and only then print the `complaint`, which may say where the edits are."""
        from ckptfs.commit.in_place import STILL_STAGED, UNCHANGED

        is_taken_back, failure = False, None
        try:
            if self._savepoint is not None:
                own_steps = -1 if self._has_undone else self._own_steps
                is_taken_back = self._send("rewind", **self._savepoint, own_steps=own_steps)
        except CkptfsError as error:
            failure = error
        finally:
            if complaint:
                terminal.complain(complaint.replace(STILL_STAGED, UNCHANGED) if is_taken_back else complaint)
        if is_taken_back:
            terminal.notify("The script stopped there, and what it had staged was taken back.")
        elif failure:
            terminal.complain(f"the script's edits are still staged ({failure}). Take them back: restore {self._name}")

    def _send(self, verb: str, **arguments: object) -> Data:
        return run_watched(self._place, Request(find_verb(verb, internal=True), arguments)).data
