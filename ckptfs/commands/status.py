"""`status`: show what is staged, and what would stop a commit."""

import json
from collections.abc import Iterator, Sequence

from ckptfs.commands.render import columns, differing_scopes, signature, type_data, with_names
from ckptfs.commands.renumbering import renumbering_rows
from ckptfs.commands.verb import Data, verb
from ckptfs.commit import wholeness
from ckptfs.commit.other_weights import unreached_weights
from ckptfs.commit.recover import leftovers
from ckptfs.commit.sides import SideChange
from ckptfs.commit.stale import changed_message
from ckptfs.formats.discovery.hub_cache import cache_warnings
from ckptfs.formats.metadata import REMOVED, for_json
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import is_within, parent
from ckptfs.text import counted, format_size
from ckptfs.workspace import Workspace
from ckptfs.workspace.selection import names_of

_LONGEST_VALUE = 60
# Taking an item out of a list, such as a layer out of a configuration, changes every value after it.
_LIST_ITEM, _MOST_ROWS_OF_LIST = lazy_regex(r"/[0-9]+/"), 12


def change_data(change: Change) -> Data:
    data: Data = {"op": change.op, "path": change.path}
    if change.op == "renamed":
        data["from"] = change.origin
    if change.moved_from:
        data |= {"moved_from": change.moved_from, "new_value": change.has_new_value}
    if change.moved_to:
        data["moved_to"] = change.moved_to
    if change.value:
        data |= type_data(change.value)
    data["notes"] = list(change.notes)
    return data


def change_rows(changes: Sequence[Data]) -> Iterator[tuple[str, str, str]]:
    """The table of changes: the kind, the path and the details. Tensors that moved together are one row."""
    rows, changes = renumbering_rows(changes)
    yield from rows
    groups: dict[object, list[Data]] = {}
    moves = ((change.get("from", change["path"]), change["path"]) for change in changes)
    for change, differing in zip(changes, differing_scopes(moves), strict=True):
        is_plain_move = change["op"] == "renamed" and not change["notes"] and differing[0] != change["from"]
        groups.setdefault(differing if is_plain_move else id(change), []).append(change)
    for scopes, (change, *others) in groups.items():
        if others and isinstance(scopes, tuple):
            is_one_variable = all(is_within(other["from"], change["from"]) for other in others)
            moved = f"{change['from']} -> {change['path']}" if is_one_variable else f"{scopes[0]}/ -> {scopes[1]}/"
            layer = change.get("name", "") if is_one_variable else parent(change.get("name", ""))
            is_one_layer = layer and all(layer in other.get("name", layer) for other in others)
            yield "renamed", moved, (f"{layer}, " if is_one_layer else "") + counted(len(others) + 1, "tensor")
            continue
        name = f"{change['from']} -> {change['path']}" if "from" in change else change["path"]
        has_new_value = change["op"] in ("added", "modified") or "new value" in change["notes"]
        described = [signature(change)] if has_new_value else []
        described[:0] = [change["name"]] if "name" in change else []
        yield change["op"], name, ", ".join([*described, *change["notes"]])


def sides_data(changes: Sequence[SideChange]) -> Data:
    """The fields `metadata` and `side_files` of a report. `old` and `new` are values, or the sizes of files."""
    data: Data = {"metadata": [], "side_files": []}
    for change in changes:
        ends = {
            end: for_json(value) for end, value in (("old", change.old), ("new", change.new)) if value is not REMOVED
        }
        data["side_files" if change.is_file else "metadata"].append({"op": change.op, "path": change.path, **ends})
    return data


def side_rows(data: Data) -> Iterator[tuple[str, str, str]]:
    """The rows for the fields of `sides_data`."""
    lists: dict[str, list[Data]] = {}
    for change in data["metadata"]:
        lists.setdefault(_LIST_ITEM.split(change["path"])[0], []).append(change)
    for path, changes in lists.items():
        if len(changes) > _MOST_ROWS_OF_LIST:
            yield "modified", path, f"{counted(len(changes), 'value')} in this list"
            continue
        for change in changes:
            values = (brief(change[end]) for end in ("old", "new") if end in change)
            yield change["op"], change["path"], " -> ".join(values)
    for change in data["side_files"]:
        yield change["op"], change["path"], "side file" + (f", {format_size(change['new'])}" if "new" in change else "")


def brief(value: object) -> str:
    """A value of metadata as JSON, cut short for a table."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."


def _render(data: Data) -> Iterator[str]:
    rows = [*change_rows(data["changes"]), *side_rows(data)]
    rows += [("draft", draft["path"], f"blocks commit: {draft['reason']}") for draft in data["drafts"]]
    rows += [("scratch", name, "never committed") for name in data["scratch"]]
    if not (data["changes"] or data["metadata"] or data["side_files"] or data["drafts"] or data["blockers"]):
        yield "Nothing is staged."
    yield from columns((op.ljust(8), *rest) for op, *rest in rows)
    yield from (f"blocked   {reason}" for reason in data["blockers"])
    yield from (f"warning   {warning}" for warning in data["warnings"])
    if refused := data.get("refused"):
        yield f"refused   {refused['call']}: {refused['reason']}"
    if running := data.get("running"):
        amount = f", {format_size(running['done'])} of {format_size(running['total'])}" if running["total"] else ""
        yield f"running   {running['command']}{amount}"


@verb("status", render=_render, example="status runs/bert\nmutations runs/bert --json", reports_stage=True)
def status(workspace: Workspace, is_busy: bool = False) -> Data:
    """Show the staged changes, and whatever would stop a commit.

    `status` and `mutations` are one command.
    """
    plan, location = workspace.plan(), workspace.location
    blockers, warnings = [*plan.blockers, *plan.blockers_in_place], [*workspace.checkpoint.damage, *plan.warnings]
    warnings += (notice for notice in wholeness.notices(workspace.checkpoint) if notice not in "".join(blockers))
    # While a command is running, what is on disk may be its own work.
    if not is_busy:
        if leftovers(location) or workspace.stage.committing:
            warnings.append("a commit is running or was interrupted. To finish it or roll it back: commit")
        elif not workspace.is_current() and not workspace.stage.stale:
            warnings.append(changed_message(location.name))
    warnings += [*workspace.orphan_notices(), *unreached_weights(location, plan), *cache_warnings(location)]
    if workspace.stage.stale:
        warnings, blockers = [*warnings, *blockers], []
    names = names_of(workspace, with_deleted=True).by_path if plan.changes and not workspace.stage.stale else {}
    return {
        "checkpoint": location.name,
        "changes": with_names(map(change_data, plan.changes), names),
        **sides_data(plan.sides.changes),
        "drafts": [{"path": path, "reason": reason} for path, reason in sorted(plan.net.drafts.items())],
        "scratch": plan.net.scratch,
        "blockers": blockers,
        "warnings": warnings,
    }
