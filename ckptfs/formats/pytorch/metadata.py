"""The numbers, strings and class names in a pickle, as metadata.

A path follows dict keys, list positions and attributes, as a tensor's does. A container that is referred to twice is
shown at the first place. Each class or function that the pickle names is one value under `__classes__`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pickle import EMPTY_SET, FROZENSET
from typing import Any

from ckptfs.errors import Refused
from ckptfs.formats.metadata import REMOVED, Unshown, keys_of, list_index, path_of
from ckptfs.formats.pytorch.nodes import ORDERED_DICT, Call, Dict, Document, Global, Value, Verbatim, parts
from ckptfs.formats.pytorch.tree import label_of
from ckptfs.regexes import lazy_regex
from ckptfs.tensors import limits
from ckptfs.tensors.paths import ancestors, join

CLASSES = "__classes__"

_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_PYTHONS_OWN = ("builtins", "__builtin__", "collections", "copyreg", "copy_reg", "_codecs")
_CLASS_NAME = lazy_regex(r"(?P<module>\w+(?:\.\w+)*)(?:\.(?P<name>\w+)|:(?P<nested>\w+(?:\.\w+)*))")
# Lists of plain values are one value, down to this depth.
_DEEPEST_PLAIN = 3
_NOT_PLAIN = object()


@dataclass(frozen=True, slots=True)
class _Place:
    """Where a value is: an index in the value at `parent`, or an attribute of it. The root's parent is the document."""

    parent: "_Place | Document"
    step: int | str

    def holder(self) -> Value:
        return self.parent.get() if isinstance(self.parent, _Place) else self.parent

    def get(self) -> Value:
        return self.holder()[self.step] if isinstance(self.step, int) else getattr(self.holder(), self.step)

    def put(self, value: Value) -> None:
        holder = self.holder()
        if isinstance(self.step, str):
            setattr(holder, self.step, value)
        elif type(holder) is tuple and isinstance(self.parent, _Place):
            self.parent.put((*holder[: self.step], value, *holder[self.step + 1 :]))
        else:
            holder[self.step] = value


