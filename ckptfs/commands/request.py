"""One use of a verb: from words to a Request, to a Reply, to text."""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import click

from ckptfs.commands.table import find_verb
from ckptfs.commands.verb import Arguments, Data, Place, Verb, usage_problem
from ckptfs.errors import Refused, StorageError, UsageError
from ckptfs.messages import phrase
from ckptfs.text import printable, without_secrets

if TYPE_CHECKING:
    from ckptfs.workspace import Workspace

EDITS_PENDING = "Edits are staged and not yet committed. See: status"


@dataclass(frozen=True)
class Request:
    verb: Verb
    arguments: Arguments = field(default_factory=dict)
    as_json: bool = False

    @property
    def edits(self) -> bool:
        return self.verb.edits(self.arguments)


class Reply(NamedTuple):
    data: Data
    # For standard error.
    notices: Sequence[str] = ()


class HelpWanted(Exception):
    """Raised when a command has `--help`. Its message is the help."""


def split_words(line: str) -> list[str]:
    """Split a line as a shell does. A word that starts with # begins a comment; a # inside a word is text."""
    lexer, words = shlex.shlex(line, posix=True), []
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        while not line[lexer.instream.tell() :].lstrip().startswith("#"):  # type: ignore[attr-defined]
            if (word := lexer.get_token()) is None:
                break
            words.append(word)
    except ValueError as error:
        raise UsageError(without_secrets(line.strip()), str(error).lower()) from None
    return words


def parse(words: Sequence[str], place: Place) -> Request:
    """Parse a command of the control file or the shell, which names no checkpoint."""
    verb = find_verb(words[0])
    if not verb.takes_target:
        raise UsageError(
            f"{verb.name} is not about one checkpoint", hint=f"Run it on the command line: ckptfs {verb.name}"
        )
    command = verb.command()
    if {"-h", "--help"} & set(words[1 : words.index("--") if "--" in words else None]):
        raise HelpWanted(command.get_help(click.Context(command, info_name=verb.name, **command.context_settings)))
    try:
        arguments = command.make_context(verb.name, list(words[1:]), obj=place).params
    except click.ClickException as error:
        raise UsageError(verb.name, usage_problem(error, verb.name)) from None
    return Request(verb, arguments, arguments.pop("as_json"))


def execute(request: Request, workspace: "Workspace | None") -> Reply:
    """Run the verb, and gather the notices that go with its data."""
    try:
        if workspace is None:
            return Reply(request.verb.run(**request.arguments))
        if not (request.verb.reports_stage or request.verb.commits or request.verb.takes_back):
            workspace.require_opened()
        notices = _check_orphans(request.verb, workspace)
        shown = workspace
        if request.verb.only_lists:
            from ckptfs.workspace import listing

            shown, notices = listing.for_listing(workspace), [*notices, *listing.notices(workspace)]
        data = request.verb.run(shown, **request.arguments)
    except OSError as error:
        raise StorageError.of(error) from None
    if workspace.recovered:
        notices.append(f"An interrupted commit was {workspace.recovered}.")
        workspace.recovered = None
    if not (request.verb.reports_stage or workspace.is_outdated):
        notices += () if request.verb.report_damage else workspace.checkpoint.damage
        if not request.verb.reports_pieces:
            from ckptfs.commit import wholeness

            notices += wholeness.notices(workspace.checkpoint)
        if workspace.stage.stale:
            notices.append(workspace.stage.stale)
        elif not request.verb.commits and workspace.has_edits():
            notices.append(EDITS_PENDING)
    return Reply(data, notices)


def _check_orphans(verb: Verb, workspace: "Workspace") -> list[str]:
    """A notice of edits whose checkpoint is gone. Raises if a step without them would be written in its place."""
    from ckptfs.workspace import describe_orphans

    location = workspace.location
    if verb.writes_tensors and (orphans := workspace.orphans_of_run()) and not workspace.has_edits():
        raise Refused(
            location.picked_from,
            f"now stands for {location.name_in_run}, which has no edits",
            phrase("{}. To go on without them, name that step", describe_orphans(orphans)),
        )
    return [] if verb.reports_stage else workspace.orphan_notices(verb.writes_tensors or verb.takes_back)


def output_lines(request: Request, data: Data) -> Iterator[str]:
    """A reply's data as JSON or as text, with no control characters but newlines and the tabs between cells."""
    if request.as_json:
        to_json = request.verb.to_json
        yield from to_json(data) if to_json else [json.dumps(data, allow_nan=False, default=list) + "\n"]
        return
    for line in request.verb.render(data):
        yield (printable(line) if isinstance(line, str) else "\t".join(map(printable, line))) + "\n"
