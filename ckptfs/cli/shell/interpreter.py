"""Running the shell's commands. The stage is taken anew for each, so a mount or another shell can share it."""

from collections.abc import Callable, Sequence

import click

from ckptfs.cli import terminal
from ckptfs.commands import table
from ckptfs.commands.request import EDITS_PENDING, HelpWanted, Reply, Request, parse, split_words
from ckptfs.commands.verb import TREE_PATH, Place
from ckptfs.errors import NotFound, StorageError, UsageError
from ckptfs.storage.local import closing_dropped_files

OWN_COMMANDS = {
    "cd": "Go to a scope: a path, .. for the one above, - for the last one, nothing for the root.",
    "pwd": "Print the current scope.",
    "help": "List the commands, or describe one.",
    "exit": "Leave. Edits stay staged.",
}


class Leave(Exception):
    """The user asked to exit."""


class Interpreter:
    def __init__(self, run: Callable[[Request], Reply]) -> None:
        self._run = run
        self.scope = self._last_scope = ""
        # Each is said once, not after every command.
        self._said = {EDITS_PENDING}

    def obey(self, typed: Sequence[str]) -> int:
        """Run one command and return its exit status, which is 1 for a finding. A failure raises CkptfsError."""
        try:
            with closing_dropped_files():
                return self._obey([word for quoted in typed for word in split_words(quoted)], typed)
        except HelpWanted as wanted:
            terminal.say(*str(wanted).split("\n"))
            return 0
        except OSError as error:
            raise StorageError.of(error) from None

    def _obey(self, words: list[str], typed: Sequence[str]) -> int:
        if operator := next((word for word in typed if word in ("|", "||", ">", ">>", "<", "&")), None):
            raise UsageError(operator, "this shell has no pipes or redirection", "Use the command line, or quote it")
        match words:
            case []:
                pass
            case ["cd"] | ["cd", _] if words[-1] not in ("-h", "--help"):
                self._go_to(words[1] if words[1:] else "/")
            case ["pwd"]:
                terminal.say("/" + self.scope)
            case ["exit" | "quit"]:
                raise Leave
            case ["help" | "?"]:
                self._list_commands()
            case ["help", name] | [name, "-h" | "--help"] if name in OWN_COMMANDS:
                terminal.say(OWN_COMMANDS[name])
            case ["help", name]:
                parse([name, "--help"], Place())
            case [name, *_] if name in OWN_COMMANDS:
                raise UsageError(name, "too many arguments", f"See: help {name}")
            case _:
                return self._run_verb(parse(words, Place(self.scope)))
        return 0

    def _run_verb(self, request: Request) -> int:
        reply = self._run(request)
        terminal.show(request, Reply(reply.data, [notice for notice in reply.notices if notice not in self._said]))
        self._said.update(reply.notices)
        return int(request.verb.is_finding(reply.data))

    def _go_to(self, name: str) -> None:
        context = click.Context(click.Command("cd"), obj=Place(self.scope))
        path = (self._last_scope if name == "-" else TREE_PATH.convert(name, None, context)).strip("/")
        scope = ""
        if path:
            try:
                first, *_ = self._run(Request(table.find_verb("ls"), {"path": path + "/"})).data
                scope = first["path"].removesuffix(first["name"]).rstrip("/")
            except NotFound:
                pass
            if not scope:
                raise NotFound(name, "no such scope", "List them with: ls")
        self.scope, self._last_scope = scope, self.scope

    def _list_commands(self) -> None:
        formatter, usable = click.HelpFormatter(max_width=110), table.verbs_with_target()
        for heading, names in table.SECTIONS.items():
            rows = [(name, table.find_verb(name).command().get_short_help_str(200)) for name in names if name in usable]
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)
        with formatter.section("Shell"):
            formatter.write_dl(list(OWN_COMMANDS.items()))
        terminal.say(*formatter.getvalue().splitlines(), "", "For more about one: help COMMAND")
