"""`diff`: compare a checkpoint with its staged edits, or with another checkpoint."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import click

from ckptfs.commands.options import role_option
from ckptfs.commands.render import columns, lines_by_row, number, remarks, signature, type_data, with_names
from ckptfs.commands.status import side_rows, sides_data
from ckptfs.commands.verb import DISK_PATH, TREE_PATH, Data, verb
from ckptfs.errors import Cancelled, CkptfsError, UsageError
from ckptfs.messages import phrase
from ckptfs.tensors.paths import leaf, parent
from ckptfs.text import counted, natural_order, some
from ckptfs.workspace import Workspace

if TYPE_CHECKING:
    from ckptfs.operations.diff import Difference


def _difference_data(difference: "Difference") -> Data:
    from ckptfs.operations.stats import finite

    data: Data = {"op": difference.kind, "path": difference.path}
    if difference.origin is not None:
        data["from"] = difference.origin
    data |= {"old": difference.old and type_data(difference.old), "new": difference.new and type_data(difference.new)}
    if apart := difference.distance:
        data |= {"values": apart.values, "not_finite": apart.not_finite}
        data |= {"largest": finite(apart.largest), "relative": finite(apart.relative)}
    return data


def _details(row: Data) -> Iterator[str]:
    if "name" in row:
        yield row["name"]
    if "values" in row:
        count, not_finite = math.prod(row["new"]["shape"]), row["not_finite"]
        yield f"{row['values']:,} of {counted(count, 'value')}" if row["values"] else "the same values"
        if row["values"] > not_finite:
            yield f"largest {number(row['largest'])}, relative {number(row['relative'])}"
        if not_finite:
            yield f"{not_finite:,} to or from NaN or Inf"
    if "from" in row:
        yield f"from {row['from']}"


def _scope_at(path: str, depth: int | None) -> str:
    """Without a depth: the layer, which is the first numbered scope, or else the scope two deep."""
    names = path.split("/")[:-1]
    if depth is None:
        depth = next((at for at, name in enumerate(names, 1) if name[-1:].isdigit()), 2)
    return "/".join(names[:depth]) + "/"


def _scopes_data(found: Sequence["Difference"], new_paths: Iterable[str], depth: int | None) -> Data:
    from ckptfs.analysis.distance import Distance
    from ckptfs.operations.stats import finite

    groups: dict[str, list[Difference]] = {}
    for difference in found:
        groups.setdefault(_scope_at(difference.path, depth), []).append(difference)
    there, rows = Counter(_scope_at(path, depth) for path in new_paths), []
    for scope, group in sorted(groups.items(), key=lambda item: natural_order(item[0])):
        apart = [each.distance for each in group if each.distance]
        whole = Distance(
            norm_of_difference=math.hypot(*(each.norm_of_difference for each in apart)),
            norm_of_old=math.hypot(*(each.norm_of_old for each in apart)),
        )
        rows.append(
            {
                "scope": scope,
                "ops": dict(sorted(Counter(each.kind for each in group).items())),
                "same": there[scope] - sum(each.new is not None for each in group),
                "largest": finite(max(each.largest for each in apart)) if apart else None,
                "relative": finite(whole.relative) if apart else None,
                "not_finite": sum(each.not_finite for each in apart),
            }
        )
    return rows


def _scope_lines(scopes: Data) -> Iterator[str]:
    rows = (
        (
            row["scope"],
            ", ".join(f"{count:,} {op}" for op, count in (*row["ops"].items(), ("the same", row["same"])) if count),
            number(row["largest"]),
            number(row["relative"]),
            f"{row['not_finite']:,} to or from NaN or Inf" if row["not_finite"] else "",
        )
        for row in scopes
    )
    return columns([("scope", "tensors", "largest", "relative"), *rows] if scopes else [], right=(2, 3))


def _tensor_lines(differences: Data) -> Iterator[str]:
    by_scope = sorted(differences, key=lambda row: natural_order(parent(row["path"])))
    types = (" -> ".join(dict.fromkeys(signature(r[side]) for side in ("old", "new") if r[side])) for r in by_scope)
    cells = ((r["op"], leaf(r["path"]), own, ", ".join(_details(r))) for r, own in zip(by_scope, types, strict=True))
    scope = ""
    for row, lines in zip(by_scope, lines_by_row(cells), strict=True):
        if scope != (scope := parent(row["path"])):
            yield f"{scope}/"
        yield from (f"  {line}" for line in lines)


def _render(data: Data) -> Iterator[str]:
    yield from (f"--- {data['old']}", f"+++ {data['new']}") if data["differences"] else ()
    yield from _scope_lines(data["scopes"]) if "scopes" in data else _tensor_lines(data["differences"])
    if counts := Counter(row["op"] for row in data["differences"]):
        yield ", ".join(f"{count:,} {op}" for op, count in (*sorted(counts.items()), ("the same", data["same"])))
    else:
        yield f"No differences in {counted(data['same'], 'tensor')} between {data['old']} and {data['new']}"
    rows = list(side_rows(data))
    if data["meta"]:
        yield from columns(rows) if rows else ["No differences in metadata or side files"]
    elif rows:
        yield f"Metadata and side files differ: {some(path for _, path, _ in rows)}. To see how, add --meta"
    yield from remarks(data)


@verb(
    "diff",
    render=_render,
    example="diff runs/bert\ndiff runs/bert/model.ckpt-8000 runs/bert/model.ckpt-9000 --role weight --atol 1e-6",
    is_finding=lambda data: bool(data["differences"] or (data["meta"] and (data["metadata"] or data["side_files"]))),
)
@click.argument("other", required=False, type=DISK_PATH)
@click.option("--only", type=TREE_PATH, metavar="PATTERN", help="Only the tensors that match.")
@role_option
@click.option("--atol", type=float, default=0.0, help="Values agree if |new - old| <= ATOL + RTOL * |old|.")
@click.option("--rtol", type=float, default=0.0, help="See --atol. Both are 0 unless given.")
@click.option(
    "--meta", is_flag=True, help="Show how metadata and side files differ, and count that in the exit status."
)
@click.option("--stat", is_flag=True, help="One line for each layer or scope, not for each tensor.")
@click.option("--depth", type=click.IntRange(min=1), metavar="N", help="As --stat, for the scopes N deep.")
def diff(
    workspace: Workspace,
    other: str | None = None,
    only: str | None = None,
    roles: Sequence[str] = (),
    atol: float = 0.0,
    rtol: float = 0.0,
    meta: bool = False,
    stat: bool = False,
    depth: int | None = None,
) -> Data:
    """Compare a checkpoint with its staged edits, or with OTHER, which may be of any format.

    With OTHER, TARGET is the old side and includes its staged edits; OTHER is read as it is stored. The exit
    status is 1 if they differ.
    """
    from ckptfs.analysis.distance import Tolerance
    from ckptfs.operations import meta as metadata
    from ckptfs.operations.diff import compare, sets_to_compare

    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise UsageError(phrase("`--atol` and `--rtol` must be finite numbers, and not negative"))
    if depth is not None and depth < 1:
        raise UsageError(phrase("`--depth` must be at least 1"))
    sides, unread = [], []
    try:  # first, so that OTHER's index is not in memory twice
        sides = metadata.differences(workspace, other) if meta or not (only or roles) else []
    except CkptfsError as error:
        if meta or isinstance(error, Cancelled):
            raise
        unread.append(f"metadata and side files were not compared: {error}")
    old, new, moves, notes = sets_to_compare(workspace, other, only, roles)
    found = compare(old.tensors, new.tensors, Tolerance(atol, rtol), moves)
    same = len(new.tensors) - sum(difference.new is not None for difference in found)
    # Where layers were renumbered, the path that is removed is not that of the layer that went.
    staying = set(new.names.values())
    names = {path: name for path, name in old.names.items() if name not in staying} | dict(new.names)
    data = {"old": old.name, "new": new.name, "differences": [], "same": same, "notes": notes + unread}
    if stat or depth:
        data["scopes"] = _scopes_data(found, new.tensors, depth)
    # With very many tensors, the rows need the room that these take.
    del old, new, moves
    found.reverse()
    data["differences"] = with_names((_difference_data(found.pop()) for _ in range(len(found))), names)
    return data | sides_data(sides) | {"meta": meta}
