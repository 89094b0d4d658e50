"""Reading and writing `.metadata`, the pickle that names every value and says where its bytes are.

    Metadata
      state_dict_metadata   key -> TensorStorageMetadata(properties, size, chunks of (offsets, sizes))
                                   or BytesStorageMetadata, for an item: any value that is not a tensor
      storage_data          MetadataIndex(fqn, offset) -> _StorageInfo(relative_path, offset, length)
      planner_data          key -> its path in the nested state dict. The key is that path, joined by dots

Classes are told by name alone, because their modules differ between versions of PyTorch.
"""

import pickle as op
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ckptfs.errors import Corrupt, FormatError
from ckptfs.formats.accounting import unexplained
from ckptfs.formats.dcp.places import SIZE, Place, RowReader, Rows, row_parts
from ckptfs.formats.discovery.unrecognised import refuse_placeholder
from ckptfs.formats.pytorch import dtypes
from ckptfs.formats.pytorch.nodes import Call, Dict, Document, Global, Repeated, Spelled, Value, call
from ckptfs.formats.pytorch.pickle_reader import read_pickle
from ckptfs.formats.pytorch.pickle_writer import Writer, spell_integer, spell_text, spell_tuple, write_pickle
from ckptfs.formats.pytorch.storages import is_count, is_shape
from ckptfs.storage import File, Source
from ckptfs.tensors import limits
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.tensor import Shape
from ckptfs.text import some

_TENSOR = "TensorStorageMetadata"
_PACKAGE = "torch.distributed.checkpoint"
# Megatron notes the shape that a flattened tensor had, by key.
_MEGATRON_NOTES = "mcore_data"
# If these plans match its own, Megatron writes this index again for its next save, whose chunks it would not describe.
_MEGATRON_PLANS = "all_local_plans"

Nesting = tuple[str | int, ...]
_NESTING_TYPES = {str, int}


class Chunk(NamedTuple):
    corner: Shape
    shape: Shape
    # None if the index does not say.
    place: Place | None


@dataclass(slots=True)  # never changed, but a frozen one takes three times as long to make
class Entry:
    """A tensor, or with no dtype an item, which has one chunk."""

    dtype: DType | None
    shape: Shape
    chunks: tuple[Chunk, ...]
    # The pickle's own objects, where it was read from one.
    properties: Value = None
    note: Value = None

    def moved(self, move: Callable[[Place], Place]) -> "Entry":
        chunks = tuple([Chunk(corner, shape, place and move(place)) for corner, shape, place in self.chunks])
        return self if chunks == self.chunks else Entry(self.dtype, self.shape, chunks, self.properties, self.note)


def item_at(place: Place | None) -> Entry:
    return Entry(None, (), (Chunk((), (), place),))


@dataclass(frozen=True)
class Index:
    entries: dict[str, Entry]
    # None if the state dict was saved without flattening.
    nesting: dict[str, Nesting] | None
    # The other attributes of the Metadata object.
    rest: Mapping[str, Value] = field(default_factory=lambda: {"storage_meta": None, "version": "1.0.0"})
    package: str = _PACKAGE
    # As in its Document, but without the keys: the writer refers back to those by itself.
    shared: dict[int, Value] = field(default_factory=dict)
    unaccounted: tuple[str, ...] = ()


def read_index(file: File) -> Index:
    refuse_placeholder(file)
    try:
        return _interpret(*(_read_with_rows(file) or read_pickle(file, alike=_TENSOR)), file)
    except FormatError as error:
        raise type(error)(file.path, error, "Copy or download it again") from None


def _read_with_rows(file: File) -> tuple[Document, int] | None:
    """None if anything is amiss, or if what was taken for rows of places is not in their table, and only there."""
    try:
        document, end = read_pickle(file, alike=_TENSOR, shortcut=(reader := RowReader()))
        table = _fields(document.root, "Metadata").get("storage_data")
    except FormatError:
        return None
    if not reader.made:
        return document, end
    if type(table) is not Dict or not document.shared.keys().isdisjoint(
        map(id, (document.root, document.root.state, table, *reader.made))
    ):
        return None
    return (document, end) if sum(type(key) is Rows for key in table[::2]) == len(reader.made) else None


