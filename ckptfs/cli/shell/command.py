"""The command that starts a shell."""

import sys

import click

from ckptfs.commands.verb import example_text
from ckptfs.text import typed_text


@click.command(
    epilog=example_text("shell runs/bert\nshell runs/bert -c 'rm -r cls; commit'\nshell runs/bert < fix.txt")
)
@click.argument("target", shell_complete=click.Path().shell_complete)
@click.option("-c", "commands", metavar="COMMANDS", multiple=True, help="Run these, and leave. May be repeated.")
def shell(target: str, commands: tuple[str, ...]) -> int:
    """Explore and edit at a prompt, or run a script.

    With -c or piped input it is a script: at the first error it stops, undoes what it staged and exits with 2.
    """
    from ckptfs.cli.shell import prompt, script
    from ckptfs.cli.target import find_target

    place = find_target(target)
    if commands:
        return script.run(place, "\n".join(commands).replace("\r\n", "\n"))
    if sys.stdin and sys.stdin.isatty():
        return prompt.run(place)
    return script.run(place, typed_text(sys.stdin.buffer.read()) if sys.stdin else "")
