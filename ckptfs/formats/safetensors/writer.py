"""Writing files, and replacing a whole set of them at one stroke."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptfs import storage
from ckptfs.errors import Refused
from ckptfs.formats import gapless
from ckptfs.formats.interface import Contents, Location
from ckptfs.formats.keyed import by_key, lacks_dtype
from ckptfs.formats.publication import Output, Publication
from ckptfs.formats.safetensors.dtypes import BY_CODE, CODES, bits_of, packed
from ckptfs.formats.safetensors.filenames import shard_name, stem_of
from ckptfs.formats.safetensors.header import ALIGNMENT, METADATA_KEY, Entry, Metadata, build_header
from ckptfs.formats.safetensors.index import Index
from ckptfs.messages import phrase
from ckptfs.storage import Source
from ckptfs.storage.local import LocalFile
from ckptfs.tensors import limits
from ckptfs.tensors.ranges import Memory, Range
from ckptfs.tensors.tensor import Tensor

# Older versions of transformers refuse a file without it.
NEW_METADATA = {"format": "pt"}
_USUAL_SHARD_SIZE = 5_000_000_000
# A smaller file is rewritten as soon as patched, so its header gets no room and is as the library writes it.
_WORTH_ROOM = 1 << 20


class Item(NamedTuple):
    """A tensor as a file is to hold it. The entry's offsets are yet to be chosen."""

    key: str
    entry: Entry
    stored: Source

    @classmethod
    def new(cls, key: str, value: Tensor) -> "Item":
        return cls(key, Entry(CODES[value.dtype], value.shape, 0, 0), packed(value.data, value.dtype))


class FileContents(NamedTuple):
    """What one file is to hold."""

    items: Sequence[Item]
    metadata: Metadata
    alignment: int = ALIGNMENT


def unfit_key(key: str) -> str | None:
    if key == METADATA_KEY:
        return "safetensors keeps this key for metadata. Rename it"
    try:
        key.encode()
    except UnicodeEncodeError:
        return "a key in safetensors must be UTF-8. Rename it"
    return None


def unstorable(key: str, value: Tensor) -> str | None:
    if value.dtype not in CODES:
        return lacks_dtype("safetensors", value)
    if value.count * bits_of(value.dtype) % 8:
        return f"safetensors packs {value.dtype.name}, and {value.count:,} values do not fill whole bytes. Cast it"
    return unfit_key(key)


def create(target: Location, contents: Contents, max_shard_size: int | None) -> Publication:
    items = [Item.new(key, value) for key, value in by_key(contents, ".", unstorable).items()]
    groups = split(items, max_shard_size or _USUAL_SHARD_SIZE) if is_sharded(target) else [items]
    return write_new(target, [FileContents(group, NEW_METADATA) for group in groups], Index(), {})


def is_sharded(location: Location) -> bool:
    return location.anchor.endswith(".json")


def split(items: Iterable[Item], most: int) -> list[list[Item]]:
    """In order. A tensor that is larger than `most` gets a shard to itself."""
    groups: list[list[Item]] = []
    size = 0
    for item in items:
        if not groups or size + item.stored.size > most:
            groups.append([])
            size = 0
        groups[-1].append(item)
        size += item.stored.size
    return groups


def write_new(target: Location, plans: Sequence[FileContents], index: Index, totals: Mapping[str, int]) -> Publication:
    """A shard for each plan, or one file for them all, in place of whatever has the target's name."""
    if is_sharded(target):
        plans = [plan for plan in plans if plan.items]
        if len(plans) > limits.SHARDS:
            raise Refused(target.name, f"would have {len(plans):,} shards", "Allow larger ones")
        named = {shard_name(stem_of(target.anchor), n, len(plans)): plan for n, plan in enumerate(plans, 1)}
        weight_map = {item.key: name for name, plan in named.items() for item in plan.items}
        size = sum(item.stored.size for plan in plans for item in plan.items)
        publication = write_set(target, named, index, weight_map, {**totals, "total_size": size})
    else:
        publication = Publication("", [file_output(target, target.anchor, _merged(plans))])
    written = {output.name for output in publication.outputs}
    obsolete = [name for name in target.format.occupants(target) if name not in written]
    return replace(publication, method="written", obsolete=obsolete)


def _merged(plans: Sequence[FileContents]) -> FileContents:
    maps = [plan.metadata for plan in plans if plan.metadata is not None]
    metadata = {name: value for found in maps for name, value in found.items()} if maps else None
    alignment = max((plan.alignment for plan in plans), default=ALIGNMENT)
    return FileContents([item for plan in plans for item in plan.items], metadata, alignment)


def write_set(
    location: Location,
    plans: Mapping[str, FileContents],
    index: Index,
    weight_map: Mapping[str, str],
    totals: Mapping[str, int],
) -> Publication:
    """The shards in `plans`, and an index. Shards that loaders may be using are first listed under aliases."""
    outputs = [file_output(location, name, plan) for name, plan in plans.items()]
    text, is_in_use = index.updated(weight_map, totals), plans and storage.stat(location.path(location.anchor))
    outputs.append(Output.of(location.anchor, text))
    by_aliases = index.detour(location, plans, weight_map, totals) if is_in_use else None
    return Publication("rewritten" if plans else "index only", outputs, detour=by_aliases)


def file_output(location: Location, name: str, plan: FileContents) -> Output:
    # Wider types come first, which aligns every tensor without the gaps that the format forbids.
    items = sorted(plan.items, key=_width, reverse=True)
    sources = [item.stored for item in items]
    order, start = gapless.best_order(sources, list(map(_width, items)), ALIGNMENT)
    # Tensors that keep their places within a block are as well aligned as they were.
    offset, block, _ = start or (0, 0, 0)
    sources = _joined(map(sources.__getitem__, order))
    has_room = sum(source.size for source in sources) >= _WORTH_ROOM
    placed = _placed(map(items.__getitem__, order))
    header = build_header(placed, plan.metadata, max(plan.alignment, block), offset, has_room)
    if len(header) - 8 > limits.SAFETENSORS_HEADER_BYTES:
        raise Refused(location.path(name), "too many tensors for one header", phrase("Use: `convert --max-shard-size`"))
    return Output.of(name, Memory(header), *sources)


def _width(item: Item) -> int:
    dtype = BY_CODE.get(item.entry.code)
    return dtype.itemsize if dtype else min(item.stored.size & -item.stored.size, ALIGNMENT)


def _placed(items: Iterable[Item]) -> Iterable[tuple[str, Entry]]:
    end = 0
    for key, entry, stored in items:
        begin, end = end, end + stored.size
        is_same = entry.begin == begin and entry.end == end
        yield key, entry if is_same else Entry(entry.code, entry.shape, begin, end, entry.extra)


def _joined(sources: Iterable[Source]) -> list[Source]:
    """The same bytes, with neighbours in a local file as one range."""
    joined: list[Source] = []
    file, start, end = None, 0, 0
    for source in sources:
        if type(source) is Range and source.source is file and source.start == end:
            end += source.size
            continue
        if file is not None:
            joined.append(Range(file, start, end - start))
        if type(source) is Range and type(source.source) is LocalFile:
            file, start, end = source.source, source.start, source.start + source.size
        else:
            file = None
            joined.append(source)
    return joined if file is None else [*joined, Range(file, start, end - start)]
