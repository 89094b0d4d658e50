"""`set`, `zero` and `edit`: give tensors new values from the command line."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import click

from ckptfs.commands.options import pattern_argument, role_option
from ckptfs.commands.render import remarks, tensors_named, with_warnings
from ckptfs.commands.verb import TREE_PATH, Data, unless_dry_run, verb
from ckptfs.errors import NotFound, Refused, Stale, UsageError
from ckptfs.messages import phrase
from ckptfs.tensors.dtypes import STRING
from ckptfs.tensors.paths import SUFFIX, decode
from ckptfs.text import natural_order, some
from ckptfs.workspace import Workspace, selection
from ckptfs.workspace.batch import warnings_between


def _render_zero(data: Data) -> Iterator[str]:
    yield f"Zeroed {tensors_named(data['paths'])}{data.get('slice', '')}"
    if data["skipped"]:
        yield f"Left as they are, having no zero: {some(data['skipped'])}"
    yield from remarks(data)


@verb("zero", render=_render_zero, example="zero runs/bert cls\nzero runs/bert --role optimizer", edits=unless_dry_run)
@pattern_argument("path", metavar="PATH")
@role_option
def zero(workspace: Workspace, path: str, roles: Sequence[str] = ()) -> Data:
    """Fill a tensor, a slice of one, a scope or what a glob matches with zeros. A string that is named is emptied."""
    from ckptfs.operations import set_zero
    from ckptfs.operations.reset_optimizer import warnings_of_zeroing

    named, index = (None, "") if selection.only_roles(roles) else _named_tensor(workspace, path)
    before = workspace.stage.fork()
    found = selection.without_excluded(workspace, [named], roles) if named else selection.select(workspace, path, roles)
    paths = sorted(found, key=natural_order)
    warnings = warnings_of_zeroing(workspace, paths)
    if named:
        set_zero.zero_one(workspace, named, index)
    zeroed = paths if named else set_zero.zero(workspace, paths)
    data = {"paths": zeroed, "skipped": sorted(set(paths) - set(zeroed), key=natural_order)}
    return with_warnings(data | ({"slice": index} if index else {}), warnings + warnings_between(workspace, before))


def _named_tensor(workspace: Workspace, name: str) -> tuple[str | None, str]:
    """The one tensor that `name` stands for, if it does, and the slice of it."""
    try:
        path, index = selection.split_slice(workspace, name)
    except NotFound:
        return None, ""
    if index:
        with suppress(NotFound):
            matched = selection.select(workspace, name)
            raise UsageError(
                name,
                f"could be a slice of {path}, or a glob that matches {some(matched)}",
                f"Write the slice as {path}{SUFFIX}{index}, or name those tensors",
            )
    return path, index


@verb(
    "set",
    render=lambda data: [f"Set {data['path']}{data.get('slice', '')}", *remarks(data)],
    example="set runs/bert global_step 0\nset runs/bert 'cls/bias[:2]' 0 --where nan",
    edits=unless_dry_run,
    allows_dashes=True,
)
@click.argument("path", type=TREE_PATH)
@click.argument("value")
@click.option("--where", type=click.Choice(["nan", "inf", "nonfinite"]), help="Set only the values that are so.")
def set_value(workspace: Workspace, path: str, value: str, where: str | None = None) -> Data:
    """Give a tensor, or a slice of one, a value, keeping its dtype and shape.

    VALUE is a number, which fills the tensor, a list such as '[1, 2]', or the text for a string.
    """
    from ckptfs.operations import set_zero

    path, index = selection.split_slice(workspace, path)
    before = workspace.stage.fork()
    warnings = set_zero.fill(workspace, path, value, index, where)
    return with_warnings(
        {"path": path} | ({"slice": index} if index else {}), warnings + warnings_between(workspace, before)
    )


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
