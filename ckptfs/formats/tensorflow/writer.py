"""Writing a bundle by the cheapest safe way: the index alone, an append, or a rewrite of some shards."""

import copy
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count
from typing import NamedTuple

from ckptfs import storage
from ckptfs.errors import Damaged, Refused
from ckptfs.formats.interface import Location
from ckptfs.formats.publication import Detour, Output, Publication
from ckptfs.formats.tensorflow import checksum
from ckptfs.formats.tensorflow.bundle import GRAPH_KEY, Bundle, variant_crc, write_graph
from ckptfs.formats.tensorflow.filenames import INDEX_SUFFIX, shard_name, shards_on_disk
from ckptfs.formats.tensorflow.index import NEW_HEADER, Entry, build_index, new_entry, parse_entry, read_index
from ckptfs.formats.tensorflow.slices import slice_key
from ckptfs.messages import phrase
from ckptfs.storage import Sink, Source, progress
from ckptfs.storage.reflinks import padding_for
from ckptfs.tensors.dtypes import STRING, VARIANT
from ckptfs.tensors.paths import decode, encode
from ckptfs.tensors.ranges import Collector, Concatenation, Deferred, Guarded, Memory, Range, Zeros, checksum_of
from ckptfs.tensors.tensor import Tensor

_MOST_DEAD = 0.25
# Each rename leaves an old object graph behind. Tensors are rewritten for that only once there is this much.
_MOST_DEAD_GRAPHS = 64 << 20
# A bundle that is read without being written holds its new strings in memory.
_MOST_NEW_STRINGS = 64 << 20


class Item(NamedTuple):
    """A tensor that the new bundle is to hold."""

    key: str
    value: Tensor
    # The key of the tensor whose place it takes, if any. A new value goes to that one's shard.
    replaces: str | None = None


class _NewGraph(Memory):
    """An object graph's one string. It is written without NumPy, which a rename has no other use for."""

    def __init__(self, encoded: bytes) -> None:
        super().__init__(encoded)
        self.encoded = encoded


def graph_item(encoded: bytes) -> Item:
    return Item(GRAPH_KEY, Tensor(STRING, (), _NewGraph(encoded)), GRAPH_KEY)


@dataclass(slots=True, eq=False)
class _Part:
    """One entry with bytes: those of an old entry, or a new value."""

    name: bytes
    content: Entry | Tensor
    shard: int
    # The tensor that it is all or part of.
    value: Tensor

    @property
    def size(self) -> int:
        return self.content.size if isinstance(self.content, Entry) else self.content.nbytes


def write_new(
    target: Location, items: Iterable[Item], source: Bundle | None = None, compact: bool = False
) -> Publication:
    """One shard at `target`, over whatever bundle is there. `source` is where any old tensors are."""
    return _as_one_shard(_Writer(target, source, items, compact))


def _as_one_shard(writer: "_Writer") -> Publication:
    source = writer.source
    for part in writer.parts:
        part.shard = 0
        if source and isinstance(part.content, Entry):
            source.stored(part.content)  # a loss must show before anything is written
    output = writer.output(0, 1, writer.parts)
    obsolete = [name for name in _shards_at(writer.location) if name != output.name]
    publication = writer.publication("written", 1, [output], obsolete=obsolete)
    new = (part.content for part in writer.parts if isinstance(part.content, Tensor))
    if sum(tensor.nbytes for tensor in new if tensor.dtype is STRING) > _MOST_NEW_STRINGS:
        return publication
    files = cache(writer.lay_out)
    data, index = Deferred(None, lambda: files()[0]), Deferred(None, lambda: files()[1])
    return replace(publication, outputs=[replace(output, source=data), replace(publication.outputs[-1], source=index)])


