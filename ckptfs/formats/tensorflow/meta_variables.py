"""The variables that a `.meta` restores, as a checkpoint that `fit` can compare with."""

import posixpath
from collections.abc import Sequence
from contextlib import suppress

from ckptfs.errors import CkptfsError, Refused
from ckptfs.formats.discovery.directory import is_file
from ckptfs.formats.interface import Checkpoint, Format, Location, Options, Review
from ckptfs.formats.publication import Publication
from ckptfs.formats.roles import Role, Structure
from ckptfs.formats.tensorflow.bundle import Bundle
from ckptfs.formats.tensorflow.filenames import META_SUFFIX
from ckptfs.formats.tensorflow.format import FORMAT
from ckptfs.formats.tensorflow.meta_graph import MetaGraph
from ckptfs.formats.tensorflow.slices import unreadable
from ckptfs.messages import phrase
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import Naming
from ckptfs.tensors.tensor import Tensor


class GraphFormat(Format):
    """Not in the registry: to every other command, a `.meta` means the checkpoint beside it."""

    name = "TensorFlow graph"

    @property
    def successor(self) -> Format:
        return FORMAT

    def locate(self, path: str) -> Location | None:
        """None too where an object-based bundle is beside it, whose tree is not that of the saver's keys."""
        if not (path.endswith(META_SUFFIX) and is_file(path)):
            return None
        with suppress(CkptfsError):
            if Bundle(path.removesuffix(META_SUFFIX)).has_graph:
                return None
        return Location(self, path, *posixpath.split(path))

    def open(self, location: Location, options: Options) -> Checkpoint:
        return _GraphVariables(location, options)


class _AnyShape(Structure):
    def __init__(self, paths: set[str]) -> None:
        self._paths = paths

    def role(self, path: str) -> Role | None:
        return "other" if path in self._paths else None


class _GraphVariables(Checkpoint):
    """A variable has a value only if the checkpoint beside the graph has one that fits."""

    kind = "TensorFlow graph"

    def __init__(self, location: Location, options: Options) -> None:
        self.location, self.naming, self.files, self.fingerprint = location, Naming("/"), [], location.name
        wanted, tensors = MetaGraph(location.name).wanted, {}
        try:
            beside = FORMAT.locate(location.name)
            stored = {t.key: t for t in beside.format.open(beside, options).tensors.values()} if beside else {}
        except CkptfsError:
            stored = {}
        for key, variable in wanted.items():
            tensor, shape = stored.get(key), variable.shape or ()
            if tensor is None or not variable.fits(tensor):
                way_out = phrase("For `--init`, name a checkpoint that the graph saved")
                error = Refused(key, f"{location.name} gives its shape, but no value", way_out)
                tensor = Tensor(variable.dtype, shape, unreadable(variable.dtype, shape, error), key)
            tensors[self.naming.path_of(key)] = tensor
        self.tensors = tensors
        self.structure = _AnyShape({self.naming.path_of(key) for key in wanted if wanted[key].shape is None})

    def review(self, changes: Sequence[Change]) -> Review:
        return Review(changes, refusals=[f"{self.location.name}: is only read"])

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        raise Refused(self.location.name, "is only read")
