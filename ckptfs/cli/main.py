"""The `ckptfs` program."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

import click

from ckptfs import __version__
from ckptfs.cli import terminal
from ckptfs.commands import table
from ckptfs.commands.verb import Verb, example_text, usage_problem
from ckptfs.errors import CkptfsError, StorageError
from ckptfs.mount.process import tune_process
from ckptfs.storage import progress

# Commands that only the command line has. Heading -> name -> module:attribute.
_OWN_SECTIONS = {
    "Mount": {
        "mount": "mounting:mount",
        "umount": "mounting:umount",
        "try": "mounting:try_command",
        "doctor": "mounting:doctor",
    },
    "Shell": {"shell": "shell.command:shell", "completion": "completion:completion"},
}
_OWN = {name: place for section in _OWN_SECTIONS.values() for name, place in section.items()}


class _Program(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args and not ctx.resilient_parsing:  # click's versions differ in whether this is an error
            print(ctx.get_help(), file=sys.stderr)
            ctx.exit(2)
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_OWN, *table.VERBS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _OWN:
            module, attribute = _OWN[cmd_name].split(":")
            command: click.Command = getattr(importlib.import_module(f"ckptfs.cli.{module}"), attribute)
            return command
        return _command_for(table.find_verb(cmd_name)) if cmd_name in table.VERBS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        known = self.list_commands(ctx)
        if not (args[0] in known or args[0].startswith("-") or ctx.resilient_parsing):
            if len(args) == 1 and _may_be_checkpoint(args[0]):
                return super().resolve_command(ctx, ["shell", *args])
            raise table.no_such_command(args[0], () if args[0] == "help" else known, "See: ckptfs --help")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, names in (*_OWN_SECTIONS.items(), *table.SECTIONS.items()):
            commands = ((name, self.get_command(ctx, name)) for name in names)
            with formatter.section(heading):
                formatter.write_dl([(name, found.get_short_help_str(200)) for name, found in commands if found])


def _may_be_checkpoint(word: str) -> bool:
    """Whether a word that is no command is meant as a path, a TensorFlow prefix or a URL."""
    return "/" in word or "." in word or os.path.lexists(word) or os.path.lexists(word + ".index")


def _command_for(verb: Verb) -> click.Command:
    def run(as_json: bool, target: str | None = None, **arguments: Any) -> int:
        from ckptfs.cli.target import run_on
        from ckptfs.commands.request import Request

        request = Request(verb, arguments, as_json)
        reply = run_on(target, request)
        terminal.show(request, reply)
        return int(verb.is_finding(reply.data))

    target = click.Argument(["target"], shell_complete=click.Path().shell_complete)
    return verb.command(target, callback=run) if verb.takes_target else verb.command(callback=run)


@click.group(
    cls=_Program,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=example_text("mount runs/bert mnt\nstatus mnt\ncommit mnt\numount mnt"),
)
@click.version_option(__version__, prog_name="ckptfs", message="%(prog)s %(version)s")
def program() -> None:
    """Mount a model checkpoint as directories and .npy files, edit it with ordinary tools, and commit.

    Most commands take a TARGET: a checkpoint (its directory, its prefix or one of its files) or a mount point.
    Edits are staged, and nothing touches the checkpoint until `commit`. A TARGET alone opens the shell.
    """


def run(words: Sequence[str]) -> int:
    """The exit status: 0 done, 1 a finding, 2 a usage error or a failure."""
    with progress.noting_written() as written:
        return _run(words, written)


def _run(words: Sequence[str], written: list[str]) -> int:
    try:
        status = program.main(list(words), prog_name="ckptfs", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        terminal.complain(usage_problem(error, context.command_path if context else "ckptfs"))
    except CkptfsError as error:
        terminal.complain(str(error))
    except (click.Abort, KeyboardInterrupt):
        terminal.complain(terminal.despite("interrupted", written))
        return 130
    except OSError as error:
        terminal.complain(terminal.despite(str(StorageError.of(error)), written))
    else:
        return int(status or 0)
    return 2


def main() -> None:
    tune_process()
    terminal.set_up()
    status = run(sys.argv[1:])
    terminal.flush()
    gc.freeze()  # spares the interpreter a last search for cycles
    sys.exit(status)
