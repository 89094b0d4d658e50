"""`merge-lora`: fold a LoRA adapter into the model."""

from collections.abc import Iterator

import click

from ckptfs.commands.render import done, listed, remarks
from ckptfs.commands.verb import DISK_PATH, Data, dry_run_option, unless_dry_run, verb
from ckptfs.text import counted, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.second_checkpoint import open_second


def _render(data: Data) -> Iterator[str]:
    scale = f" at scale {data['scale']:g}" if data["scale"] != 1 else ""
    amount = counted(len({*data["merged"], *data["replaced"]}), "tensor")
    yield f"{done(data, 'Merged', 'merge')} {data['adapter']}{scale} into {amount}:"
    yield from listed(((how, path) for how in ("replaced", "merged") for path in data[how]), data["dry_run"])
    if data["untied"]:
        yield f"{done(data, 'Untied', 'untie')} {some(data['untied'])}, as the adapter trained them apart"
    yield from remarks(data)


@verb(
    "merge-lora",
    render=_render,
    example="merge-lora models/smol adapters/support\nmerge-lora models/smol adapters/support --scale -1",
    edits=unless_dry_run,
)
@click.argument("adapter", type=DISK_PATH)
@click.option("--scale", type=float, default=1.0, metavar="S", help="Its strength. Default: 1. -1 takes it out again.")
@dry_run_option
def merge_lora(workspace: Workspace, adapter: str, scale: float = 1.0, dry_run: bool = False) -> Data:
    """Fold a PEFT or kohya LoRA adapter into the weights.

    Nothing is copied, so ADAPTER must stay as it is until commit.
    """
    from ckptfs.operations import merge_lora as operation

    with open_second(adapter) as (source, notes):
        result = operation.merge_lora(workspace, source, scale, dry_run)
    return {
        "adapter": source.location.name,
        "kind": result.kind,
        "scale": scale,
        "merged": result.merged,
        "replaced": result.replaced,
        "untied": result.untied,
        "dry_run": dry_run,
        "notes": notes,
        "warnings": result.warnings,
    }
