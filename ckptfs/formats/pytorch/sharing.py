"""Which storage each tensor has after an edit.

No storage is ever written into. A new value or a copy gets one of its own, untouched views keep sharing theirs,
and a storage that loses a tensor is cut down to what the others use.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from ckptfs.errors import Damaged
from ckptfs.formats.pytorch.contents import Contents
from ckptfs.formats.pytorch.nodes import Value, is_plain_tensor
from ckptfs.formats.pytorch.rebuild import rebuilt
from ckptfs.formats.pytorch.storages import Storage
from ckptfs.formats.pytorch.views import View
from ckptfs.tensors.changes import Change
from ckptfs.tensors.ranges import Range
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, some


class Sharing:
    """With `may_read`, as when writing, values are read to settle what their description leaves open."""

    def __init__(self, contents: Contents, changes: Sequence[Change], compact: bool, may_read: bool) -> None:
        self._contents, self._may_read = contents, may_read
        # New names alone leave every storage and call as it is, so there is nothing to work out.
        self.only_moves = not compact and all(map(contents.is_moved, changes))
        if self.only_moves:
            changes = ()
        self._changes = {change.origin: change for change in changes if change.origin is not None}
        # For each touched tensor whose bytes stay in use as they are, the path that has them afterwards.
        self._heirs = self._find_heirs(changes)
        # For the bytes that tied tensors had: the old view, new value and new view of the first and the last.
        self._new_values: dict[object, list[tuple[View, Tensor, View]]] = defaultdict(list)
        self._calls: dict[tuple[int, View], Value] = {}
        bereft = {
            contents.views[path].storage for path in self._changes if path in contents.views and self._is_lost(path)
        }
        self._cut: dict[View, View] = {}
        for storage in contents.users if compact else bereft:
            self._cut_down(storage)

    def call_for(self, change: Change, plain: bool = False) -> Value:
        """What stands for a changed tensor in the pickle. It keeps its class, unless it is to be a `plain` tensor."""
        contents, value = self._contents, change.value
        assert value is not None
        if self.only_moves and not plain:
            return contents.tree.leaves[change.origin or ""].value
        source = contents.path_of(value)
        if source is not None and source not in contents.views:
            return contents.tree.leaves[source].value
        model = source if change.origin is None else change.origin
        if source is None:
            view = self._new_view(value, None if model is None else contents.views.get(model))
        elif self.only_moves or self._heirs.get(source) == change.path:
            view = self._cut.get(contents.views[source], contents.views[source])
            if not plain and model is not None and self._are_interchangeable(source, model):
                model = source  # whose call then serves as it is: dropping a layer moves nearly every tensor
        else:
            view = _copy(contents.views[source], value)
        return rebuilt(view) if plain or model is None else self._call(model, view)

    def displaced(self) -> Iterator[tuple[str, Value]]:
        """The untouched tensors whose storage is cut down, each with its new call."""
        if self._cut:
            for path, view in self._contents.views.items():
                if view in self._cut and path not in self._changes:
                    yield path, self._call(path, self._cut[view])

    @cached_property
    def _renewed(self) -> dict[int, list[Change]]:
        """By id, the tensors that get a new value at every place where they are shown."""
        places: dict[int, list[Change | None]] = defaultdict(list)
        new = {path for path, c in self._changes.items() if c.value and self._contents.path_of(c.value) is None}
        for path in self._contents.views if new else ():
            places[id(self._contents.tree.leaves[path].value)].append(self._changes[path] if path in new else None)
        return {identity: list(filter(None, changes)) for identity, changes in places.items() if all(changes)}

    def successors(self, calls: Mapping[str, Value]) -> dict[int, Value]:
        """By id, the call that a tensor's unshown references follow, such as the keys of an optimizer's state."""
        return {
            identity: calls[changes[0].path]
            for identity, changes in self._renewed.items()
            if all(calls[change.path] is calls[changes[0].path] for change in changes)
        }

    def warnings(self) -> Iterator[str]:
        contents = self._contents
        renewed_ties: list[str] = []
        pinned = contents.pinned and contents.tree.unshown_storages(self._renewed)
        for storage in dict.fromkeys(contents.views[path].storage for path in self._changes if path in contents.views):
            paths = [path for path in contents.users[storage] if path in contents.views]
            for _, _, group in _overlapping((*contents.views[path].span, path) for path in paths):
                yield from self._untying(group, renewed_ties)
            is_held = storage in pinned or any(
                path not in contents.views and not self._is_lost(path) for path in contents.users[storage]
            )
            if is_held and (lost := list(filter(self._is_lost, paths))):
                yield f"{some(lost)}: the old values stay in the file, because an object in it also refers to them"
        if renewed_ties:
            more = f" (as with {counted(len(renewed_ties) - 1, 'other tie')})" if renewed_ties[1:] else ""
            yield f"{min(renewed_ties)}: tied now, and will stay so only if their new values are equal{more}"

    def _untying(self, group: list[str], renewed_ties: list[str]) -> Iterator[str]:
        """A tie whose names all get new values is added to `renewed_ties`. A cast may make hundreds of those."""
        changed, kept = [], []
        for path in group:
            change = self._changes.get(path)
            if change is None or change.value is self._contents.tensors[path]:
                kept.append(change.path if change else path)
            elif change.value:
                changed.append(change.path)
        if changed and kept:
            yield (
                f"{some(changed)}: no longer tied to {some(kept)}, where the old values stay. "
                "If your model ties them, give both the new values"
            )
        elif len(changed) > 1:
            renewed_ties.append(some(changed))
        views = {self._contents.views[path] for path in group if not self._is_lost(path)}
        if len({self._cut.get(view, view).storage for view in views}) > 1:
            yield f"{some(kept)}: these will no longer share a storage, so that the bytes between them can go"

    def _find_heirs(self, changes: Sequence[Change]) -> dict[str, str]:
        heirs: dict[str, str] = {}
        for change in changes:
            source = self._contents.path_of(change.value) if change.value else None
            if source in self._changes and source is not None and (source not in heirs or source == change.origin):
                heirs[source] = change.path
        return heirs

    def _are_interchangeable(self, first: str, second: str) -> bool:
        """Whether two are plain tensors that differ only in their views, with no unshown reference to either."""
        calls = [self._contents.tree.leaves[path].value for path in (first, second)]
        if self._contents.pinned or not all(is_plain_tensor(call) and len(call.operands[1]) == 6 for call in calls):
            return False
        return calls[0].operands[1][4] is calls[1].operands[1][4]  # requires_grad

    def _is_lost(self, path: str) -> bool:
        return path in self._changes and path not in self._heirs

    def _new_view(self, value: Tensor, old: View | None) -> View:
        if old is None:
            return View.of(value)
        # Tied tensors that are all given one value, as by a cast, stay tied.
        axes = tuple(sorted(zip(old.strides, old.shape, strict=True)))
        earlier = self._new_values[old.storage, old.dtype, old.offset, old.flags, axes]
        for other_old, other, view in earlier:
            if other_old != old and len(other.shape) == len(old.shape):
                other, view = _transposed(other, view, other_old, old)
            if other is value or (self._may_read and other.same_as(value)):
                return view
        view = View.of(value, old.storage.device)
        earlier[1:] = [(old, value, view)]
        return view

    def _call(self, model: str, view: View) -> Value:
        """The pickled call that makes `view`, like the tensor at `model`. Tensors that were one object stay one."""
        old = self._contents.tree.leaves[model].value
        # Every reference to a renewed tensor's object follows its new value, so a copy of the old one needs its own.
        if view == self._contents.views.get(model) and id(old) not in self._renewed:
            return old
        if (id(old), view) not in self._calls:
            self._calls[id(old), view] = rebuilt(view, old)
        return self._calls[id(old), view]

    def _cut_down(self, storage: Storage) -> None:
        cut = cut_down(
            self._contents, storage, [path for path in self._contents.users[storage] if not self._is_lost(path)]
        )
        try:
            if cut and self._may_read:
                storage.data().verify()
        except Damaged:
            return  # it is copied whole, with its old checksum
        self._cut |= cut


def _transposed(value: Tensor, view: View, first: View, second: View) -> tuple[Tensor, View]:
    """`value` and its `view`, with their axes reordered as those of `first` are in `second`."""

    def axes(of: View) -> list[int]:
        return sorted(range(len(of.shape)), key=lambda axis: (of.strides[axis], of.shape[axis]))

    order = [axis for _, axis in sorted(zip(axes(second), axes(first), strict=True))]
    view = replace(view, shape=tuple(view.shape[n] for n in order), strides=tuple(view.strides[n] for n in order))
    return Tensor(value.dtype, view.shape, view.stored("a tied tensor")), view


def _copy(view: View, tensor: Tensor) -> View:
    if view.span == (0, view.storage.size) and not view.has_gaps:
        return replace(view, storage=replace(view.storage))
    return View.of(tensor, view.storage.device)


def _overlapping(spans: Iterable[tuple[int, int, str]]) -> list[tuple[int, int, list[str]]]:
    groups: list[tuple[int, int, list[str]]] = []
    for start, stop, path in sorted(spans):
        if groups and start < groups[-1][1]:
            first, last, paths = groups[-1]
            paths.append(path)
            groups[-1] = first, max(last, stop), paths
        elif start < stop:
            groups.append((start, stop, [path]))
    return groups


def cut_down(contents: Contents, storage: Storage, paths: list[str]) -> dict[View, View]:
    """The views at `paths`, in new storages that hold only their bytes. None, if there is nothing else to drop."""
    if storage in contents.pinned or any(path not in contents.views for path in paths):
        return {}
    views = {contents.views[path]: path for path in paths}
    runs = _overlapping((*view.span, path) for view, path in views.items() if not view.has_gaps)
    if sum(stop - start for start, stop, _ in runs) == storage.size or any(v.span[1] > storage.size for v in views):
        return {}
    unit = max(storage.element.itemsize, 1, *(view.dtype.itemsize for view in views))
    starts = [start - start % unit for start, _, _ in runs]
    pieces = [_piece(storage, start, stop) for start, (_, stop, _) in zip(starts, runs, strict=True)]
    cut = {}
    for view, path in views.items():
        start, stop = view.span
        run = bisect_right(runs, start, key=lambda run: run[0]) - 1
        if run >= 0 and start < stop <= runs[run][1]:
            cut[view] = replace(view, storage=pieces[run], offset=(start - starts[run]) // view.dtype.itemsize)
        else:
            cut[view] = View.of(Tensor(view.dtype, view.shape, view.stored(path)), storage.device, view.flags)
    return cut


def _piece(storage: Storage, start: int, stop: int) -> Storage:
    count = -((start - stop) // storage.element.itemsize)
    return Storage(storage.kind, storage.device, count, Range(storage.data(), start, count * storage.element.itemsize))
