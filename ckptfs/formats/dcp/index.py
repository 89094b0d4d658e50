"""Reading and writing `.metadata`, the pickle that names every value and says where its bytes are.

    Metadata
      state_dict_metadata   key -> TensorStorageMetadata(properties, size, chunks of (offsets, sizes))
                                   or BytesStorageMetadata, for an item: any value that is not a tensor
      storage_data          MetadataIndex(fqn, offset) -> _StorageInfo(relative_path, offset, length)
      planner_data          key -> its path in the nested state dict. The key is that path, joined by dots

Classes are told by name alone, because their modules differ between versions of PyTorch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pickle import NEWOBJ
from typing import NamedTuple

from ckptfs.errors import Corrupt, FormatError
from ckptfs.formats.accounting import unexplained
from ckptfs.formats.discovery.unrecognised import refuse_placeholder
from ckptfs.formats.pytorch import dtypes
from ckptfs.formats.pytorch.nodes import Call, Dict, Document, Global, Repeated, Value, call
from ckptfs.formats.pytorch.pickle_reader import read_pickle
from ckptfs.formats.pytorch.pickle_writer import write_pickle
from ckptfs.formats.pytorch.storages import is_count, is_shape
from ckptfs.storage import File, Source
from ckptfs.tensors import limits
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.tensor import Shape
from ckptfs.text import some

_PACKAGE = "torch.distributed.checkpoint"
_SIZE = Global("torch", "Size")
# Megatron notes the shape that a flattened tensor had, by key.
_MEGATRON_NOTES = "mcore_data"
# If these plans match its own, Megatron writes this index again for its next save, whose chunks it would not describe.
_MEGATRON_PLANS = "all_local_plans"

Nesting = tuple[str | int, ...]


class Place(NamedTuple):
    """Where one `torch.save` archive lies."""

    file: str
    offset: int
    length: int
    # What was done to the archive, such as compressing it.
    transforms: tuple[str, ...] = ()


class Chunk(NamedTuple):
    corner: Shape
    shape: Shape
    # None if the index does not say.
    place: Place | None


@dataclass(frozen=True, slots=True)
class Entry:
    """A tensor, or with no dtype an item, which has one chunk."""

    dtype: DType | None
    shape: Shape
    chunks: tuple[Chunk, ...]
    # The pickle's own objects, where it was read from one.
    properties: Value = None
    note: Value = None

    def places(self) -> list[Place]:
        return [chunk.place for chunk in self.chunks if chunk.place]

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
    shared: dict[int, Value] = field(default_factory=dict)
    unaccounted: tuple[str, ...] = ()


def read_index(file: File) -> Index:
    refuse_placeholder(file)
    try:
        document, end = read_pickle(file, alike="TensorStorageMetadata")
        return _interpret(document, file, end)
    except FormatError as error:
        raise type(error)(file.path, error, "Copy or download it again") from None


def _interpret(document: Document, file: File, end: int) -> Index:
    rest = _fields(document.root, "Metadata")
    described = _pairs(rest.pop("state_dict_metadata", None))
    limits.check("the number of its tensors", len(described), limits.TENSORS)
    places = dict(_located(*pair) for pair in _pairs(rest.pop("storage_data", None)))
    notes = dict(_by_key(rest.get(_MEGATRON_NOTES)))
    entries: dict[str, Entry] = {}
    # A pickle can refer to one long list many times. Every real chunk takes more than this many bytes of it.
    budget = file.size // 8
    # By the id of a description, which many keys can have: its entry, with no places.
    forms: dict[int, Entry] = {}
    for key, value in described:
        if type(key) is not str:
            raise Corrupt("one of its keys is not text")
        form = forms[id(value)] = forms.get(id(value)) or _entry(key, value)
        chunks = tuple([Chunk(corner, shape, places.get((key, corner))) for corner, shape, _ in form.chunks])
        entries[key] = Entry(form.dtype, form.shape, chunks, form.properties, notes.get(key) if form.dtype else None)
        if (budget := budget - len(entries[key].chunks)) < 0:
            raise Corrupt("it lists more chunks than it describes")
    listed = {(key, chunk.corner) for key, entry in entries.items() for chunk in entry.chunks}
    unaccounted = unexplained(file.path, file, [(0, end)], "its first pickle")
    if unlisted := sorted({key for key, _ in places.keys() - listed}):
        unaccounted.append(f"{file.path}: has the places of chunks that it does not list, for {some(unlisted)}")
    nesting = None
    if type(rest.get("planner_data")) is Dict:
        nesting = {key: tuple(path) for key, path in _by_key(rest.pop("planner_data")) if _is_nesting(path)}
    package = document.root.operands[0].module.rpartition(".")[0]
    return Index(entries, nesting, rest, package, document.shared, tuple(unaccounted))


def _entry(key: str, value: Value) -> Entry:
    if _class_of(value) == "BytesStorageMetadata":
        return item_at(None)
    fields = _fields(value, "TensorStorageMetadata")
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
    if type(value) is Call and value.function == _SIZE and value.operands[1]:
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
    return type(path) in (tuple, list) and 0 < len(path) <= limits.RANK and set(map(type, path)) <= {str, int}


def write_index(index: Index) -> Source:
    shared = dict(index.shared)

    @cache
    def once(text: str) -> str:
        """The pickle then refers back to it."""
        shared[id(text)] = text
        return text

    @cache
    def maker(name: str, module: str) -> tuple[Global, tuple[()]]:
        return Global(f"{index.package}.{module}", name), ()

    def make(name: str, module: str = "metadata", /, **fields: Value) -> Call:
        return Call(
            NEWOBJ, maker(name, module), state=Dict.of(zip(map(once, fields), fields.values(), strict=True)) or None
        )

    @cache
    def size(shape: Shape) -> Repeated:
        return Repeated(call(_SIZE, shape))

    @cache
    def tensor(
        dtype: DType, shape: Shape, chunks: tuple[tuple[Shape, Shape], ...], properties: Call | None
    ) -> Repeated:
        boxes = [make("ChunkStorageMetadata", offsets=size(corner), sizes=size(sizes)) for corner, sizes in chunks]
        properties = properties or _properties(dtype, index)
        return Repeated(make("TensorStorageMetadata", properties=properties, size=size(shape), chunks=boxes))

    described, stored = Dict(), Dict()
    for key, entry in index.entries.items():
        if entry.dtype is None:
            described += [once(key), make("BytesStorageMetadata")]
        else:
            chunks = tuple([chunk[:2] for chunk in entry.chunks])
            described += [once(key), tensor(entry.dtype, entry.shape, chunks, entry.properties)]
        for number, (corner, _, place) in enumerate(entry.chunks):
            if place:
                which = {"index": number, "offset": size(corner)} if entry.dtype else {"index": None}
                where = {"relative_path": once(place.file), "offset": place.offset, "length": place.length}
                if place.transforms:
                    where["transform_descriptors"] = list(place.transforms)
                stored += [make("MetadataIndex", fqn=once(key), **which), make("_StorageInfo", "filesystem", **where)]
    fields = {"state_dict_metadata": described, "planner_data": None, "storage_data": stored, **index.rest}
    fields.pop(_MEGATRON_PLANS, None)
    if index.nesting is not None:
        fields["planner_data"] = Dict.of((once(key), path) for key, path in index.nesting.items())
    if type(fields.get(_MEGATRON_NOTES)) is Dict:
        notes = ((key, entry.note) for key, entry in index.entries.items())
        fields[_MEGATRON_NOTES] = Dict.of(pair for pair in notes if pair[1] is not None)
    return write_pickle(Document(make("Metadata", **fields), 4, shared), lambda external: ())


def _properties(dtype: DType, index: Index) -> Call:
    """Those of another tensor if there is one, so that the version of PyTorch that wrote it can read these."""
    named = Global("torch", dtype.name)
    like: Call | None = next((entry.properties for entry in index.entries.values() if entry.properties), None)
    if like and type(like.state) is tuple and len(like.state) == 5:
        return replace(like, state=(named, like.state[1], False, *like.state[3:]))
    module = f"{index.package}.metadata"
    layout = call(Global("torch.serialization", "_get_layout"), "torch.strided")
    state = (named, layout, False, call(Global(module, "_MEM_FORMAT_ENCODING"), 0), False)
    return Call(NEWOBJ, (Global(module, "TensorProperties"), ()), state=state)
