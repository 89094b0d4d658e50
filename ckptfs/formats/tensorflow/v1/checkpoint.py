"""A V1 checkpoint, of one file or several. Under its empty key each file lists the slices that it has."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ckptfs import storage
from ckptfs.errors import Corrupt, FormatError, NotFound, Refused
from ckptfs.formats.discovery.unrecognised import refuse_placeholder
from ckptfs.formats.interface import Location, Review
from ckptfs.formats.publication import Publication
from ckptfs.formats.tensorflow import protos, table
from ckptfs.formats.tensorflow.dtypes import dtype_numbered
from ckptfs.formats.tensorflow.filenames import V1_SHARD_SUFFIX, v1_shard_name
from ckptfs.formats.tensorflow.index import extents_of
from ckptfs.formats.tensorflow.named import KeyedCheckpoint
from ckptfs.formats.tensorflow.slices import Extents, assemble, lengths_of, slice_key
from ckptfs.formats.tensorflow.v1.records import Records
from ckptfs.formats.tensorflow.v1.values import slice_tensor
from ckptfs.messages import Message, phrase
from ckptfs.storage import File
from ckptfs.tensors import limits
from ckptfs.tensors.changes import Change
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.paths import Naming, decode
from ckptfs.tensors.tensor import Shape, Tensor

_Listing = protos.declare(
    {
        **protos.SHAPES_AND_SLICES,
        "Variable": ["bytes name = 1", "Shape shape = 2", "int32 type = 3", "repeated Slice slice = 4"],
        "Variables": ["repeated Variable tensor = 1"],
        "Listing": ["Variables meta = 1"],
    }
)["Listing"]


@dataclass
class _Variable:
    dtype: DType
    shape: Shape
    slices: list[tuple[Extents, Tensor | None]] = field(default_factory=list)


class V1Checkpoint(KeyedCheckpoint):
    kind = "TensorFlow V1"

    def __init__(self, location: Location, verify: bool) -> None:
        self.location, self.prefix, self.naming = location, location.name, Naming("/")
        self.metas = self.companions()
        files: list[File] = []
        damage: list[str] = []
        variables: dict[str, _Variable] = {}
        hasher = hashlib.sha256()
        for path in (paths := list(self._paths())):
            try:
                files.append(storage.open_file(path, among=len(paths)))
                hasher.update(_read_shard(files[-1], verify, variables))
            except (NotFound, FormatError) as error:
                if path == location.path(location.anchor):
                    raise
                missing = Message(
                    path, "this shard is missing, and with it the names of its tensors", "Copy or download it"
                )
                damage.append(missing if isinstance(error, NotFound) else str(error))
        self.files = sorted(files, key=lambda file: file.path != location.path(location.anchor))
        self.damage, self.fingerprint = damage, hasher.hexdigest()
        self.tensors = {
            self.naming.path_of(key): assemble(key, variable.dtype, variable.shape, variable.slices)
            for key, variable in sorted(variables.items())
        }

    def _paths(self) -> Iterator[str]:
        anchor = self.location.path(self.location.anchor)
        sharded = V1_SHARD_SUFFIX.fullmatch(anchor, len(self.prefix))
        count = int(sharded[2]) if sharded else 0
        limits.check(f"{anchor}: the number of shards", count, limits.SHARDS)
        yield from dict.fromkeys([*(v1_shard_name(self.prefix, shard, count) for shard in range(count)), anchor])

    def tensorflow_prefix(self) -> str:
        sharded = V1_SHARD_SUFFIX.fullmatch(self.files[0].path, len(self.prefix))
        return f"{self.prefix}-?????-of-{sharded[2]}" if sharded and sharded[1].isdigit() else self.files[0].path

    def unaccounted(self) -> list[str]:
        return [] if self.damage else [message for file in self.files for message in table.unaccounted(file)]

    def review(self, changes: Sequence[Change]) -> Review:
        review = super().review(changes)
        # A copy would lack tensors, and nothing would say so.
        refusals = [*review.refusals, *self.damage]
        return replace(review, refusals=refusals, refusals_in_place=[self._read_only()] if changes else ())

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        if target is None or self.damage:
            raise Refused(self.damage[0] if target else self._read_only())
        return self._export(changes, target, None)

    def _read_only(self) -> str:
        return Message(self.prefix, "the V1 format is only read", phrase("Write a bundle with: `commit --to PATH`"))


def _read_shard(file: File, verify: bool, variables: dict[str, _Variable]) -> bytes:
    """Add the file's slices to `variables`, and return its digest."""
    try:
        records = Records(file, verify)
        _list_slices(file.path, records, variables)
        return records.digest()
    except FormatError as error:
        refuse_placeholder(file)
        raise type(error)(file.path, error, "Copy or download it again") from None


def _list_slices(path: str, records: Records, variables: dict[str, _Variable]) -> None:
    stored = records.find(b"")
    limits.check("the size of its list of tensors", stored.size, limits.INDEX_BYTES)
    listing = protos.parse(_Listing, stored.read(), "its list of tensors")
    if not listing.HasField("meta"):
        raise FormatError("it has no list of tensors", hint="If it is a bundle's index, its name must end in .index")
    limits.check("the number of tensors", len(listing.meta.tensor), limits.TENSORS)
    for listed in listing.meta.tensor:
        key, dtype = decode(listed.name), dtype_numbered(listed.type)
        shape = tuple(dimension.size for dimension in listed.shape.dim)
        limits.check_shape(key, shape, dtype.itemsize)
        variable = variables.setdefault(key, _Variable(dtype, shape))
        if not key or (variable.dtype.name, variable.shape) != (dtype.name, shape):
            raise Corrupt(f"it has a {key or 'nameless tensor'} that does not fit the rest of the checkpoint")
        for extents in map(extents_of, listed.slice):
            lengths, tensor = lengths_of(extents, shape), None
            if len(extents) == len(shape) and all(0 <= a <= b for a, b in zip(lengths, shape, strict=True)):
                tensor = slice_tensor(key, path, dtype, lengths, partial(records.find, slice_key(listed.name, extents)))
            variable.slices.append((extents, tensor))
