"""What a format provides for reading and writing. Nothing above this package asks which format it has."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptfs import storage
from ckptfs.errors import Refused
from ckptfs.formats.publication import Detour, Publication
from ckptfs.formats.roles import Structure
from ckptfs.messages import phrase
from ckptfs.storage import File, Source
from ckptfs.tensors.changes import Change
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.paths import Naming
from ckptfs.tensors.tensor import Tensor

# Each tensor under its unescaped components, which every format joins in its own way.
Contents = Mapping[tuple[str, ...], Tensor]


@dataclass(frozen=True)
class Location:
    """Where one checkpoint is, or is to be written."""

    format: "Format"
    # Absolute. It identifies the checkpoint, and locating it gives this Location again.
    name: str
    # Every file of the checkpoint is in or under this directory.
    directory: str
    # The file that a loader opens first, relative to `directory`. Renaming onto it is the commit point.
    anchor: str
    # The directory of steps that the user named, if this checkpoint was picked from it.
    picked_from: str | None = field(default=None, compare=False)
    # Anything surprising about that choice.
    remark: str | None = field(default=None, compare=False)

    def path(self, name: str) -> str:
        return posixpath.join(self.directory, name)

    @property
    def name_in_run(self) -> str:
        """Such as `ckpt-500` or `checkpoint-500/model.safetensors`."""
        run = f"{self.picked_from}/"
        return self.name.removeprefix(run) if self.name.startswith(run) else posixpath.basename(self.name)


class Options(NamedTuple):
    verify: bool = True
    # Literal keys, with no upkeep of an object graph.
    raw: bool = False
    # The tensors as ckptfs first listed them, for edits that were staged then. In a PyTorch file that is without NumPy
    # arrays, and with a DTensor or an old Parameter as a directory.
    first_listing: bool = False


@dataclass(frozen=True)
class Review:
    """What a format makes of a set of changes."""

    # Those given, and those that must follow from them.
    changes: Sequence[Change]
    warnings: Sequence[str] = ()
    # Why they cannot be written at all. Each names a tensor and the way out.
    refusals: Sequence[str] = ()
    # Why they can only be written as a new checkpoint.
    refusals_in_place: Sequence[str] = ()


class Copies(NamedTuple):
    """Tensors that each hold the same weight of the model."""

    paths: Sequence[str]
    # False where the file leaves open whether they are one weight.
    is_certain: bool = True


class Checkpoint(ABC):
    """One checkpoint as it was when opened. Opening reads only its index; its files close when it is dropped."""

    location: Location
    # For people, such as "TensorFlow bundle, object-based".
    kind: str
    naming: Naming
    # By path, in stored order.
    tensors: Mapping[str, Tensor]
    # The files that were opened, the anchor first.
    files: Sequence[File]
    # Equal in two processes only if they see the same tensors. Staged edits are tied to it.
    fingerprint: str
    # What is known to be missing or cut short, each with its cure.
    damage: Sequence[str] = ()
    # Whether no file of data is whole.
    is_wrecked: bool = False
    # Whether its files say that their tensors are slices of larger ones, the rest of which is elsewhere.
    has_slices: bool = False
    structure = Structure()
    # Whether its metadata can only be text. Any other value is then stored as its JSON.
    metadata_is_text = False
    # Whether it stores a tensor that has a `packing` in those blocks.
    can_quantize = False
    # Whether its contents say if it has other files, so that a name like a shard's means nothing.
    knows_its_parts = False
    # Whether numbered optimizer state goes with a removed weight. It is for a format whose loader fails on a missing
    # weight, so that the program cannot have kept the parameter.
    renumbers_state = False

    @abstractmethod
    def review(self, changes: Sequence[Change]) -> Review:
        """Pure: it reads no tensor data and writes nothing."""

    @abstractmethod
    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        """Apply a review's changes in place, or into `target`, keeping all that is not a tensor.

        `target` is of the format `location.format.successor`, and may exist already.
        """

    def write_sharded(self, changes: Sequence[Change], target: Location, max_shard_size: int) -> Publication:
        """As `write`, but split afresh. For a format that `can_shard`."""
        raise NotImplementedError

    def patch(self, changes: Sequence[Change]) -> Publication:
        """As `write` in place, but with `patches`. No change adds or deletes. Raises Refused where it cannot."""
        raise Refused(
            self.location.name,
            phrase("`--patch` is for safetensors and GGUF, and this format is {}", self.kind),
            phrase("Commit without `--patch`"),
        )

    def is_current(self) -> bool:
        """Whether its files are still those that were opened."""
        return all(file.is_current() for file in self.files)

    def key_for(self, path: str) -> str:
        """The key that a tensor would have if it were put at `path`."""
        return self.naming.key_of(path)

    def needs_first_listing(self, fingerprint: str) -> bool:
        """Whether edits that were staged on `fingerprint` need it opened again with `Options.first_listing`."""
        return False

    def former_paths(self) -> Mapping[str, str]:
        """From the path that a tensor had in the first listing to its path, where the two differ."""
        return {}

    def flat_form(self) -> "Checkpoint | None":
        """The same tensors, with a `write` that gives what `convert` promises, if this one's does not."""
        return None

    def why_not_dtype(self, path: str, dtype: DType) -> str | None:
        """Why one of its tensors cannot have a dtype that others can. A cast of many leaves that one out."""
        return None

    def partial_tensors(self) -> list[str]:
        """The paths of the tensors that say they are one rank's part of a larger one."""
        return []

    def left_behind(self, target: Location | None) -> list[str]:
        """For people: what it holds besides tensors that `write` leaves out of `target`. With None, all of that."""
        return []

    def has_extra_state(self) -> bool:
        """Whether values besides tensors follow a layer even into the place of one with equal tensors."""
        return False

    def extra_state(self, changes: Sequence[Change]) -> Mapping[str, object]:
        """By path, what layers would have besides tensors after a review's changes. Values are only to compare."""
        return {}

    def place_with_program(self, changes: Sequence[Change], directory: str) -> Location | None:
        """A target that is all of `directory`, to which `write` takes its stored program too.

        None if it has no program, or if that would not run after a review's changes.
        """
        return None

    def tensorflow_prefix(self) -> str | None:
        """What TensorFlow's own reader opens it by, if that can."""
        return None

    def companions(self) -> list[str]:
        """Files that belong to the checkpoint but hold no tensors, relative to its directory."""
        return []

    def metadata(self) -> Mapping[str, Any]:
        """The values in its own files that are not tensors, by path. `formats/metadata.py` says what those can be."""
        return {}

    def with_metadata(self, changes: Mapping[str, Any]) -> "Checkpoint":
        """A copy with the same `tensors`, whose `review` and `write` include these values, even if no tensor changes.

        A path is one that `metadata` gives, or a new one. REMOVED deletes. Raises Refused for what it cannot hold.
        """
        raise Refused(next(iter(changes)), f"this format ({self.kind}) has no metadata that can be changed")

    def members(self) -> Mapping[str, Source]:
        """The side files that are inside its own file, by name. If there are any, it has none beside it."""
        return {}

    def with_members(self, changes: Mapping[str, Source | None]) -> "Checkpoint":
        """As `with_metadata`, for the new bytes of members. None removes one."""
        raise NotImplementedError

    def copies(self) -> Sequence[Copies]:
        """The weights that it stores more than once. It may read values to tell."""
        return ()

    def unused_by_program(self) -> Sequence[str]:
        """The paths of weights that its stored program never reads."""
        return ()

    def graphs(self) -> list[str]:
        """Those of `companions` that restore its tensors by key, such as a `.meta`."""
        return []

    def stale_graphs(self, changes: Sequence[Change]) -> list[str]:
        """Those of `graphs` that a review's changes would keep from restoring."""
        return []

    def updated_graph(self, changes: Sequence[Change]) -> tuple[str, bytes | None, list[str]]:
        """The name of its graph, new bytes if it needs any to restore after a review's changes, and warnings."""
        raise Refused(self.location.name, "has no .meta file to update")

    def dead_bytes(self) -> int:
        return 0

    def unaccounted(self) -> list[str]:
        """What its files hold that it neither shows nor would write again. Each names a file, and has no advice.

        While there is any, it is not rewritten. Padding, and space that the format itself calls free, do not count.
        """
        return []

    def findings(self) -> list[str]:
        """Inconsistencies of structure, and stray files."""
        return []


