"""`check`: look for damage in a checkpoint's files and values."""

from collections.abc import Iterator
from dataclasses import asdict

import click

from ckptfs.commands.render import columns
from ckptfs.commands.verb import Data, verb
from ckptfs.formats.discovery.pieces import piece_of
from ckptfs.text import counted, format_size
from ckptfs.workspace import Workspace


def _render(data: Data) -> Iterator[str]:
    yield from columns((finding["kind"], finding["message"]) for finding in data["findings"])
    verdict = counted(len(data["findings"]), "finding") if data["findings"] else "No findings"
    if data["tensors"] is None:
        yield f"{verdict}. The checkpoint cannot be opened, so no tensor was checked."
    else:
        amount = f"{counted(data['tensors'], 'tensor')} ({format_size(data['bytes'])})"
        yield f"{verdict} in {amount}{', as staged' if data['staged'] else ''}."
    if data["part_of"] and not any(finding["kind"] == "piece" for finding in data["findings"]):
        yield f"Only this file was checked. It is a part of {data['part_of']}."


def _unopenable(message: str) -> Data:
    finding: Data = {"kind": "unreadable", "message": message, "paths": [], "count": None, "first": None}
    return {"findings": [finding], "tensors": None, "bytes": None, "staged": False, "part_of": None}


@verb(
    "check",
    render=_render,
    reports_pieces=True,
    example="check runs/bert",
    is_finding=lambda data: bool(data["findings"]),
    report_damage=_unopenable,
)
@click.option("--tensorflow", is_flag=True, help="Also have TensorFlow's own reader read all that is stored.")
def check(workspace: Workspace, tensorflow: bool = False) -> Data:
    """Look for bad checksums, missing or unexplained bytes, NaN and Inf, an inconsistent object graph and stray files.

    Values are checked as they are staged. The exit status is 1 if anything is found.
    """
    from ckptfs.operations.check import examine

    findings = examine(workspace, tensorflow)
    sizes = [tensor.nbytes for tensor in workspace.tensors.values()]
    return {
        "findings": [asdict(finding) for finding in findings],
        "tensors": len(sizes),
        "bytes": sum(sizes),
        "staged": workspace.has_edits(),
        "part_of": piece.whole if (piece := piece_of(workspace.checkpoint)) else None,
    }
