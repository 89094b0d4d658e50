"""`meta`: list, read and stage the values that are not tensors."""

import json
from collections.abc import Iterator

import click

from ckptfs.commands.render import columns, remarks
from ckptfs.commands.status import brief
from ckptfs.commands.verb import Arguments, Data, verb
from ckptfs.errors import UsageError
from ckptfs.formats.metadata import REMOVED, for_json, keys_of, path_of
from ckptfs.messages import phrase
from ckptfs.workspace import Workspace
from ckptfs.workspace.sides import no_such_value


def _render(data: Data) -> Iterator[str]:
    if isinstance(data, list):
        yield from columns((row["path"], brief(row["value"])) for row in data) if data else ["It has no metadata."]
    elif "warnings" not in data:
        yield json.dumps(data["value"], ensure_ascii=False)
    else:
        yield f"Set {data['path']} to {brief(data['value'])}" if "value" in data else f"Deleted {data['path']}"
        yield from remarks(data)


def _edits(arguments: Arguments) -> bool:
    return arguments.get("value") is not None or bool(arguments.get("delete"))


@verb(
    "meta",
    render=_render,
    example="meta last.ckpt\nmeta last.ckpt optimizer/param_groups/0/lr 1e-5\n"
    "meta models/smol config.json/num_hidden_layers 26\nmeta model.safetensors format pt",
    edits=_edits,
    allows_dashes=True,
)
@click.argument("path", required=False)
@click.argument("value", required=False)
@click.option("--delete", is_flag=True, help="Delete the value at PATH, or all that are under it.")
def meta(workspace: Workspace, path: str | None = None, value: str | None = None, delete: bool = False) -> Data:
    """List, read or stage the values that are not tensors: a file's own, and the keys of JSON side files.

    VALUE is JSON, or else text.
    """
    from ckptfs.operations import meta as operation

    for word in (path, value):
        if word and word.startswith("--"):
            raise UsageError(word, "no such option", f"If it is a value, write it as JSON: '{json.dumps(word)}'")
    if delete and (path is None or value is not None):
        raise UsageError(phrase("`--delete` takes a PATH and no VALUE"))
    sides, path = workspace.sides(), path_of(keys_of(path or ""))
    if delete:
        return {"path": path, "warnings": operation.set_value(workspace, path, REMOVED)}
    if value is not None:
        warnings = operation.set_value(workspace, path, operation.parse_value(sides, path, value))
        return {"path": path, "value": for_json(workspace.sides().value(path)), "warnings": warnings}
    rows = [{"path": found, "value": for_json(item)} for found, item in sides.values(path).items()]
    if path and not rows:
        raise no_such_value(sides, path)
    return rows[0] if rows and rows[0]["path"] == path else rows
