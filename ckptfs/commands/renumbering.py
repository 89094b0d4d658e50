"""The rows of `status` for tensors whose paths change only by a number, as when layers close up or exchange places."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, starmap

from ckptfs.commands.verb import Data
from ckptfs.formats.stacks import split_number
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.paths import ancestors, leaf
from ckptfs.text import counted, natural_order

Row = tuple[str, str, str]

_NUMBER = lazy_regex(r"[_-]?[0-9]+\Z")
# More layers than this that move by the same distance are one row.
_LONGEST_RUN = 12


def renumbering_rows(changes: Sequence[Data]) -> tuple[list[Row], list[Data]]:
    """Rows for the renumbering among `changes`, and the changes that still need a row."""
    moves = {(change["moved_from"], change["path"]) for change in changes if "moved_from" in change}
    moves |= {(change["path"], change["moved_to"]) for change in changes if "moved_to" in change}
    if not any(starmap(_renumbered, moves)):
        return [], list(changes)
    moves |= {(change["from"], change["path"]) for change in changes if "from" in change and not change["notes"]}
    pairs = {move: pair for move in moves if (pair := _renumbered(*move))}
    sources, targets = {old for old, _ in pairs}, {new for _, new in pairs}
    scopes = {scope for pair in pairs.values() for scope in pair}
    stems = {_NUMBER.sub("", scope) for scope in scopes}
    lost, rest = Counter[tuple[str, str]](), []
    for change in changes:
        path = change["path"]
        items = (up for up in (path, *ancestors(path)) if up in scopes or _NUMBER.search(up))
        scope = next((up for up in items if _NUMBER.sub("", up) in stems), None)
        is_gone = change["op"] == "deleted" and (path in sources or (scope is not None and "moved_to" not in change))
        is_replaced = change["op"] == "modified" and path in targets
        if scope and path not in sources and "moved_to" not in change and (is_gone or is_replaced):
            lost[scope, scope] += 1
        if path in targets and change.get("new_value"):
            rest.append({key: value for key, value in change.items() if key != "from"} | {"op": "modified"})
        elif not (path in targets or is_gone):
            rest.append(change)
    return [*_rows("deleted", lost), *_rows("moved", Counter(pairs.values()))], rest


def _renumbered(source: str, target: str) -> tuple[str, str] | None:
    """The scope that a tensor came from and the one that it is in, if those differ only by a number."""
    old, new = source.split("/"), target.split("/")
    differing = [index for index, names in enumerate(zip(old, new, strict=False)) if names[0] != names[1]]
    if len(old) != len(new) or len(differing) != 1:
        return None
    end = differing[0] + 1
    is_numbered = _NUMBER.sub("", old[end - 1]) == _NUMBER.sub("", new[end - 1])
    return ("/".join(old[:end]), "/".join(new[:end])) if is_numbered else None


def _rows(op: str, counts: dict[tuple[str, str], int]) -> Iterator[Row]:
    def series(item: tuple[int, tuple[str, str]]) -> object:
        old, new = map(split_number, item[1])
        return (old[0], int(old[1]) - item[0], int(new[1]) - item[0]) if old and new else item

    for _, found in groupby(enumerate(sorted(counts, key=lambda pair: natural_order(pair[1]))), series):
        run = [pair for _, pair in found]
        is_one_row = op == "deleted" or len(run) > _LONGEST_RUN or all(counts[pair] == 1 for pair in run)
        for pairs in [run] if is_one_row else [[pair] for pair in run]:
            (old, new), (last_old, last_new) = pairs[0], pairs[-1]
            target = _digits(new) if split_number(old) and split_number(new) else leaf(new)
            if len(pairs) > 1:
                old, target = f"{old}-{_digits(last_old)}", f"{target}-{_digits(last_new)}"
            yield (
                op,
                old if op == "deleted" else f"{old} -> {target}",
                counted(sum(map(counts.__getitem__, pairs)), "tensor"),
            )


def _digits(scope: str) -> str:
    return (split_number(scope) or ("", ""))[1]
