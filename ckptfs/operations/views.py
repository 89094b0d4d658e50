"""What a view holds: the files that `commit --to DIR/` or `convert` would write, as sources where that is possible."""

import os
import posixpath
import tempfile
import threading
from collections.abc import Sequence

from ckptfs import storage
from ckptfs.commit.publish import check_space
from ckptfs.errors import StorageError
from ckptfs.formats.discovery.interface import DiscoverableFormat, Save
from ckptfs.formats.discovery.side_files import PIPELINE_INDEX, model_name
from ckptfs.formats.interface import Location
from ckptfs.formats.publication import Output
from ckptfs.messages import phrase
from ckptfs.operations.commit import CommitOptions, plan_copy
from ckptfs.operations.view_formats import VIEW_FORMATS
from ckptfs.storage import File, Source, disk
from ckptfs.workspace import Workspace


class ViewFiles:
    """The files of a workspace's model as it now is. Nothing that is later done to the workspace changes them."""

    def __init__(self, fork: Workspace, format_name: str | None, home: str) -> None:
        """`format_name` None is the checkpoint's own. `home` is for files that have to be written.

        Raises what `commit --to` would.
        """
        self._directory = os.path.join(home, "view")
        os.makedirs(self._directory, exist_ok=True)
        options = CommitOptions(to=self._directory + "/", format_name=format_name, flat=format_name is not None)
        copy = plan_copy(fork, self._directory + "/", options, _file_name(fork.location, format_name))
        publication = copy.describe()
        side_files = [*publication.side_files, *(() if copy.has_program else _state_file(copy.target))]
        self.outputs = {output.name: output for output in (*publication.final_outputs(), *side_files)}
        # The file that a loader of the weights opens first, and all that hold or list weights.
        self.anchor = copy.target.anchor
        self.weights = {output.name for output in publication.outputs}
        self.is_remote = storage.is_remote(fork.location.name)
        self._written: dict[str, File] = {}
        self._lock = threading.Lock()

    def is_ready(self, name: str) -> bool:
        """Whether `source` has nothing to write, and `size` is exact."""
        return self.outputs[name].source is not None or name in self._written

    def size(self, name: str) -> int:
        return self.source(name).size if self.is_ready(name) else self.outputs[name].size

    def source(self, name: str) -> Source:
        if (source := self.outputs[name].source) is not None:
            return source
        if name not in self._written:
            with self._lock:
                self._write_up_to(name)
        return self._written[name]

    def _write_up_to(self, name: str) -> None:
        """In order, since an index may use what was found while its shards were written."""
        for output in self.outputs.values():
            if name in self._written:
                return
            if not self.is_ready(output.name):
                self._written[output.name] = _written(output, self._directory)


def _written(output: Output, directory: str) -> File:
    """The file has no name, so its space is free once it is dropped, or if this process is killed."""
    check_space(directory, output.size, phrase("write it to another disk with: `commit --to PATH`"))
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            output.write(sink := disk.FileSink(file.fileno()))
            sink.flush()
            return storage.open_file(f"/proc/self/fd/{file.fileno()}")
    except OSError as error:
        raise StorageError.of(error, directory, f"Making {output.name} for a view failed") from None


def _file_name(source: Location, format_name: str | None) -> str | None:
    """None where loaders look for other names: in a pipeline, its components and adapters."""
    name = model_name(source.anchor)
    has_own_name = source.anchor == PIPELINE_INDEX or (name and name.stem.startswith(("adapter", "diffusion")))
    return None if format_name is None or (has_own_name and format_name != "tensorflow") else VIEW_FORMATS[format_name]


def _state_file(target: Location) -> Sequence[Output]:
    """TensorFlow's `checkpoint`."""
    owner = target.format
    if not (isinstance(owner, DiscoverableFormat) and owner.state_name):
        return []
    save = Save(owner, posixpath.basename(target.name), (target.anchor,))
    return [Output.of(owner.state_name, owner.new_state([save]))]
