"""A GGUF model in one file or several parts: the type that each tensor is written in, and which files are rewritten."""

import copy
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from ckptfs import storage
from ckptfs.errors import Corrupt, FormatError, NotFound, Refused
from ckptfs.formats import keyed
from ckptfs.formats.gguf import llama_cpp, pairs
from ckptfs.formats.gguf.file import (
    ALIGNMENT,
    CODES,
    PADDING,
    PART_COUNT,
    PART_NUMBER,
    SPLIT_KEYS,
    TENSOR_COUNT,
    GgufFile,
    Record,
    file_output,
)
from ckptfs.formats.gguf.filenames import parts_named_like
from ckptfs.formats.gguf.pairs import Pairs
from ckptfs.formats.interface import Checkpoint, Location, Review
from ckptfs.formats.metadata import REMOVED, keys_of, path_of
from ckptfs.formats.publication import Output, Publication
from ckptfs.messages import Message, phrase
from ckptfs.tensors import limits
from ckptfs.tensors.changes import Change
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.paths import Naming, encode
from ckptfs.tensors.quantized import BLOCK_TYPES, FLOAT32, packed
from ckptfs.tensors.ranges import Unreadable
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, some


class GgufCheckpoint(Checkpoint):
    can_quantize = True
    knows_its_parts = True

    def __init__(self, location: Location, raw: bool) -> None:
        self.location, self._parts = location, _open_parts(location)
        self.files = [part.file for part in self._parts]
        # The model's metadata, with any changes.
        self._pairs = self._parts[0].pairs
        self._records: dict[str, Record] = {}
        for part in self._parts:
            for record in part.records:
                if record.key in self._records:
                    raise Corrupt(part.file.path, f"has a second tensor called {record.key}")
                self._records[record.key] = record
        self._by_key = {key: record.tensor() for key, record in self._records.items()}
        self.naming = Naming("/") if raw else Naming.for_dotted(self._by_key)
        self.tensors = dict(zip(self.naming.paths_of(self._by_key), self._by_key.values(), strict=True))
        self.kind = "GGUF, split" if self._parts[1:] else "GGUF"
        self.damage = [part.damage for part in self._parts if part.damage]
        self.is_wrecked = len(self.damage) == len(self._parts)
        # The format has no checksums, so only a file's version tells that its values are the same.
        versions = [(part.file.version, part.digest) for part in self._parts]
        self.fingerprint = hashlib.sha256(ascii(versions).encode()).hexdigest()

    @cached_property
    def _metadata(self) -> dict[str, Any]:
        stored = self._parts[0].pairs
        return {path_of([key]): pairs.decoded(value) for key, value in stored.items() if key not in SPLIT_KEYS}

    def metadata(self) -> Mapping[str, Any]:
        return self._metadata

    def with_metadata(self, changes: Mapping[str, Any]) -> Checkpoint:
        changed = copy.copy(self)
        changed._pairs = values = dict(self._pairs)
        for path, value in changes.items():
            if "/" in path:
                raise Refused(path, "GGUF metadata has no scopes", "Its keys have dots, as in general.name")
            if (key := keys_of(path)[0]) in (ALIGNMENT, PADDING, *SPLIT_KEYS):
                raise Refused(key, "describes how the files are laid out, and cannot be edited")
            if not 0 < len(encode(key)) < limits.KEY_BYTES:
                raise Refused(path[:40], "this key is empty or too long")
            if value is REMOVED:
                values.pop(key, None)
            else:
                values[key] = pairs.encoded(key, value, values.get(key))
        return changed

    def why_not_dtype(self, path: str, dtype: DType) -> str | None:
        return llama_cpp.why_float32(self._pairs, self._records[keyed.key_at(self, path)])

    def review(self, changes: Sequence[Change]) -> Review:
        refusals, rounded = [], dict[str, str]()
        for change in changes:
            try:
                if change.value and not keyed.is_own(self._by_key, change.value):
                    self._record(change.path, change.value, name := self._type_to_make(change))
                    rounded |= {change.path: name} if name else {}
            except Refused as error:
                refusals.append(Message(error))
        if refusals:
            return Review(changes, refusals=refusals)
        layout = self._layout(changes)
        old = llama_cpp.Model(self._parts[0].pairs, self._records)
        new = llama_cpp.Model(self._pairs, {record.key: record for records in layout for record in records})
        warnings = [
            f"{some(path for path in rounded if rounded[path] == name)}: new values are rounded to {name} by commit"
            for name in dict.fromkeys(rounded.values())
        ]
        lost = [
            f"{part.damage}, or replace or remove its lost tensors: it must be rewritten"
            for part, records in zip(self._parts, layout, strict=True)
            if any(isinstance(record.stored, Unreadable) for record in records)
        ]
        return Review(changes, [*warnings, *llama_cpp.warnings(old, new)], llama_cpp.refusals(old, new), lost)

    def _type_to_make(self, change: Change) -> str | None:
        """The quantized type that a tensor had, if it has got plain float32 values and no other type."""
        value, source = change.value, change.moved_from or change.origin
        if source is None or value is None or value.dtype is not FLOAT32 or value.packing:
            return None
        return None if keyed.is_own(self._by_key, value) else self.tensors[source].quantization

    def _record(self, path: str, value: Tensor, type_to_make: str | None) -> Record:
        key = keyed.key_at(self, path)
        if value.key is not None and keyed.is_own(self._by_key, value):
            return Record(key, *self._records[value.key][1:])
        if value.dtype not in CODES:
            raise Refused(Message(path, keyed.lacks_dtype("GGUF", value)))
        packing = value.packing
        name = packing.name if packing else type_to_make
        if name is None:
            return Record(key, value.shape, CODES[value.dtype], value.data)
        kind = BLOCK_TYPES[name]
        if not kind.fits(value.shape):
            cause = f"is stored as {name}, whose rows must be a multiple of {kind.values} long"
            raise Refused(path, cause, phrase("Give it float16 or float32 with: `cast`"))
        if not (packing or kind.can_be_made):
            cause = f"is stored as {name}, which only llama.cpp can make from new values"
            raise Refused(path, cause, phrase("Choose Q8_0, float16 or float32 for it with: `cast`"))
        return Record(key, value.shape, kind.code, (packing or packed(value, name, path)).data)

    def _layout(self, changes: Sequence[Change]) -> list[list[Record]]:
        """What each part is to hold. A tensor stays in its part, and new ones go to the last."""
        by_origin, stored = {change.origin: change for change in changes}, iter(self.tensors.items())
        layout: list[list[Record]] = []
        for part in self._parts:
            layout.append(records := [])
            for record, (path, tensor) in zip(part.records, stored, strict=False):
                if (change := by_origin.get(path)) is None:
                    records.append(record)
                elif change.value is tensor and change.op == "renamed":
                    records.append(Record(self.key_for(change.path), record.shape, record.code, record.stored))
                elif change.value:
                    records.append(self._record(change.path, change.value, self._type_to_make(change)))
        added = (change for change in changes if change.origin is None)
        layout[-1] += [self._record(c.path, c.value, self._type_to_make(c)) for c in added if c.value]
        return layout

    def merged(self, name: str, changes: Sequence[Change], compact: bool = False) -> Output:
        """The whole model as one file."""
        records, values = [record for part in self._layout(changes) for record in part], dict(self._pairs)
        if self._parts[1:]:
            stored = self._parts[0].pairs
            later = {key: value for part in self._parts[1:] for key, value in part.pairs.items() if key not in stored}
            values = {key: value for key, value in (values | later | values).items() if key not in SPLIT_KEYS}
        elif TENSOR_COUNT in values:
            values[TENSOR_COUNT] = pairs.number(pairs.INT32, len(records))
        return file_output(name, self._parts[0].version, values, records, compact, self._parts)

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        location, method = target or self.location, "written" if target else "rewritten"
        names = parts_named_like(location.anchor) if target or self._parts[1:] else [location.anchor]
        compact = compact and not target  # every copy is asked to be, and should still share blocks
        if len(names) == 1:
            return Publication(method, [self.merged(location.anchor, changes, compact)])
        outputs = list(self._part_outputs(names, changes, compact, only_changed=not (target or compact)))
        if len(outputs) == 1:
            return Publication(method, outputs, commit_point=None if outputs[0].name == names[0] else outputs[0].name)
        if storage.is_remote(location.name) or not storage.stat(location.name):
            return Publication(method, outputs[::-1])
        # Parts are found by their names, so no rename can switch several. But the whole model loads under the first
        # one's name, and stands in while the others are replaced.
        return Publication(method, [self.merged(location.anchor, changes)], after=outputs[::-1])

    def patch(self, changes: Sequence[Change]) -> Publication:
        from ckptfs.formats.gguf.patch import file_patch

        names = parts_named_like(self.location.anchor) if self._parts[1:] else [self.location.anchor]
        patches = []
        for name, part, records in zip(names, self._parts, self._layout(changes), strict=True):
            values = self._pairs if name == names[0] else part.pairs
            if (values, records) != (part.pairs, part.records):
                if part.damage:
                    raise Refused(part.damage)
                patches.append(file_patch(name, part, values, records))
        return Publication("patched", [], patches=patches)

    def _part_outputs(
        self, names: Sequence[str], changes: Sequence[Change], compact: bool, only_changed: bool
    ) -> Iterator[Output]:
        """Unless just one other part changes, the first is among them."""
        layout = self._layout(changes)
        records = [record for part in layout for record in part]
        values: list[Pairs] = [self._pairs, *(part.pairs for part in self._parts[1:])]
        if len(names) != len(layout):
            layout, values = _dealt(records, len(names)), [self._pairs, *({} for _ in names[1:])]
        for number, own in enumerate(values):
            values[number] = own | {
                PART_NUMBER: pairs.number(pairs.UINT16, number),
                PART_COUNT: pairs.number(pairs.UINT16, len(names)),
                TENSOR_COUNT: pairs.number(pairs.INT32, len(records)),
            }
        numbers = list(range(len(names)))
        if only_changed:
            numbers = [n for n, part in enumerate(self._parts) if (part.pairs, part.records) != (values[n], layout[n])]
        for number in numbers if len(numbers) == 1 else sorted({0, *numbers}):
            yield file_output(
                names[number], self._parts[0].version, values[number], layout[number], compact, self._parts
            )

    def left_behind(self, target: Location | None) -> list[str]:
        keys = [key for key in self._pairs if key not in SPLIT_KEYS]
        if target:
            return []
        is_quantized = any(tensor.quantization for tensor in self.tensors.values())
        return [
            *([f"the metadata ({some(keys)})"] if keys else []),
            *(["the quantization: those tensors become float32"] if is_quantized else []),
        ]

    def unaccounted(self) -> list[str]:
        found = [what for part in self._parts for what in part.unaccounted]
        first = self._parts[0]
        if self._parts[1:] and TENSOR_COUNT in first.pairs and first.integer(TENSOR_COUNT) != len(self._records):
            stated = counted(first.integer(TENSOR_COUNT), "tensor")
            found.append(Message(first.file.path, f"says that its parts have {stated}, not {len(self._records):,}"))
        return found

    def findings(self) -> list[str]:
        return list(llama_cpp.Model(self._pairs, self._records).contradictions().values())


