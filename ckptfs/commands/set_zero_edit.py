"""`set`, `zero` and `edit`: give tensors new values from the command line."""

from collections.abc import Iterator, Sequence

import click

from ckptfs.commands.options import pattern_argument, role_option
from ckptfs.commands.render import remarks, tensors_named, with_warnings
from ckptfs.commands.verb import TREE_PATH, Data, unless_dry_run, verb
from ckptfs.errors import Refused, Stale, UsageError
from ckptfs.messages import phrase
from ckptfs.tensors.dtypes import STRING
from ckptfs.tensors.paths import SUFFIX, decode
from ckptfs.text import natural_order, some
from ckptfs.workspace import Workspace, selection
from ckptfs.workspace.batch import warnings_between


def _render_zero(data: Data) -> Iterator[str]:
    yield f"Zeroed {tensors_named(data['paths'])}"
    if data["skipped"]:
        yield f"Left as they are, having no zero: {some(data['skipped'])}"
    yield from remarks(data)


@verb("zero", render=_render_zero, example="zero runs/bert cls\nzero runs/bert --role optimizer", edits=unless_dry_run)
@pattern_argument("path", metavar="PATH")
@role_option
def zero(workspace: Workspace, path: str, roles: Sequence[str] = ()) -> Data:
    """Fill a tensor, a scope or what a glob matches with zeros."""
    from ckptfs.operations import set_zero

    paths = sorted(selection.tensor_or_matches(workspace, path, roles), key=natural_order)
    before = workspace.stage.fork()
    zeroed = set_zero.zero(workspace, paths)
    skipped = sorted(set(paths) - set(zeroed), key=natural_order)
    return with_warnings({"paths": zeroed, "skipped": skipped}, warnings_between(workspace, before))


@verb(
    "set",
    render=lambda data: [f"Set {data['path']}", *remarks(data)],
    example="set runs/bert global_step 0",
    edits=unless_dry_run,
    allows_dashes=True,
)
@click.argument("path", type=TREE_PATH)
@click.argument("value")
def set_value(workspace: Workspace, path: str, value: str) -> Data:
    """Give a tensor a value, keeping its dtype and shape.

    VALUE is a number, which fills the tensor, a list such as '[1, 2]', or the text for a string.
    """
    from ckptfs.operations import set_zero

    path = workspace.resolve(path)
    before = workspace.stage.fork()
    warnings = set_zero.fill(workspace, path, value)
    return with_warnings({"path": path}, warnings + warnings_between(workspace, before))


@verb(
    "edit",
    render=lambda data: [f"Set {data['path']}" if data["changed"] else f"{data['path']} is unchanged"],
    example="edit runs/bert config",
    uses_editor=True,
    edits=unless_dry_run,
)
@click.argument("path", type=TREE_PATH)
def edit(
    workspace: Workspace, path: str, has_editor: bool = False, old: str | None = None, new: str | None = None
) -> Data:
    """Edit a scalar string in $EDITOR."""
    # The client runs the editor. It asks for the text, and comes back with that as `old` and the result as `new`.
    if not has_editor:
        raise UsageError(
            "edit needs a terminal for its editor", hint="Use it on the command line, or here: set PATH TEXT"
        )
    from ckptfs.operations import set_zero
    from ckptfs.tensors.strings import strings_of

    path = workspace.resolve(path)
    tensor = workspace.tensors[path]
    if tensor.dtype is not STRING or tensor.count != 1:
        raise Refused(
            path, f"is {tensor.describe()}, not one string", phrase("Change it with: `set`, or save and load")
        )
    workspace.stage.check_writable()
    workspace.stage.check_editable([path + SUFFIX])
    text = decode(strings_of(tensor).elements(0, 1)[0])
    if new is None:
        return {"path": path, "text": text}
    if text != old:
        raise Stale(path, "was changed while the editor was open")
    set_zero.fill(workspace, path, new)
    return {"path": path, "changed": True}