class PickleMetadata:
    def __init__(self, document: Document, is_tensor: Callable[[Value], bool]) -> None:
        self._document, self._is_tensor = document, is_tensor
        self.values: dict[str, Any] = {}
        self._places: dict[str, _Place] = {}
        # The dict that takes new keys under each path.
        self._dicts: dict[str, Dict] = {}
        self._seen: set[int] = set()
        self._work = 0
        self._visit("", _Place(document, "root"), document.root, 0)
        self._classes: dict[str, list[Global]] = {}
        for found in self._globals():
            self._classes.setdefault(path := path_of([CLASSES, _name_of(found)]), []).append(found)
            self.values[path] = _name_of(found)

    def _spend(self, amount: int) -> None:
        self._work += amount
        limits.check("the size of its metadata", self._work, limits.BLOCK_BYTES)

    def _visit(self, path: str, place: _Place, value: Value, depth: int) -> None:
        self._spend(len(path) + 16)
        if self._is_tensor(value) or id(value) in self._seen:
            return
        shown = self._plain(value, 0)
        if shown is _NOT_PLAIN and (depth >= limits.METADATA_DEPTH or not _has_parts(value)):
            shown = Unshown(_class_of(value))
        if shown is _NOT_PLAIN or (not path and _has_parts(value)):
            self._seen.add(id(value))
            for label, inner, item in self._entries(path, place, value):
                self._visit(path if label is None else join(path, path_of([label])), inner, item, depth + 1)
        elif path and path not in self.values:
            self.values[path], self._places[path] = shown, place

    def _entries(self, path: str, place: _Place, value: Value) -> Iterator[tuple[str | None, _Place, Value]]:
        """Each part of a container, with its label. One without a label adds nothing to paths."""
        if type(value) is Call:
            # The state of an OrderedDict is PyTorch's own note of its modules' versions.
            for part in ("pairs", "items", *(["state"] if value.function != ORDERED_DICT else [])):
                if getattr(value, part) and (part != "state" or type(value.state) is Dict):
                    yield None, _Place(place, part), getattr(value, part)
        elif type(value) is Dict:
            self._dicts.setdefault(path, value)
            is_module = all(value.get(table) is not None for table in _MODULE_TABLES)
            last = {label_of(key, index): index for index, key in enumerate(value[::2])}
            for label, index in last.items():
                inner, item = _Place(place, 2 * index + 1), value[2 * index + 1]
                if not (is_module and label.startswith("_") and _is_vacant(item)):  # a module has a dozen of those
                    yield None if is_module and label in _MODULE_TABLES else label, inner, item
        else:
            yield from ((str(index), _Place(place, index), item) for index, item in enumerate(value))

    def _plain(self, value: Value, depth: int) -> Any:
        self._spend(len(value) + 16 if isinstance(value, str) else 16)
        if value is None or isinstance(value, int | float | str):
            return str(value) if isinstance(value, str) else value
        if type(value) in (list, tuple) and depth < _DEEPEST_PLAIN:
            items = []
            for item in value:
                items.append(self._plain(item, depth + 1))
                if items[-1] is _NOT_PLAIN:
                    return _NOT_PLAIN
            return items
        return {} if not depth and _is_empty_dict(value) else _NOT_PLAIN

    def _globals(self) -> Iterator[Global]:
        seen, pending = set(), [self._document.root]
        while pending:
            value = pending.pop()
            if id(value) in seen or not isinstance(value, Global | Call | list | tuple) or self._is_tensor(value):
                continue
            seen.add(id(value))
            if type(value) is Global and value.module not in _PYTHONS_OWN:
                yield value
            pending.extend(reversed([*parts(value)]))

    def change(self, changes: Mapping[str, Any]) -> list[str]:
        """Change the document itself, which nobody else may have. Returns warnings."""
        removals, warnings = [], []
        for path, value in changes.items():
            place = self._places.get(path)
            if path in self._classes:
                self._rename_class(path, value)
            elif place is None:
                warnings += self._add(path, value)
            elif value is not REMOVED:
                place.put(_pickled(value, place.get()))
            elif type(holder := place.holder()) is Dict:
                removals.append((int(place.step), holder))
            else:
                raise Refused(path, "the items after it in its list would get other numbers", "Set it to null")
        for index, holder in sorted(removals, key=lambda removal: -removal[0]):
            del holder[index - 1 : index + 1]
        return warnings

    def _rename_class(self, path: str, value: Any) -> None:
        match = _CLASS_NAME.fullmatch(value) if isinstance(value, str) else None
        if match is None or ("." in (match["nested"] or "") and self._document.protocol < 4):
            raise Refused(path, "must be the name of a class with its module, such as models.Net")
        for found in self._classes[path]:  # in place, which reaches every reference, those in tuples too
            object.__setattr__(found, "module", match["module"])
            object.__setattr__(found, "name", match["name"] or match["nested"])

    def _add(self, path: str, value: Any) -> list[str]:
        scope = next((scope for scope in (*ancestors(path), "") if scope in self._dicts), None)
        if scope is None or keys_of(path)[0] == CLASSES:
            raise Refused(path, "the file has no dict to hold it, nor such a class")
        holder, keys = self._dicts[scope], keys_of(path[len(scope) :])
        labels = [label_of(key, index) for index, key in enumerate(holder[::2])]
        if keys[0] in labels:
            raise Refused(path, f"{join(scope, keys[0])} is a tensor or a list, or has its path elsewhere")
        is_state_dict = bool(holder) and all(map(self._is_tensor, holder[1::2]))
        for count in range(1, len(keys)):
            holder += [keys[count - 1], inner := Dict()]
            holder = self._dicts[join(scope, path_of(keys[:count]))] = inner
        is_numbered = holder and all(type(key) is int for key in holder[::2]) and list_index(keys[-1]) is not None
        holder += [int(keys[-1]) if is_numbered else keys[-1], _pickled(value, None)]
        if is_state_dict:
            return [f"{path}: joins a dict of only tensors, where load_state_dict will call it an unexpected key"]
        return []


def _has_parts(value: Value) -> bool:
    if type(value) is Call:
        return bool(value.pairs) or (type(value.state) is Dict and bool(value.state))
    return type(value) in (Dict, list, tuple)


def _is_empty_dict(value: Value) -> bool:
    if type(value) is Call:
        return value.function == ORDERED_DICT and not (value.pairs or value.operands[1])
    return type(value) is Dict and not value


def _is_vacant(value: Value) -> bool:
    return value is None or _is_empty_dict(value) or (type(value) is Call and _class_of(value).endswith("set"))


def _name_of(found: Global) -> str:
    return f"{found.module}{':' if '.' in found.name else '.'}{found.name}"


def _class_of(value: Value) -> str:
    if type(value) is Call and value.opcode in (EMPTY_SET, FROZENSET):
        return "set"
    maker = value.operands[0] if type(value) is Call and value.operands else value
    if type(maker) is Global:
        return "bytes" if maker == Global("_codecs", "encode") else _name_of(maker)
    return {Call: "object", Dict: "dict", Verbatim: "long string or number"}.get(type(value), type(value).__name__)


def _pickled(value: Any, old: Value) -> Value:
    """JSON's `value` as a part of a pickle. Where `old` is a tuple, a float or an OrderedDict, so is this."""
    if isinstance(value, dict):
        pairs = Dict.of((key, _pickled(item, None)) for key, item in value.items())
        return Call(old.opcode, old.operands, pairs=pairs) if type(old) is Call else pairs
    if isinstance(value, list):
        olds = old if type(old) in (list, tuple) and old else [None]
        items = [_pickled(item, olds[min(index, len(olds) - 1)]) for index, item in enumerate(value)]
        return tuple(items) if type(old) is tuple else items
    return float(value) if type(value) is int and type(old) is float and abs(value) < 1 << 53 else value
