"""`fit`: explain why a checkpoint does not restore into a model, and stage the cure."""

from collections.abc import Iterator

import click

from ckptfs.commands.render import columns, remarks, signature, type_data, with_names
from ckptfs.commands.verb import DISK_PATH, Arguments, Data, dry_run_option, verb
from ckptfs.text import counted, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.second_checkpoint import open_reference

# For each list of the report: its label, what is done about it, and by which option.
_LISTS = {
    "renames": ("rename", "renamed", "--rename"),
    "missing": ("missing", "taken from the reference", "--init"),
    "mismatched": ("mismatch", "taken from the reference", "--init"),
    "leftover": ("leftover", "removed", "--prune"),
}


def _rows(data: Data) -> Iterator[tuple[str, ...]]:
    for name, (label, remedy, _) in _LISTS.items():
        for row in data[name]:
            path = f"{row['from']} -> {row['path']}" if "from" in row else row["path"]
            kind = signature(row) + (f", needs {signature(row['wanted'])}" if "wanted" in row else "")
            cure = "converted" if row.get("convertible") else remedy
            cure = f"copied from {row['tied_to']}, to which the reference ties it" if "tied_to" in row else cure
            notes = [f"{'would be ' if data['dry_run'] else ''}{cure}"]
            notes = notes if row["fixed"] else []
            notes = [row["name"], *notes] if "name" in row else notes
            notes += [f"might be {some(row['candidates'])}"] if row.get("candidates") else []
            yield label, path, kind, "; ".join(notes)
    for row in data.get("ambiguous", ()):
        yield "unclear", some(row["layers"]), "", f"the reference has {some(row['reference'])}"


def _render(data: Data) -> Iterator[str]:
    yield from columns(_rows(data))
    unmet = {name: count for name in _LISTS if (count := sum(not row["fixed"] for row in data[name]))}
    if data["fits"]:
        yield f"It {'would fit' if data['dry_run'] and any(map(data.get, _LISTS)) else 'fits'} {data['reference']}"
    elif data.get("ambiguous"):
        yield (
            f"It does not fit {data['reference']}, and neither names nor shapes tell which layer is which. "
            "First drop or repeat the layers that you mean with: layers"
        )
    else:
        counts = (
            f"{count:,} {name}" if name != "renames" else counted(count, "rename") for name, count in unmet.items()
        )
        options = " ".join(dict.fromkeys(_LISTS[name][2] for name in unmet))
        yield f"It does not fit {data['reference']}: {', '.join(counts)}. To stage the cure, add: {options}"
    yield from remarks(data)


def _edits(arguments: Arguments) -> bool:
    return not arguments.get("dry_run") and any(map(arguments.get, ("rename", "init", "prune")))


@verb(
    "fit",
    render=_render,
    example="fit runs/bert --to fresh/model.ckpt\nfit runs/bert --to fresh/model.ckpt --rename --init --prune",
    edits=_edits,
    is_finding=lambda data: not data["fits"],
)
@click.option(
    "--to",
    type=DISK_PATH,
    required=True,
    metavar="REFERENCE",
    help="A fresh checkpoint of the new model, or its .meta.",
)
@click.option("--rename", is_flag=True, help="Stage the proposed renames.")
@click.option("--init", is_flag=True, help="Take missing and misshapen tensors from REFERENCE, and convert dtypes.")
@click.option("--prune", is_flag=True, help="Remove the leftovers.")
@dry_run_option
def fit(
    workspace: Workspace, to: str, rename: bool = False, init: bool = False, prune: bool = False, dry_run: bool = False
) -> Data:
    """Explain "Key not found in checkpoint": list what a new model lacks, has no use for, or needs otherwise.

    Numbered layers are paired by their names, else by their sequence. Other renames are proposed where
    names are alike and shapes equal, and never among several equally good matches.
    With --rename, --init and --prune together, the result restores into the new model. The exit status is 1
    while anything is unmet.
    """
    from ckptfs.operations.fit import Fitting, Remedies

    with open_reference(to, workspace.options.raw) as (reference, notes):
        fitting = Fitting(workspace, reference)
        batch = fitting.batch(Remedies(rename, init, prune))
        warnings = [*batch.stage(dry_run), *fitting.warnings]
        notes += fitting.notes
    found, have, want, written = fitting.misfit, fitting.have, fitting.want, batch.writes
    ours, theirs = workspace.checkpoint, reference.checkpoint
    if len({(side.location.format.successor, side.naming.separator) for side in (ours, theirs)}) > 1:
        notes.append(f"the formats differ ({ours.kind}; {theirs.kind}), so the same paths may not be enough to load it")
    lists: dict[str, list[Data]] = {
        "renames": [
            {"path": new, "from": old, **type_data(have[old]), "fixed": rename} for old, new in found.renames.items()
        ],
        "missing": [
            {"path": path, **type_data(want[path]), "candidates": found.candidates.get(path, [])}
            | {"fixed": path in written}
            for path in found.missing
        ],
        "mismatched": [
            {"path": path, **type_data(tensor), "wanted": type_data(want[path])}
            | {"convertible": fitting.is_convertible(path), "fixed": path in written}
            for path, tensor in found.mismatched.items()
        ],
        "leftover": [{"path": path, **type_data(have[path]), "fixed": prune} for path in found.leftover],
    }
    for row in (*lists["missing"], *lists["mismatched"]):
        if row["path"] in fitting.tied_to:
            row["tied_to"] = fitting.tied_to[row["path"]]
    if init and (opaque := [path for path in found.missing if path not in written]):
        warnings.append(f"these are opaque values, which cannot be taken from another checkpoint: {some(opaque)}")
    fits = all(row["fixed"] for rows in lists.values() for row in rows) and not found.ambiguities
    for kind, rows in lists.items():
        lists[kind] = with_names(rows, fitting.our_names if kind == "leftover" else fitting.their_names)
    if found.ambiguities:
        lists["ambiguous"] = [{"layers": ours, "reference": theirs} for ours, theirs in found.ambiguities]
    rest = {"dry_run": dry_run, "notes": notes, "warnings": warnings}
    return {"reference": reference.location.name, "fits": fits, **lists, **rest}