def _interpret(document: Document, end: int, file: File) -> Index:
    rest = _fields(document.root, "Metadata")
    described = _pairs(rest.pop("state_dict_metadata", None))
    limits.check("the number of its tensors", len(described), limits.TENSORS)
    places: dict[tuple[str, Shape], Place] = {}
    for index, info in _pairs(rest.pop("storage_data", None)):
        places.update(index if type(index) is Rows else [_located(index, info)])
    notes = dict(_by_key(rest.get(_MEGATRON_NOTES)))
    entries: dict[str, Entry] = {}
    # A pickle can refer to one long list many times. Every real chunk takes more than this many bytes of it.
    budget = file.size // 8
    # By the id of a description, which many keys can have: its entry, with no places.
    forms: dict[int, Entry] = {}
    # How many chunks have a place, and whether one is listed twice.
    used, repeats = 0, False
    for key, value in described:
        if type(key) is not str:
            raise Corrupt("one of its keys is not text")
        if (form := forms.get(id(value))) is None:
            form = forms[id(value)] = _entry(key, value)
            repeats |= len({chunk.corner for chunk in form.chunks}) < len(form.chunks)
        if (budget := budget - len(form.chunks)) < 0:
            raise Corrupt("it lists more chunks than it describes")
        chunks = []
        for corner, shape, _ in form.chunks:
            chunks.append(Chunk(corner, shape, place := places.get((key, corner))))
            used += place is not None
        entries[key] = Entry(
            form.dtype, form.shape, tuple(chunks), form.properties, notes.get(key) if form.dtype else None
        )
    unlisted: set[tuple[str, Shape]] = set()
    if used < len(places) or repeats or len(entries) < len(described):  # of two with one key, the later counts
        unlisted = places.keys() - {(key, chunk.corner) for key, entry in entries.items() for chunk in entry.chunks}
    unaccounted = unexplained(file.path, file, [(0, end)], "its first pickle")
    if keys := sorted({key for key, _ in unlisted}):
        unaccounted.append(f"{file.path}: has the places of chunks that it does not list, for {some(keys)}")
    nesting = None
    if type(rest.get("planner_data")) is Dict:
        nesting = {key: tuple(path) for key, path in _by_key(rest.pop("planner_data")) if _is_nesting(path)}
    package = document.root.operands[0].module.rpartition(".")[0]
    shared = {
        identity: value for identity, value in document.shared.items() if type(value) is not str or value not in entries
    }
    return Index(entries, nesting, rest, package, shared, tuple(unaccounted))


def _entry(key: str, value: Value) -> Entry:
    if _class_of(value) == "BytesStorageMetadata":
        return item_at(None)
    fields = _fields(value, _TENSOR)
    properties, shape, listed = fields.get("properties"), _shape(fields.get("size")), fields.get("chunks")
    dtype = _dtype(properties)
    limits.check_shape(key, shape, dtype.itemsize)
    if type(listed) not in (list, tuple):
        raise Corrupt(f"{key} has no list of chunks")
    chunks = []
    for chunk in listed or ():
        box = _fields(chunk, "ChunkStorageMetadata")
        chunks.append(Chunk(_shape(box.get("offsets")), _shape(box.get("sizes")), None))
    return Entry(dtype, shape, tuple(chunks), properties)


def _located(index: Value, info: Value) -> tuple[tuple[str, Shape], Place]:
    which, where = _fields(index, "MetadataIndex"), _fields(info, "_StorageInfo")
    key, corner, transforms = which.get("fqn"), which.get("offset"), where.get("transform_descriptors") or ()
    name, offset, length = where.get("relative_path"), where.get("offset", -1), where.get("length", -1)
    is_text = type(transforms) in (list, tuple) and len(transforms) < 16 and all(type(t) is str for t in transforms)
    if not (is_text and type(key) is str and type(name) is str and is_count(offset) and is_count(length)):
        raise Corrupt("the place of one of its chunks is malformed")
    return (key, () if corner is None else _shape(corner)), Place(name, offset, length, tuple(transforms))


