"""A SavedModel: a bundle, and a program that repeats its keys, shapes and dtypes and is never edited."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from ckptfs import messages, storage
from ckptfs.errors import CkptfsError, FormatError, NotFound, Refused
from ckptfs.formats.discovery.directory import is_directory, is_file
from ckptfs.formats.interface import Checkpoint, Copies, Location, Review
from ckptfs.formats.publication import Output, Publication
from ckptfs.formats.tensorflow import protos
from ckptfs.formats.tensorflow.farmhash import fingerprint64
from ckptfs.formats.tensorflow.filenames import FINGERPRINT_FILE, SAVED_MODEL_FILES
from ckptfs.formats.tensorflow.named import BundleCheckpoint, keeps_signature
from ckptfs.formats.tensorflow.protos import Message
from ckptfs.storage import Sink, Source
from ckptfs.tensors.changes import Change
from ckptfs.tensors.ranges import Collector, Concatenation, Deferred, Memory
from ckptfs.text import some

_Fingerprint = protos.declare({"Fingerprint": ["uint64 checkpoint_hash = 5"]})["Fingerprint"]
_HASH_TAG = bytes([5 << 3])
_Program = protos.declare(
    {
        "Function": ["repeated int32 bound_inputs = 2"],
        "Entry": ["Function value = 2"],
        "Objects": ["repeated Entry functions = 2"],
        "MetaGraph": ["Objects objects = 7"],
        "Program": ["repeated MetaGraph graphs = 2"],
    }
)["Program"]
_PROGRAM_FILE, _LARGEST_PROGRAM = "saved_model.pb", 256 << 20
_LARGEST_FINGERPRINT = 1 << 16
_ASSET_DIRECTORIES = ("assets", "assets.extra")
_DEEPEST_ASSET = 16


class SavedModel(Checkpoint):
    def __init__(self, variables: BundleCheckpoint) -> None:
        self._variables = variables
        self.kind = variables.kind.replace("bundle", "SavedModel")
        self.location, self.naming, self.tensors = variables.location, variables.naming, variables.tensors
        self.files, self.fingerprint, self.structure = variables.files, variables.fingerprint, variables.structure
        self.damage, self.is_wrecked = variables.damage, variables.is_wrecked

    def review(self, changes: Sequence[Change]) -> Review:
        review = self._variables.review(changes)
        return replace(review, refusals_in_place=self._refusals_in_place(review.changes))

    def _refusals_in_place(self, changes: Sequence[Change]) -> list[str]:
        paths = [change.origin or change.path for change in changes if not keeps_signature(change, self.tensors)]
        if not paths:
            return []
        return [
            messages.Message(
                some(paths),
                "a SavedModel's program fixes the names, shapes and dtypes of its variables, so only their values can "
                "change in place",
                messages.phrase("Write a plain checkpoint with: `commit --to PATH`"),
            )
        ]

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        if target and self._keeps_program(target):
            return self._whole_copy(changes, target)
        if target:
            return self._variables.write(changes, target, compact)
        if refusals := self._refusals_in_place(changes):
            raise Refused(refusals[0])
        publication, stored = self._variables.write(changes, None, compact), self._stored_fingerprint()
        return publication if stored is None else self._with_fingerprint(publication, stored)

    def place_with_program(self, changes: Sequence[Change], directory: str) -> Location | None:
        if self._refusals_in_place(changes):
            return None
        return Location(self.location.format.successor, directory, directory, self.location.anchor)

    def _keeps_program(self, target: Location) -> bool:
        return target.name == target.directory and target.anchor == self.location.anchor

    def _whole_copy(self, changes: Sequence[Change], target: Location) -> Publication:
        publication, stored = self._variables.write(changes, target, True), self._stored_fingerprint()
        if stored is not None:
            publication = self._with_fingerprint(publication, stored, is_copy=True)
        names = [name for name in self.companions() if stored is None or name != FINGERPRINT_FILE]
        files = [Output.of(name, storage.open_file(self.location.path(name), len(names))) for name in names]
        return replace(publication, side_files=files)

    def _with_fingerprint(self, publication: Publication, fingerprint: Message, is_copy: bool = False) -> Publication:
        *shards, index = publication.outputs
        written: list[Source] = []

        def write_index(sink: Sink) -> None:
            index.write(copy := Collector())
            written.append(Concatenation(copy.parts))
            sink.write(written[-1].read())

        def renewed(new_index: Source) -> bytes:
            fingerprint.checkpoint_hash = fingerprint64(new_index.read())
            return bytes(fingerprint.SerializeToString())

        output = Output(FINGERPRINT_FILE, 100, lambda sink: sink.write(renewed(written[-1])))
        if (source := index.source) is not None and is_copy:
            # A hash that is padded to ten bytes gives the file a size before the index has its checksums.
            fingerprint.checkpoint_hash = 0
            start = fingerprint.SerializeToString() + _HASH_TAG

            def padded() -> Source:
                number = fingerprint64((written[-1] if written else source).read())
                return Memory(bytes(number >> 7 * i & 0x7F | (0x80 if i < 9 else 0) for i in range(10)))

            output = Output.of(FINGERPRINT_FILE, start, Deferred(10, padded))
        return replace(publication, outputs=[*shards, replace(index, write=write_index)], after=[output])

    def _stored_fingerprint(self) -> Message | None:
        """None unless there is one that says something about the variables. TensorFlow loads without it."""
        try:
            data = storage.read_small(self.location.path(FINGERPRINT_FILE), _LARGEST_FINGERPRINT)
            fingerprint = protos.parse(_Fingerprint, data, FINGERPRINT_FILE)
        except (NotFound, FormatError):
            return None
        return fingerprint if fingerprint.checkpoint_hash else None

    def key_for(self, path: str) -> str:
        return self._variables.key_for(path)

    def tensorflow_prefix(self) -> str:
        return self._variables.tensorflow_prefix()

    def left_behind(self, target: Location | None) -> list[str]:
        program = [] if target and self._keeps_program(target) else ["the SavedModel's program and assets"]
        return [*program, *self._variables.left_behind(target)]

    def copies(self) -> Sequence[Copies]:
        return self._variables.copies()

    def unused_by_program(self) -> Sequence[str]:
        return self._unused

    @cached_property
    def _unused(self) -> list[str]:
        """Each function lists the objects that it reads, by their numbers in the object graph."""
        from ckptfs.formats.tensorflow.objects.checkpoint import ObjectCheckpoint

        if not isinstance(self._variables, ObjectCheckpoint):
            return []
        try:
            data = storage.read_small(self.location.path(_PROGRAM_FILE), _LARGEST_PROGRAM)
            graphs = protos.parse(_Program, data, _PROGRAM_FILE).graphs
        except CkptfsError:
            return []
        used = {node for graph in graphs for entry in graph.objects.functions for node in entry.value.bound_inputs}
        return [path for node, path in self._variables.weights_by_node().items() if used and node not in used]

    def dead_bytes(self) -> int:
        return self._variables.dead_bytes()

    def unaccounted(self) -> list[str]:
        return self._variables.unaccounted()

    def findings(self) -> list[str]:
        found, stored = self._variables.findings(), self._stored_fingerprint()
        if stored is not None and stored.checkpoint_hash != fingerprint64(self.files[0].read()):
            found.append(f"{FINGERPRINT_FILE}: describes other variables than these. The next commit renews it")
        return found

    def companions(self) -> list[str]:
        return [file for name in (*SAVED_MODEL_FILES, *_ASSET_DIRECTORIES) for file in self._files_at(name)]

    def _files_at(self, name: str) -> Iterator[str]:
        path = self.location.path(name)
        if is_file(path):
            yield name
        elif is_directory(path) and name.count("/") < _DEEPEST_ASSET:
            for member in sorted(storage.list_directory(path)):
                yield from self._files_at(posixpath.join(name, member))
