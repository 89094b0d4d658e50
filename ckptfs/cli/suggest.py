"""What could come next on a command line. click finds the parameter, and paths come from the staged state."""

import os
import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import click
from click.shell_completion import ShellComplete

from ckptfs.commands.request import Reply, Request
from ckptfs.commands.table import find_verb
from ckptfs.commands.verb import TREE_PATH, Place
from ckptfs.errors import CkptfsError

# Runs a request on the target that the command, as parsed so far, is about.
Ask = Callable[[click.Context, Request], Reply]


class Suggestions(NamedTuple):
    words: Sequence[str] = ()
    # Whether the name of a file on disk is wanted.
    wants_file: bool = False


def suggest(command: click.Command, before: Sequence[str], start: str, ask: Ask, scope: str = "") -> Suggestions:
    """The words that begin with `start` and could follow those `before` it."""

    def names(ctx: click.Context, kind: str, typed: str) -> list[str]:
        if kind == "snapshot":
            return [row["name"] for row in ask(ctx, Request(find_verb("snapshots"))).data]
        directory = typed[: typed.rfind("/") + 1]
        path = TREE_PATH.convert(directory or ".", None, ctx)

        listing = Request(find_verb("ls"), {"path": path, "completing": typed[len(directory) :]})
        return [posixpath.join(directory, entry["name"]) for entry in ask(ctx, listing).data]

    with suppress(CkptfsError, OSError, click.ClickException):
        completer = ShellComplete(command, {"obj": Place(scope, names=names)}, command.name or "", "")
        items = completer.get_completions(list(before), start)
        # What a terminal would obey cannot be shown, nor typed.
        words = [item.value for item in items if item.type == "plain" and item.value.isprintable()]
        return Suggestions([word for word in words if word.startswith(start)], any(i.type != "plain" for i in items))
    return Suggestions()


def files(start: str) -> list[str]:
    directory, name = start[: start.rfind("/") + 1], start[start.rfind("/") + 1 :]
    with suppress(OSError), os.scandir(os.path.expanduser(directory) or ".") as entries:
        found = [entry for entry in entries if entry.name.startswith(name) and entry.name.isprintable()]
        return sorted(
            directory + entry.name + ("/" if entry.is_dir() else "") for entry in found if name or entry.name[0] != "."
        )
    return []