class Format(ABC):
    # As given to --format.
    name: str
    # Of an output path, to choose this format.
    extensions: tuple[str, ...] = ()
    # Whether `target` and `create` heed `max_shard_size`.
    can_shard = False
    # Whether the path that `target` is given names a directory, and so may end in a slash.
    is_directory = False
    # Whether a server loads it from directories that are named by a bare version number, as TensorFlow Serving does.
    has_numbered_versions = False
    # Whether Lightning saves in it, and so may have put its callbacks' scores among the tensors.
    is_saved_by_lightning = False

    @property
    def successor(self) -> "Format":
        """What `--to` writes when nothing else is asked for."""
        return self

    @property
    def commits_in_place(self) -> bool:
        return self.successor is self

    @abstractmethod
    def locate(self, path: str) -> Location | None:
        """The checkpoint that an absolute `path` names, judged by content; None if it is not of this format."""

    @abstractmethod
    def open(self, location: Location, options: Options) -> Checkpoint: ...

    def target(self, path: str, max_shard_size: int | None = None) -> Location:
        """Where a new checkpoint goes when the user names the absolute `path`."""
        return Location(self, path, *posixpath.split(path))

    def create(self, target: Location, contents: Contents, max_shard_size: int | None = None) -> Publication:
        """A checkpoint from nothing but tensors. Raises Refused, naming the tensor, for what it cannot hold."""
        raise Refused(target.name, f"a {self.name} checkpoint can be made only from another of its kind")

    def occupants(self, target: Location) -> list[str]:
        """The files that a new checkpoint at `target` would take the place of, relative to its directory."""
        return [target.anchor] if storage.stat(target.path(target.anchor)) else []

    def owns(self, location: Location, name: str) -> bool:
        """Whether a commit to `location` may replace or delete the file `name`. Recovery touches no other."""
        return name == location.anchor

    def detour(self, anchor: File, target: Location, shards: Sequence[str]) -> Detour:
        """For putting a copy of the checkpoint that has this `anchor` at `target`, where `shards` are written anew."""
        raise Refused(target.name, f"the files of a {self.name} checkpoint cannot be replaced at one stroke")
