"""A checkpoint's tree as it is on disk."""

import stat
from collections.abc import Mapping
from functools import cached_property

from ckptfs import storage
from ckptfs.formats.interface import Checkpoint
from ckptfs.stage.tree import Tree
from ckptfs.tensors import npy
from ckptfs.tensors.paths import SUFFIX
from ckptfs.tensors.tensor import Tensor
from ckptfs.vfs.interface import (
    DIRECTORY,
    READ_ONLY,
    Attributes,
    Filesystem,
    FixedHandle,
    Handle,
    describing,
    no_such_file,
    tensor_reads,
    wants_to_write,
)


def listing_of(tree: Tree, directory: str) -> dict[str, int]:
    if not tree.is_directory(directory):
        raise no_such_file(directory)
    return {
        child: stat.S_IFDIR if is_directory else stat.S_IFREG
        for child, is_directory in tree.children(directory).items()
    }


class StoredTree(Filesystem):
    def __init__(self, checkpoint: Checkpoint, raw: bool = False) -> None:
        self.checkpoint, self._raw = checkpoint, raw
        self._mtime_ns = checkpoint.files[0].mtime_ns

    @cached_property
    def _tree(self) -> Tree:
        return Tree(path + SUFFIX for path in self.checkpoint.tensors)

    def attributes(self, name: str) -> Attributes:
        if self._tree.is_directory(name):
            return Attributes(DIRECTORY, 0, self._mtime_ns)
        return Attributes(READ_ONLY, npy.view(self._tensor(name), self._raw).size, self._mtime_ns)

    def listing(self, name: str) -> Mapping[str, int]:
        return listing_of(self._tree, name)

    def open(self, name: str, flags: int) -> Handle:
        if wants_to_write(flags):
            raise self.read_only(name)
        file = npy.view(self._tensor(name), self._raw)
        handle = FixedHandle(file, self.attributes(name))
        handle.reads = tensor_reads(file.size, storage.is_remote(self.checkpoint.files[0].path))
        return handle

    def extended_attributes(self, name: str) -> Mapping[str, str]:
        if self._tree.is_directory(name):
            return {}
        tensor = self._tensor(name)
        return describing(tensor, tensor.key or self.checkpoint.key_for(name[: -len(SUFFIX)]))

    def _tensor(self, name: str) -> Tensor:
        tensor = self.checkpoint.tensors.get(name[: -len(SUFFIX)]) if name.endswith(SUFFIX) else None
        if tensor is None:
            raise no_such_file(name)
        return tensor