def _class_of(value: Value) -> str | None:
    maker = value.operands[0] if type(value) is Call and value.operands else None
    return maker.name if type(maker) is Global else None


def _fields(value: Value, class_name: str) -> dict[str, Value]:
    if _class_of(value) != class_name or type(value.state) is not Dict:
        raise FormatError(f"it has {(_class_of(value) or 'something else')[:80]} where a {class_name} belongs")
    if len(state := value.state) > 2 * limits.RANK:
        limits.check(f"the number of fields in a {class_name}", len(state) // 2, limits.RANK)
    return {state[at]: state[at + 1] for at in range(0, len(state), 2) if type(state[at]) is str}


def _pairs(value: Value) -> list[tuple[Value, Value]]:
    found = (value.pairs or Dict()) if type(value) is Call else value
    if type(found) is not Dict:
        raise Corrupt("it lacks the table of its tensors, or of their places")
    return list(zip(found[::2], found[1::2], strict=True))


def _by_key(value: Value) -> list[tuple[str, Value]]:
    return [pair for pair in _pairs(value) if type(pair[0]) is str] if type(value) is Dict else []


def _shape(value: Value) -> Shape:
    if type(value) is Call and value.function == SIZE and value.operands[1]:
        value = value.operands[1][0]
    shape: Shape = tuple(value) if type(value) is list else value
    if not is_shape(shape):
        raise Corrupt("one of its shapes is malformed")
    return shape


def _dtype(properties: Value) -> DType:
    state = properties.state if type(properties) is Call else None
    named = state.get("dtype") if type(state) is Dict else state[0] if type(state) is tuple and state else None
    if type(named) is not Global or not named.name.isidentifier():
        raise Corrupt("one of its dtypes is malformed")
    return dtypes.BY_NAME.get(named.name) or dtypes.opaque(named.name[:40])


def _is_nesting(path: Value) -> bool:
    return type(path) in (tuple, list) and 0 < len(path) <= limits.RANK and _NESTING_TYPES.issuperset(map(type, path))


def write_index(index: Index) -> Source:
    tables = _Tables(index)
    fields: dict[str, Value] = {"state_dict_metadata": Spelled(tables.descriptions), "planner_data": None}
    fields |= {"storage_data": Spelled(tables.places), **index.rest}
    fields.pop(_MEGATRON_PLANS, None)
    if index.nesting is not None:
        fields["planner_data"] = Spelled(tables.nesting)
    if type(fields.get(_MEGATRON_NOTES)) is Dict:
        notes = ((key, entry.note) for key, entry in index.entries.items())
        fields[_MEGATRON_NOTES] = Dict.of(pair for pair in notes if pair[1] is not None)
    return write_pickle(Document(tables.make("Metadata", **fields), 4, tables.shared), lambda external: ())


class _Tables:
    """Writes the tables that have a row for each tensor. The first of them puts each key in the memo, as itself."""

    def __init__(self, index: Index) -> None:
        self._index, self.shared = index, dict(index.shared)
        self._texts: dict[str, str] = {}

    def _once(self, text: str) -> str:
        """The pickle then refers back to it."""
        text = self._texts.setdefault(text, text)
        self.shared[id(text)] = text
        return text

    def _maker(self, name: str) -> Global:
        return Global(f"{self._index.package}.{'filesystem' if name == '_StorageInfo' else 'metadata'}", name)

    def make(self, name: str, /, **fields: Value) -> Call:
        state = Dict.of(zip(map(self._once, fields), fields.values(), strict=True))
        return Call(op.NEWOBJ, (self._maker(name), ()), state=state or None)

    def _description(self, entry: Entry) -> Call:
        if entry.dtype is None:
            return self.make("BytesStorageMetadata")
        boxes = [
            self.make("ChunkStorageMetadata", offsets=call(SIZE, corner), sizes=call(SIZE, shape))
            for corner, shape, _ in entry.chunks
        ]
        properties = entry.properties or _properties(entry.dtype, self._index)
        return self.make(_TENSOR, properties=properties, size=call(SIZE, entry.shape), chunks=boxes)

    def descriptions(self, writer: Writer) -> Iterator[Value]:
        known: dict[tuple[Value, ...], Repeated] = {}
        writer.out += op.EMPTY_DICT + op.MARK
        for key, entry in self._index.entries.items():
            writer.out += spell_text(key)
            writer.remember(key)
            form = entry.dtype, entry.shape, entry.properties, *[chunk[:2] for chunk in entry.chunks]
            if (description := known.get(form)) is None:
                description = known[form] = Repeated(self._description(entry))
            yield description
        writer.out += op.SETITEMS

    def nesting(self, writer: Writer) -> Iterator[Value]:
        def spell(part: str | int) -> bytes:
            return spell_integer(part) if isinstance(part, int) else writer.memo.get(part) or spell_text(part)

        writer.out += op.EMPTY_DICT + op.MARK
        for key, path in (self._index.nesting or {}).items():
            writer.out += spell(key) + spell_tuple([*map(spell, path)])
        writer.out += op.SETITEMS
        yield from ()

    def places(self, writer: Writer) -> Iterator[Value]:
        def fetch(name: str | Global) -> bytes:
            return writer.memo[id(self._once(name)) if isinstance(name, str) else name]

        makers = self._maker("MetadataIndex"), self._maker("_StorageInfo")
        known: dict[tuple[int, Shape, str], tuple[bytes, ...]] = {}
        # A file's first row is written as nodes, which puts all the names that later ones need in the memo.
        files: set[str] = set()
        writer.out += op.EMPTY_DICT + op.MARK
        for key, entry in self._index.entries.items():
            for number, (corner, _, place) in enumerate(entry.chunks):
                if place is None:
                    continue
                file, offset, length, transforms = place
                if file not in files or transforms or entry.dtype is None:
                    yield from self._row(
                        key, {"index": number, "offset": call(SIZE, corner)} if entry.dtype else {"index": None}, place
                    )
                    files.update([file] if entry.dtype else [])
                    continue
                if (parts := known.get(form := (number, corner, file))) is None:
                    parts = known[form] = row_parts(fetch, makers, spell_integer(number), corner, file)
                first, second, third, last = parts
                writer.out += (
                    first + writer.memo[key] + second + spell_integer(offset) + third + spell_integer(length) + last
                )
        writer.out += op.SETITEMS

    def _row(self, key: str, which: dict[str, Value], place: Place) -> tuple[Call, Call]:
        where = {"relative_path": self._once(place.file), "offset": place.offset, "length": place.length}
        if place.transforms:
            where["transform_descriptors"] = list(place.transforms)
        return self.make("MetadataIndex", fqn=key, **which), self.make("_StorageInfo", **where)


def _properties(dtype: DType, index: Index) -> Call:
    """Those of another tensor if there is one, so that the version of PyTorch that wrote it can read these."""
    named = Global("torch", dtype.name)
    like: Call | None = next((entry.properties for entry in index.entries.values() if entry.properties), None)
    if like and type(like.state) is tuple and len(like.state) == 5:
        return replace(like, state=(named, like.state[1], False, *like.state[3:]))
    module = f"{index.package}.metadata"
    layout = call(Global("torch.serialization", "_get_layout"), "torch.strided")
    state = (named, layout, False, call(Global(module, "_MEM_FORMAT_ENCODING"), 0), False)
    return Call(op.NEWOBJ, (Global(module, "TensorProperties"), ()), state=state)