def _open_parts(location: Location) -> list[GgufFile]:
    parts = [first := GgufFile(storage.open_file(location.name))]
    count, names = first.integer(PART_COUNT), parts_named_like(location.anchor)
    if count <= 1:
        return parts
    if first.integer(PART_NUMBER) or len(names) != count or names[0] != location.anchor:
        raise FormatError(
            location.name,
            f"is only part {first.integer(PART_NUMBER) + 1:,} of a model that is split into {count:,}",
            f"Put all the parts side by side, named as in model-00001-of-{count:05}.gguf",
        )
    for number, path in enumerate(map(location.path, names[1:]), 1):
        try:
            parts.append(part := GgufFile(storage.open_file(path, among=count)))
        except NotFound:
            raise Corrupt(path, "this part of the model is missing", "Copy or download it") from None
        if (part.integer(PART_NUMBER), part.integer(PART_COUNT)) != (number, count):
            raise Corrupt(path, f"is not part {number + 1:,} of {count:,}", "Copy or download it again")
    return parts


def _dealt(records: Sequence[Record], count: int) -> list[list[Record]]:
    """In order, into `count` parts of about one size."""
    parts: list[list[Record]] = [[] for _ in range(count)]
    total, before = sum(record.stored.size for record in records) + 1, 0
    for record in records:
        parts[before * count // total].append(record)
        before += record.stored.size
    return parts