def write_in_place(
    location: Location, bundle: Bundle, items: Iterable[Item], erase: bool, compact: bool
) -> Publication:
    """With `erase`, as after a deletion, the bytes of dropped entries must not stay recoverable."""
    writer, shard_count = _Writer(location, bundle, items, compact), len(bundle.shards)
    before = bundle.by_shard()
    if not shard_count or len(writer.parts) < sum(map(bool, before)) > 1:
        return replace(_as_one_shard(writer), method="rewritten")
    after = _distribute(bundle, writer.parts, before)
    outputs, appends = [], []
    for shard, parts in enumerate(after):
        kept: list[Entry] = []
        arriving: list[_Part] = []
        for part in parts:
            if isinstance(part.content, Entry) and part.content.shard == shard:
                kept.append(part.content)
            else:
                arriving.append(part)
        file, dropped = bundle.shards[shard], not set(kept).issuperset(before[shard])
        if shard in bundle.damage and any(map(bundle.is_lost, kept)):
            if compact:
                raise Damaged(bundle.damage[shard])
        elif compact or arriving or dropped:
            dead = bundle.dead_bytes(shard, kept)
            grown = (file.size if file else 0) + sum(part.size for part in arriving)
            only_graph = all(part.name == encode(GRAPH_KEY) for part in arriving)
            tolerated = max(_MOST_DEAD * grown, _MOST_DEAD_GRAPHS if arriving and only_graph else 0)
            must_shrink = dead > (0 if compact or (erase and dropped) else tolerated)
            if must_shrink or shard in bundle.damage or (arriving and not (file and file.can_append())):
                outputs.append(writer.output(shard, shard_count, parts))
            elif arriving:
                appends.append(writer.output(shard, shard_count, arriving))
    method = "rewritten" if outputs else "appended" if appends else "index only"
    return writer.publication(method, shard_count, outputs, appends)


def detour_to_copy(index: storage.File, target: Location, shards: Sequence[str]) -> Detour:
    """For putting the bundle whose index this is at `target`, where `shards` are written anew."""
    header, entries = read_index(index.read())
    records = [(encode(key), entry.encoded) for key, entry in entries.items()]
    return _detour(target, header.shard_count, shards, lambda n, sink: sink.write(build_index(header, n, records)))


def _detour(
    location: Location, shard_count: int, written: Sequence[str], write_index: Callable[[int, Sink], None]
) -> Detour:
    """The index names no files, only their count. Under a count that is not in use, all names are free."""
    prefix, on_disk = location.anchor.removesuffix(INDEX_SUFFIX), _shards_at(location)
    taken = {int(name[-5:]) for name in on_disk}
    other = next(candidate for candidate in count(shard_count + 1) if candidate not in taken)
    present = {*on_disk, *written}
    aliases = {}
    for shard in range(other):
        name = shard_name(prefix, shard, shard_count)
        aliases[shard_name(prefix, shard, other)] = name if name in present else None
    return Detour(aliases, partial(write_index, other))


def _shards_at(location: Location) -> list[str]:
    """The data files of any count that have its prefix, relative to its directory."""
    prefix = location.anchor.removesuffix(INDEX_SUFFIX)
    return [posixpath.join(posixpath.dirname(prefix), name) for name in shards_on_disk(location.path(prefix))]


def _distribute(bundle: Bundle, parts: list[_Part], before: list[list[Entry]]) -> list[list[_Part]]:
    """Each shard's parts. New values avoid shards that are cut short, and no shard is left without an entry:
    TensorFlow cannot merge a bundle that has one."""
    after: list[list[_Part]] = [[] for _ in before]
    at_risk = (part for part in parts if part.shard in bundle.damage)
    unusable = {part.shard for part in at_risk if isinstance(part.content, Entry) and bundle.is_lost(part.content)}
    usable = [shard for shard in range(len(before)) if shard not in unusable]
    for part in parts:
        if isinstance(part.content, Tensor) and (part.shard < 0 or part.shard in unusable):
            if not usable:
                raise Refused(
                    phrase("{}, or remove the lost tensors: new values have no whole shard", bundle.damage[0])
                )
            part.shard = usable[-1]
        after[part.shard].append(part)
    for shard in usable:
        if before[shard] and not after[shard]:
            spare = [part for other in usable if len(after[other]) > 1 for part in after[other]]
            if moved := min(spare, key=lambda part: part.size, default=None):
                after[moved.shard].remove(moved)
                moved.shard = shard
                after[shard].append(moved)
    return after


