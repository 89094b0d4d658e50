"""What a verb is: click parameters, a function that returns data, and one that renders the data for people."""

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import click

from ckptfs import storage
from ckptfs.errors import UsageError
from ckptfs.tensors.patterns import EMPTY_NAME
from ckptfs.text import without_secrets

if TYPE_CHECKING:
    _TextType = click.ParamType[str]
else:  # it takes no parameter before click 8.4
    _TextType = click.ParamType

# Arguments and data are plain JSON values, because they may cross the mount's socket.
Arguments = Mapping[str, Any]
Data = Any
# A line of text, or cells to be joined by tabs. Whoever prints them escapes what is not printable.
Line = str | tuple[str, ...]
Render = Callable[[Data], Iterable[Line]]


@dataclass(frozen=True)
class Streamed:
    """Data that may be too large to hold. The batches are made as they are printed, and can be read once."""

    head: Data
    batches: Iterable[Data]


@dataclass(frozen=True)
class Rows:
    """Stands for a list in data that is long and seldom read. `json.dumps` needs `default=list` for it."""

    items: Sequence[Any]
    row: Callable[[Any], Data]

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Data]:
        return map(self.row, self.items)


class Place(NamedTuple):
    """What relative paths in a command are relative to. It is click's `obj`."""

    scope: str = ""
    # False in the control file, whose reader cannot know the writer's working directory.
    has_working_directory: bool = True
    # While completing: the names of a kind, "path" or "snapshot", that could finish what is typed.
    names: Callable[[click.Context, str, str], list[str]] | None = None


class _TreePath(_TextType):
    """A path, scope or pattern in the checkpoint. In the root it is left as typed, since it may be a stored key."""

    name = "path"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not value:
            raise UsageError(EMPTY_NAME)
        scope = _place(ctx).scope
        if not scope and not {".", ".."} & set(value.split("/")):
            return value
        path = posixpath.normpath(posixpath.join("/", scope, value)).lstrip("/")
        return path + "/" if not path or value.endswith(("/", "/.", "..")) or value == "." else path

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        return completing("path")(ctx, param, incomplete)


class _DiskPath(_TextType):
    """A file, directory, checkpoint or URL."""

    name = "file"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not value or "\0" in value:
            self.fail(f"{value!r} is not a path", param, ctx)
        value = storage.argument_of(value)
        if storage.is_remote(value) or os.path.isabs(value):
            return value
        if not _place(ctx).has_working_directory:
            self.fail(f"{value} must be an absolute path in the control file", param, ctx)
        return os.path.join(os.getcwd(), os.path.expanduser(value))

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        return click.Path().shell_complete(ctx, param, incomplete)


TREE_PATH = _TreePath()
DISK_PATH = _DiskPath()
JSON_OPTION = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON.")


def _place(ctx: click.Context | None) -> Place:
    return ctx.obj if ctx and isinstance(ctx.obj, Place) else Place()


def completing(kind: str) -> Callable[[click.Context, click.Parameter, str], list[Any]]:
    """A `shell_complete` callback for click that offers the checkpoint's names of this kind."""

    def complete(ctx: click.Context, _: click.Parameter, typed: str) -> list[Any]:
        from click.shell_completion import CompletionItem

        names = _place(ctx).names
        return [CompletionItem(name) for name in names(ctx, kind, typed)] if names else []

    return complete


def _never(_: Any) -> bool:
    return False


def unless_dry_run(arguments: Arguments) -> bool:
    return not arguments.get("dry_run")


class Verb(NamedTuple):
    name: str
    # Called with a Workspace, if it takes a target, and then the arguments by keyword. Its docstring is the help.
    run: Callable[..., Data]
    render: Render
    parameters: Sequence[click.Parameter]
    # What follows `ckptfs` in one or more lines that would work.
    example: str
    # Whether, with these arguments, it changes the stage or the checkpoint.
    edits: Callable[[Arguments], bool] = _never
    # Whether this data means exit status 1.
    is_finding: Callable[[Data], bool] = _never
    # For a verb whose job is to find damage: its data, given why the checkpoint cannot even be opened.
    report_damage: Callable[[str], Data] | None = None
    # For a verb that can replace a checkpoint that cannot be opened: its data, given the path and the arguments, or
    # None if it cannot help.
    without_checkpoint: Callable[..., Data] | None = None
    # For a verb that may be about a whole run: its data, given the path and the arguments, or None if it is not.
    of_run: Callable[..., Data] | None = None
    takes_target: bool = True
    # For arguments such as -1.
    allows_dashes: bool = False
    # For Streamed data: the pieces of its JSON.
    to_json: Callable[[Data], Iterable[str]] | None = None
    # It runs the user's editor, so the client drives it in several requests.
    uses_editor: bool = False
    # Its data tells the whole state of the stage. So it gets no notices, and a mount answers it during another command.
    reports_stage: bool = False
    # It reads no values, so it also shows the tensors whose values are not to be had, as in a stale stage.
    only_lists: bool = False
    # Its own output says when the checkpoint is a piece of a larger one.
    reports_pieces: bool = False
    # It writes the staged tensors to disk, so it is refused where a run has moved on from the step that has the edits.
    writes_tensors: bool = False
    # It may replace the checkpoint's files, which a script cannot take back.
    replaces_files: bool = False
    # Its data has the `method` and `changes` of a commit, and whether edits are still `staged`.
    commits: bool = False
    # It takes edits back, so it tells of any that it cannot reach because their checkpoint is gone.
    takes_back: bool = False
    # How an edit by it moves the undo history: one step on, not at all, or one step back.
    undo_steps: Literal[1, 0, -1] = 1
    # Whether this data means that a script's savepoint is no longer of use.
    ends_savepoint: Callable[[Data], bool] = _never
    # For data that lists snapshots: the same without the one of that name, which is a script's savepoint.
    hide_snapshot: Callable[[Data, str], Data] | None = None

    def command(self, *leading: click.Parameter, callback: Callable[..., int] | None = None) -> click.Command:
        return click.Command(
            self.name,
            params=[*leading, *self.parameters, JSON_OPTION],
            callback=callback,
            help=self.run.__doc__,
            epilog=example_text(self.example),
            context_settings={"ignore_unknown_options": self.allows_dashes, "help_option_names": ["-h", "--help"]},
        )

    def disk_paths(self, arguments: Arguments) -> list[str]:
        values = [arguments.get(parameter.name or "") for parameter in self.parameters if parameter.type is DISK_PATH]
        return [path for value in values if value for path in ([value] if isinstance(value, str) else value)]


def usage_problem(error: click.ClickException, command: str) -> str:
    """click's message as a whole sentence, without secrets, and pointing to the help."""
    message = without_secrets(error.format_message())
    return f"{message}{'' if message.endswith(('.', '?', '?)')) else '.'} See: {command} --help"


def example_text(example: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  ckptfs {line}" for line in example.splitlines())


def verb(name: str, *, render: Render, example: str, **traits: Any) -> Callable[[Callable[..., Data]], Verb]:
    """The decorator that makes a function a Verb, with `traits` as its fields. It goes above click's decorators."""

    def define(run: Callable[..., Data]) -> Verb:
        return Verb(name, run, render, getattr(run, "__click_params__", [])[::-1], example, **traits)

    return define


dry_run_option = click.option("--dry-run", "-n", is_flag=True, help="Say what would be done, and change nothing.")
