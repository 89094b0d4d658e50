"""`tree`: a model's outline, in which repeated layers appear once."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import click

from ckptfs.commands.options import role_option
from ckptfs.commands.render import columns, signature, type_data
from ckptfs.commands.verb import TREE_PATH, Data, verb
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, format_size, natural_order
from ckptfs.workspace import Workspace
from ckptfs.workspace.selection import select

# The last number in a name.
_NUMBERED = lazy_regex(r"(?s)(.*?)(?<![0-9])([0-9]{1,18})([^0-9]*)")


def _entries(tensors: Mapping[str, Tensor]) -> list[Data]:
    """What is in a scope, given its tensors by their paths within it."""
    entries, scopes = [], dict[str, dict[str, Tensor]]()
    for path, tensor in tensors.items():
        name, slash, rest = path.partition("/")
        if slash:
            scopes.setdefault(name, {})[rest] = tensor
        else:
            entries.append({"name": name, "tensors": 1, "bytes": tensor.nbytes} | type_data(tensor))
    for name, inner in scopes.items():
        size = sum(tensor.nbytes for tensor in inner.values())
        entries.append({"name": f"{name}/", "tensors": len(inner), "bytes": size, "entries": _entries(inner)})
    return _folded(sorted(entries, key=lambda entry: natural_order(entry["name"])))


def _folded(entries: Sequence[Data]) -> list[Data]:
    """Entries that differ only by the number in their names become one, with the totals of them all."""
    groups: dict[object, list[tuple[str, Data]]] = {}
    for entry in entries:
        if match := _NUMBERED.fullmatch(entry["name"]):
            groups.setdefault((match[1], match[3], repr(entry | {"name": ""})), []).append((match[2], entry))
        else:
            groups[entry["name"]] = [("", entry)]
    folded = []
    for key, group in groups.items():
        entry = _times(group[0][1], len(group))
        if isinstance(key, tuple) and len(group) > 1:
            entry["name"] = f"{key[0]}[{_ranges([number for number, _ in group])}]{key[1]}"
        folded.append(entry)
    return folded


def _times(entry: Data, count: int) -> Data:
    if count == 1:
        return entry
    inner = {"entries": [_times(each, count) for each in entry["entries"]]} if "entries" in entry else {}
    return entry | {"tensors": entry["tensors"] * count, "bytes": entry["bytes"] * count} | inner


def _ranges(numbers: Sequence[str]) -> str:
    runs = itertools.groupby(enumerate(numbers), lambda item: int(item[1]) - item[0])
    members = ([number for _, number in run] for _, run in runs)
    return ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in members)


def _rows(entries: Sequence[Data], indent: str = "") -> Iterator[tuple[str, str, str]]:
    for entry in entries:
        name, last = entry["name"], entry
        while len(last.get("entries", ())) == 1:
            last = last["entries"][0]
            name += last["name"]
        what = counted(last["tensors"], "tensor") if "entries" in last else signature(last)
        yield indent + name, what, format_size(last["bytes"])
        yield from _rows(last.get("entries", ()), indent + "  ")


def _render(data: Data) -> Iterator[str]:
    yield from columns(_rows(data["entries"]), right=(2,))
    yield f"{counted(data['tensors'], 'tensor')}, {format_size(data['bytes'])}"


@verb("tree", render=_render, example="tree runs/bert --role weight", only_lists=True)
@click.argument("pattern", default=".", type=TREE_PATH)
@role_option
def tree(workspace: Workspace, pattern: str | None = None, roles: Sequence[str] = ()) -> Data:
    """Show the model's outline, with repeated layers folded into one, as in layers/[0-29]/.

    Only layers with the same names, dtypes and shapes are folded, so one that differs stands out. A size is of all
    the layers together.
    """
    tensors = {path: workspace.tensors[path] for path in select(workspace, pattern, roles)}
    size = sum(tensor.nbytes for tensor in tensors.values())
    return {"entries": _entries(tensors), "tensors": len(tensors), "bytes": size}