class _Writer:
    def __init__(self, location: Location, source: Bundle | None, items: Iterable[Item], compact: bool) -> None:
        """Unless it is `compact`, a shard has zeros before old bytes where that lets it share their blocks."""
        self.location, self.source, self.compact = location, source, compact
        self.prefix = location.anchor.removesuffix(INDEX_SUFFIX)
        self.header = source.header if source else NEW_HEADER
        # Old entries as they are, until writing their bytes gives them a new place.
        self.encoded: dict[bytes, bytes] = {}
        self.parts: list[_Part] = []
        for key, value, replaces in items:
            name = encode(key)
            if source is None or value.key is None or not source.holds(value):
                replaced = source.entries.get(replaces) if source and replaces else None
                self.parts.append(_Part(name, value, replaced.shard if replaced and not replaced.slices else -1, value))
                continue
            entry = source.entries[value.key]
            self.encoded[name] = entry.encoded
            if entry.slices:
                self._add_slices(source, name, value.key, value)
            else:
                self.parts.append(_Part(name, entry, entry.shard, value))

    def _add_slices(self, source: Bundle, name: bytes, old_key: str, value: Tensor) -> None:
        for extents, old in zip(source.entries[old_key].slices, source.slice_keys(old_key), strict=True):
            if (piece := source.entries.get(old)) and not piece.slices:
                self.encoded[slice_key(name, extents)] = piece.encoded
                self.parts.append(_Part(slice_key(name, extents), piece, piece.shard, value))

    def output(self, shard: int, shard_count: int, parts: list[_Part]) -> Output:
        size = sum(part.size for part in parts)
        return Output(
            shard_name(self.prefix, shard, shard_count),
            size,
            partial(self._write_parts, parts),
            outline=partial(self._outline, parts),
        )

    def _outline(self, parts: list[_Part]) -> list[Source]:
        twin, sink = copy.copy(self), Collector()
        twin.encoded = {}
        if self.source:
            twin._copy_old(self.source, parts, sink)
        return sink.parts

    def publication(
        self,
        method: str,
        shard_count: int,
        shards: list[Output],
        appends: Sequence[Output] = (),
        obsolete: Sequence[str] = (),
    ) -> Publication:
        size = sum(len(part.name) // 2 + 30 for part in self.parts) + 80
        index = Output(self.location.anchor, size, partial(self._write_index, shard_count))
        replaces_live_files = shards and storage.stat(self.location.path(self.location.anchor))
        names = [shard.name for shard in shards]
        detour = _detour(self.location, shard_count, names, self._write_index) if replaces_live_files else None
        return Publication(method, [*shards, index], appends, detour, obsolete)

    def lay_out(self) -> tuple[Source, Source]:
        """A bundle of one shard as sources: its data and its index, which finds new checksums when it is first read."""
        twin = copy.copy(self)
        twin.encoded = dict(self.encoded)
        pieces = twin._old_pieces(self.source) if self.source else []
        end, new = sum(piece.size for piece in pieces), []
        for part in self.parts:
            if isinstance(part.content, Tensor):
                data, crc = self._new_piece(part.name, part.content)
                new.append((part.name, partial(new_entry, part.content, 0, end, data.size), crc))
                pieces.append(data)
                end += data.size

        def index(is_real: bool) -> Source:
            entries = {name: entry(checksum.mask(crc() if is_real else 0)) for name, entry, crc in new}
            return Memory(build_index(self.header, 1, (twin.encoded | entries).items()))

        return Concatenation(pieces), Deferred(index(False).size, partial(index, True))

    def _old_pieces(self, source: Bundle) -> list[Source]:
        """The bytes that `_copy_old` writes, cut where each tensor begins, so that each is checked by itself."""
        self._copy_old(source, self.parts, Collector())
        old = [(part.content, part) for part in self.parts if isinstance(part.content, Entry) and part.size]
        pieces: list[Source] = []
        end = 0
        for entry, part in sorted(old, key=lambda pair: (pair[0].shard, pair[0].offset)):
            offset = parse_entry(self.encoded[part.name]).offset
            if offset > end:
                pieces.append(Zeros(offset - end))
                end = offset
            if (shared := end - offset) < entry.size:
                pieces.append(Guarded(Range(source.stored(entry), shared, entry.size - shared), part.value.data))
                end += entry.size - shared
        return pieces

    def _new_piece(self, name: bytes, tensor: Tensor) -> tuple[Source, Callable[[], int]]:
        """The bytes that `_write_value` writes, and how to get their checksum."""
        if tensor.dtype is STRING:
            crc = self._write_value(name, tensor, sink := Collector())
            return Concatenation(sink.parts), lambda: crc
        data = self._in_byte_order(tensor)
        if tensor.dtype is VARIANT:
            return data, partial(_variant_crc, name, data)
        return data, partial(checksum_of, data, checksum.extend)

    def _write_index(self, shard_count: int, sink: Sink) -> None:
        sink.write(build_index(self.header, shard_count, self.encoded.items()))

    def _write_parts(self, parts: list[_Part], sink: Sink) -> None:
        if self.source:
            self._copy_old(self.source, parts, sink)
        for part in parts:
            if isinstance(part.content, Tensor):
                start = sink.position
                crc = checksum.mask(self._write_value(part.name, part.content, sink))
                self.encoded[part.name] = new_entry(part.content, part.shard, start, sink.position - start, crc)

    def _copy_old(self, source: Bundle, parts: list[_Part], sink: Sink) -> None:
        """Old bytes keep their old checksum, so damage stays visible. Neighbours are copied as one run."""
        old = [(part.content, part) for part in parts if isinstance(part.content, Entry)]
        old.sort(key=lambda pair: (pair[0].shard, pair[0].offset))
        for run, stop in _runs(old):
            first = run[0][0]
            if not first.size:
                self.encoded |= {part.name: entry.moved(part.shard, sink.position) for entry, part in run}
                continue
            file = source.shards[first.shard]
            assert file is not None
            data = Range(file, first.offset, stop - first.offset)
            if not self.compact and (padding := padding_for(data, sink.position)):
                sink.write(bytes(padding))
            shift = sink.position - first.offset
            for entry, part in run:
                self.encoded[part.name] = entry.moved(part.shard, entry.offset + shift)
            sink.copy(data)

    def _write_value(self, name: bytes, tensor: Tensor, sink: Sink) -> int:
        if isinstance(tensor.data, _NewGraph):
            return write_graph(sink, tensor.data.encoded, self.header.big_endian)
        if tensor.dtype is STRING:
            from ckptfs.formats.tensorflow.strings import write_strings
            from ckptfs.tensors.strings import strings_of

            return write_strings(sink, strings_of(tensor), self.header.big_endian)
        data, crc = self._in_byte_order(tensor), 0
        for chunk in data.chunks():
            crc = checksum.extend(crc, chunk)
            sink.write(chunk)
            progress.advance(len(chunk))
        return _variant_crc(name, data) if tensor.dtype is VARIANT else crc

    def _in_byte_order(self, tensor: Tensor) -> Source:
        if not self.header.big_endian:
            return tensor.data
        from ckptfs.tensors.layout import byte_swapped

        return byte_swapped(tensor.data, tensor.dtype)


def _runs(old: Iterable[tuple[Entry, _Part]]) -> Iterator[tuple[list[tuple[Entry, _Part]], int]]:
    """Sorted entries in groups that touch or overlap, each with its end. An empty one starts no larger group."""
    run: list[tuple[Entry, _Part]] = []
    stop = 0
    for entry, part in old:
        if run and (not run[0][0].size or run[0][0].shard != entry.shard or stop < entry.offset):
            yield run, stop
            run, stop = [], 0
        run.append((entry, part))
        stop = max(stop, entry.offset + entry.size)
    if run:
        yield run, stop


def _variant_crc(name: bytes, data: Source) -> int:
    if (found := variant_crc(data)) is None:
        raise Damaged(decode(name), "not a well-formed variant")
    return found
