"""`layers`: list a model's layers, or drop, reorder and repeat them."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import click

from ckptfs.commands.render import columns, done, remarks
from ckptfs.commands.verb import TREE_PATH, Data, dry_run_option, verb
from ckptfs.formats.stacks import StackedLayer
from ckptfs.text import counted
from ckptfs.workspace import Workspace


def _ranges(numbers: Sequence[int]) -> str:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _render(data: Data) -> Iterator[str]:
    for stack in data.get("stacks", ()):
        yield f"{stack['scope'] or '/'}: {counted(len(stack['layers']), 'layer')}"
        rows = [
            (
                str(layer["number"]),
                *(layer[key] or "" for key in ("name", "class") if any(other[key] for other in stack["layers"])),
                layer["path"] if layer["tensors"] else "",
                counted(layer["parameters"], "parameter") if layer["tensors"] else "no tensors",
            )
            for layer in stack["layers"]
        ]
        yield from (f"  {line}" for line in columns(rows, right=[0]))
    if "stacks" in data:
        return
    scope, order, dropped = data["scope"] or "/", data["order"], data["dropped"]
    if not dropped and len(order) == data["old_count"] and order == sorted(order):
        yield f"The layers of {scope} are in this order already."
        return
    counts = f"{counted(len(order), 'layer')} of {data['old_count']}"
    if len(order) > data["old_count"]:
        counts = f"{len(order)} layers from {data['old_count']}"
    yield f"{done(data, 'Restacked', 'restack')} {scope} as {_ranges(order)}: {counts}"
    if dropped:
        yield f"  dropped: {_ranges(dropped)}"
    if data["optimizer_state"]:
        yield "  optimizer state and averages go with their layers"
    yield from remarks(data)


@verb(
    "layers",
    render=_render,
    example="layers runs/bert\nlayers runs/bert --drop 8-11\nlayers runs/t5 decoder/block --keep 0-11,10-23",
    edits=lambda given: not given.get("dry_run") and (given.get("drop"), given.get("keep")) != (None, None),
)
@click.argument("scope", type=TREE_PATH, required=False)
@click.option("--drop", metavar="WHICH", help="The layers to remove: names, numbers and ranges, as in 3,8-11.")
@click.option("--keep", metavar="WHICH", help="The layers to keep, in their new order. One may be named twice.")
@dry_run_option
def layers(
    workspace: Workspace,
    scope: str | None = None,
    drop: str | None = None,
    keep: str | None = None,
    dry_run: bool = False,
) -> Data:
    """List a model's layers, or drop, reorder and repeat them.

    The rest are renumbered, and optimizer state goes along. SCOPE picks the stack where there are several.
    """
    from ckptfs.operations import layers as operation
    from ckptfs.operations.layers_state import staged_model

    if drop is not None or keep is not None:
        result = operation.restack(workspace, scope, drop, keep, dry_run)
        return {
            "scope": result.stack.scope,
            "old_count": len(result.stack.layers),
            "order": [layer.number for layer in result.order],
            "dropped": [layer.number for layer in result.stack.layers if layer not in result.order],
            "optimizer_state": result.has_state,
            "dry_run": dry_run,
            "notes": list(result.notes),
            "warnings": list(result.warnings),
        }
    model = staged_model(workspace)

    def describe(layer: StackedLayer, paths: Sequence[str]) -> Data:
        return {
            "number": layer.number,
            "path": layer.scope,
            "name": layer.name,
            "class": layer.class_name,
            "tensors": len(paths),
            "parameters": sum(model.tensors[path].count for path in paths if model.roles[path] == "weight"),
        }

    stacks = []
    for stack in operation.stacks_of(workspace, model, scope):
        members = operation.members(model.tensors, stack)
        stacks.append({"scope": stack.scope, "layers": [describe(x, members[x.scope]) for x in stack.layers]})
    return {"stacks": stacks}
