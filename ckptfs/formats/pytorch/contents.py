"""A saved file's tensors by path, and the names of its other values."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ckptfs.formats.pytorch.nodes import Call, Dict, Document, Value, is_plain_tensor
from ckptfs.formats.pytorch.rebuild import interpret, layers
from ckptfs.formats.pytorch.storages import Storage, pickled
from ckptfs.formats.pytorch.styles import body
from ckptfs.formats.pytorch.tree import LONE, Branch, Leaf, Tree, entries, label_of, lineage
from ckptfs.formats.pytorch.views import View
from ckptfs.formats.zip.member import Member
from ckptfs.storage import Source
from ckptfs.tensors import limits
from ckptfs.tensors.changes import Change
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.ranges import Concatenation
from ckptfs.tensors.tensor import Shape, Tensor
from ckptfs.text import some

# Of the pickle of one opaque tensor, not counting long strings.
_LARGEST_DESCRIPTION = 1 << 18


@dataclass(frozen=True)
class Packing:
    """How a zip file is laid out, and what it holds besides the pickle and the storages."""

    root: str = "archive"
    alignment: int = 64
    is_big_endian: bool = False
    # By name under the root. None for a new file.
    records: dict[str, Member] | None = None
    comment: bytes = b""


@dataclass(frozen=True)
class Saved:
    """A file of either format, read but not yet understood."""

    document: Document
    storages: list[Storage]
    fingerprint: str
    packing: Packing = field(default_factory=Packing)
    # Says what the file holds besides these. That takes more reading, so it waits until it is called.
    unaccounted: Callable[[], list[str]] = list


class Contents:
    def __init__(
        self, document: Document, raw: bool, first_listing: bool, tensors: Mapping[str, Tensor] | None = None
    ) -> None:
        """`tensors` are the document's, if they have been made already."""
        self.tree = Tree(document, raw, first_listing)
        if tensors:  # which spares a second copy of every path
            self.tree.leaves = {path: self.tree.leaves[path] for path in tensors}
        self._described = 0
        self._opaque_storages: dict[str, list[Storage]] = {}
        opaque = {}
        # For each leaf: its storage, and its view or that of another which differs only in that. None if it is opaque.
        self._storages: list[Storage | None] = []
        self._likes: list[View | None] = []
        # By id. A NumPy array that is shown twice has one storage.
        interpreted: dict[int, View | tuple[DType, Shape]] = {}
        sound: set[tuple[int, ...]] = set()
        # By form, the first tensor that is all of its storage. The others of that form need no interpreting.
        wholes: dict[tuple[int, ...] | None, View] = {}
        for path, leaf in self.tree.leaves.items():
            if view := wholes.get(form := _form_of(leaf.value)):
                storage = leaf.value.operands[1][0]
            else:
                found = interpreted.get(id(leaf.value)) or interpret(leaf.value, path, sound)
                if not (isinstance(found, View) and isinstance(found.storage.origin, Member)):
                    interpreted[id(leaf.value)] = found
                if isinstance(found, View):
                    view, storage = found, found.storage
                    if form and view.is_whole_storage:
                        wholes[form] = view
                else:
                    description, self._opaque_storages[path] = self._describe(leaf.value)
                    opaque[path], storage = (found, description), None
            if storage:
                storage.users = path
            self._likes.append(view)
            self._storages.append(storage)
        # Whether any storage has several tensors.
        self.shares_storages = len(set(filter(None, self._storages))) < len(self._storages) - len(opaque)
        for storage, paths in self.users.items() if self.shares_storages or opaque else ():
            storage.users = some(paths)
        self.tensors = tensors or dict(zip(self.tree.leaves, self._tensors(opaque), strict=True))

    def _tensors(self, opaque: Mapping[str, tuple[tuple[DType, Shape], Source]]) -> Iterator[Tensor]:
        """`opaque` has the type, shape and description of those that have no view."""
        for (path, leaf), view, storage in zip(self.tree.leaves.items(), self._likes, self._storages, strict=True):
            if view and storage:
                data = view.values(path) if view.storage is storage else storage.data()
                yield Tensor(view.dtype, view.shape, data, leaf.key)
            else:
                (dtype, shape), description = opaque[path]
                data = Concatenation([description, *(storage.data() for storage in self._opaque_storages[path])])
                yield Tensor(dtype, shape, data, leaf.key)

    @cached_property
    def views(self) -> dict[str, View]:
        """Opaque tensors have none. Listing and renaming seldom need them."""
        return {
            path: like if like.storage is storage else View(storage, like.dtype, like.shape, 0, like.strides)
            for path, like, storage in zip(self.tree.leaves, self._likes, self._storages, strict=True)
            if like and storage
        }

    @cached_property
    def users(self) -> dict[Storage, list[str]]:
        """The paths of the tensors that have bytes in each storage. Listing and renaming seldom need it."""
        users = defaultdict(list)
        for path, own in zip(self.tree.leaves, self._storages, strict=True):
            for storage in (own,) if own else self._opaque_storages[path]:
                users[storage].append(path)
        return users

    @cached_property
    def pinned(self) -> set[Storage]:
        """The storages that must be kept because a value that is not shown as a tensor uses them."""
        return self.tree.unshown_storages()

    @cached_property
    def former_paths(self) -> dict[str, str]:
        """From the path that the first listing gave a wrapped tensor to the one that it has now."""
        tree = self.tree
        if tree.first_listing or not tree.has_two_listings:
            return {}
        now = {(leaf.key, id(layers(leaf.value)[-1])): path for path, leaf in tree.leaves.items() if layers(leaf.value)}
        found = {}
        for path, leaf in Tree(tree.document, tree.raw, first_listing=True).leaves.items():
            core = layers(leaf.value)[-1:]
            for branch in lineage(leaf) if core and path not in tree.leaves else ():
                key = branch.prefix.removesuffix(tree.separator) if branch.prefix else LONE
                if new := now.get((key, id(core[0]))):
                    found[path] = new
        return found

    def path_of(self, tensor: Tensor) -> str | None:
        """Where `tensor` is, if it is one of these."""
        path = None if tensor.key is None else self.tree.naming.path_of(tensor.key)
        return path if path is not None and self.tensors.get(path) is tensor else None

    def is_moved(self, change: Change) -> bool:
        """Whether the change only gives a tensor another name."""
        return change.op == "renamed" and change.value is self.tensors[change.origin or ""]

    def _describe(self, value: Value) -> tuple[Source, list[Storage]]:
        """An opaque tensor's bytes are its own pickle, which has such things as a scale, and then its storages."""
        description, storages = pickled(Document(value), _LARGEST_DESCRIPTION)
        self._described += min(description.size, _LARGEST_DESCRIPTION)
        limits.check("the size of its opaque tensors' pickles", self._described, limits.BLOCK_BYTES)
        return description, storages


def _form_of(value: Value) -> tuple[int, ...] | None:
    """Of an ordinary tensor, what tells all about it but which storage it has. The reader shares equal parts."""
    if not is_plain_tensor(value) or len(arguments := value.operands[1]) != 6:
        return None
    storage, offset, shape, strides, _, _ = arguments
    return (id(storage.kind), storage.count, id(offset), id(shape), id(strides)) if type(storage) is Storage else None


def other_values(root: Branch) -> Iterator[str]:
    """The keys of what a pickle holds besides tensors, such as an epoch or `param_groups`, outer ones first.

    An object that holds tensors is named once, for all of its fields.
    """
    pending = [root]
    for branch in pending:
        if type(branch.value) is Call and body(branch) is branch:
            yield f"the object {branch.prefix[:-1]}" if branch.prefix else "the pickled object itself"
            continue
        branch = body(branch)
        for index, (key, value) in enumerate(entries(branch.value)):
            child = branch.children.get(index)
            if isinstance(child, Branch) and child.count:
                pending.append(child)
            elif not isinstance(child, Leaf) and not _is_empty(value):
                yield branch.prefix + label_of(key, index)


def _is_empty(value: Value) -> bool:
    return value is None or (type(value) in (Dict, list, tuple) and not value)
