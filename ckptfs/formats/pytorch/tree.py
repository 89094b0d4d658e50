"""Finding the tensors in a pickled object, and naming each by the way to it.

A dict's keys, a sequence's positions and an object's attributes are labels; a tensor's key is its labels, joined.
A dict, list or tuple is shown wherever it is referred to. Any other object is shown at the first such place only:
objects refer to each other in cycles, with no end of ways through them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import chain, takewhile
from pickle import NEWOBJ, REDUCE

from ckptfs.formats.pytorch.nodes import (
    METADATA,
    ORDERED_DICT,
    TENSOR_V2,
    Call,
    Dict,
    Document,
    Global,
    Repeated,
    Value,
    is_plain_tensor,
    parts,
)
from ckptfs.formats.pytorch.numpy_arrays import is_array
from ckptfs.formats.pytorch.rebuild import attributes, layers, was_unrecognised
from ckptfs.formats.pytorch.storages import Storage
from ckptfs.tensors import limits
from ckptfs.tensors.paths import Naming, decode

# The label of a tensor that is all there is in its file.
LONE = "tensor"
# The parts of a Call, in the order of `entries`.
ARGUMENTS, ITEMS, PAIRS, STATE = range(4)

_PLAIN_DICTS = (ORDERED_DICT, Global("collections", "defaultdict"))
# Leaving these out gives a whole pickled module the names of its state dict.
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_WALKED = {Call, Dict, list, tuple, Storage}
# Entries that may be met again by way of shared containers: so many, and so many more for each met once.
_REPEATS, _REPEATS_PER_ENTRY = 100_000, 16


class Mode(Enum):
    FREE = "takes any entry"
    FIXED = "the fields of an object, which its class expects to find"
    SEALED = "what some function makes an object from"


@dataclass(eq=False, slots=True)
class Leaf:
    value: Value
    parent: "Branch"
    # Its place in the parent's entries.
    index: int
    label: str
    key: str = ""


@dataclass(eq=False, slots=True)
class Branch:
    value: Value
    parent: "Branch | None"
    index: int
    # None for the root, and for a part of an object, which adds nothing to keys.
    label: str | None
    mode: Mode = Mode.FREE
    children: "dict[int, Branch | Leaf]" = field(default_factory=dict)
    # Of the tensors in and under it.
    count: int = 0
    # What all their keys start with.
    prefix: str = ""
    # Whether it is what an optimizer's state_dict() returns.
    is_optimizer: bool = False


def lineage(place: Leaf | Branch) -> Iterator[Branch]:
    """The branches above `place`, nearest first."""
    branch = place.parent
    while branch:
        yield branch
        branch = branch.parent


def columns(value: Value) -> tuple[Sequence[Value], Sequence[Value]]:
    """The keys of a container's entries, and their values."""
    if type(value) is Dict:
        return value.columns()
    if type(value) is Call:
        arguments = value.operands[1] if value.opcode in (REDUCE, NEWOBJ) else None
        pairs = Dict() if value.pairs is None and value.function in _PLAIN_DICTS else value.pairs
        return range(4), (arguments, value.items, pairs, value.state)
    return (range(len(value)), value) if type(value) in (list, tuple) else ((), ())


def entries(value: Value) -> list[tuple[Value, Value]]:
    return list(zip(*columns(value), strict=True))


def label_of(key: Value, index: int) -> str:
    if isinstance(key, str):
        return str(key)
    if type(key) is bytes:
        return decode(key)
    plain = key if type(key) is tuple and len(key) <= 16 else (key,)
    if all(part is None or isinstance(part, str | float) or _is_small_integer(part) for part in plain):
        return repr(key)
    return f"#{index}"


def _is_small_integer(value: Value) -> bool:
    return isinstance(value, int) and value.bit_length() <= 128


class Tree:
    """With `raw`, a dot does not make a scope. For `first_listing`, see `Options`."""

    def __init__(self, document: Document, raw: bool, first_listing: bool = False) -> None:
        self.document, self.raw, self.first_listing = document, raw, first_listing
        # Whether the first listing and today's differ for this file.
        self.has_two_listings = False
        self.has_optimizer = False
        self.is_lone = self.is_tensor(document.root)
        self.root = Branch(Dict([LONE, document.root]) if self.is_lone else document.root, None, 0, None)
        # By id, how many places each shared container is shown at.
        self.places: Counter[int] = Counter()
        self._found: list[Leaf] = []
        self._unshown: list[Value] = [document.effects]
        self._open: set[int] = set()
        self._barren: set[int] = set()
        self._allowance = _REPEATS
        self._walk()
        # A NumPy array, such as a history of "val/loss", must not change what the model's tensors are called.
        self._arrays = {leaf for leaf in self._found if is_array(leaf.value)} if self.has_two_listings else set()
        self.naming = Naming("/") if raw else Naming.for_dotted(self._deciding_labels())
        self.separator = self.naming.separator or "."
        # Of all keys and labels together, and whether any key had to be given a number.
        self.names_length, self.has_equal_keys = 0, False
        self.leaves = self._name_leaves()

    def __del__(self) -> None:
        """Branches and their children refer to each other, which would keep the file open until a collection."""
        branches = [self.root] if hasattr(self, "root") else []
        for branch in branches:
            branches += [child for child in branch.children.values() if type(child) is Branch]
            del branch.children  # not cleared: a late use must fail, not find nothing

    def is_tensor(self, value: Value) -> bool:
        return type(value) is Storage or bool(self._layers(value))

    def _layers(self, value: Value) -> list[Call]:
        tensor = layers(value)
        if tensor and value.operands[0] is not TENSOR_V2 and was_unrecognised(tensor):
            self.has_two_listings = True
            return [] if self.first_listing else tensor
        return tensor

    def _deciding_labels(self) -> list[str]:
        leaves = [leaf for leaf in self._found if leaf not in self._arrays] or self._found
        labels = [leaf.label for leaf in leaves]
        seen: set[Branch] = set()
        for parent in {leaf.parent for leaf in leaves}:
            for branch in takewhile(lambda branch: branch not in seen, chain([parent], lineage(parent))):
                seen.add(branch)
                labels.append(branch.label or "")
        return labels

    def unshown_storages(self, ignored: Iterable[int] = ()) -> set[Storage]:
        """Those of tensors that have no place of their own, such as the keys of a dict. `ignored` has tensors' ids."""
        found, seen, pending = set(), {*self.places, *ignored}, list(self._unshown)
        while pending:
            value = pending.pop()
            if type(value) is Storage:
                found.add(value)
            elif id(value) not in seen:
                seen.add(id(value))
                pending.extend(parts(value))
        return found

    def _walk(self) -> None:
        self._admit(self.root.value)
        stack = [(self.root, self._visit(self.root, False), False)]
        while stack:
            _, visit, is_repeat = stack[-1]
            if child := next(visit, None):
                limits.check("the depth of its contents", len(stack), limits.DEPTH)
                is_repeat = is_repeat or self.places[id(child.value)] > 1
                stack.append((child, self._visit(child, is_repeat), is_repeat))
            else:
                self._close(stack.pop()[0])

    def _visit(self, branch: Branch, is_repeat: bool) -> Iterator[Branch]:
        """Note the tensors in `branch`, and yield the containers in it."""
        container = branch.value
        keys, values = columns(container)
        self._allowance += -len(keys) - 1 if is_repeat else _REPEATS_PER_ENTRY * len(keys)
        limits.check("the number of times that its contents repeat", _REPEATS - self._allowance, _REPEATS)
        if type(container) is Dict:
            self._unshown += [key for key in keys if type(key) in _WALKED]
            branch.is_optimizer = "state" in keys and "param_groups" in keys
            self.has_optimizer |= branch.is_optimizer
        elif type(container) is Call:
            operands = container.operands
            self._unshown += [part for part in (*operands[:1], *operands[2:], container.later) if type(part) in _WALKED]
            if values[ARGUMENTS] is None:
                self._unshown.append(operands)
        replaced = self.document.replaced
        for index, (key, value) in enumerate(zip(keys, values, strict=True)):
            if type(value) not in _WALKED:
                continue
            if replaced:
                value = replaced.get(id(value), value)
            if type(key) is str and is_plain_tensor(value) and value.state is None:
                self._add_leaf(Leaf(value, branch, index, key))
            elif (tensor := self._layers(value)) or type(value) is Storage:
                self._add_leaf(Leaf(value, branch, index, label_of(key, index)))
                if len(tensor) > 1 or (tensor and tensor[0].state is not None):
                    self._unshown += attributes(tensor)
            elif key == METADATA and branch.mode is Mode.FIXED and not is_repeat and self._only_has_versions(value):
                self._allowance += _REPEATS_PER_ENTRY * len(value.pairs)
            elif self._admit(value):
                yield Branch(value, branch, index, *_label_and_mode(branch, index, key, value))

    def _only_has_versions(self, value: Value) -> bool:
        """Whether it is an OrderedDict of dicts of plain values, as a state dict's is. A walk would find nothing."""
        if type(value) is not Call or value.operands != (ORDERED_DICT, ()) or not value.pairs:
            return False
        keys, versions = value.pairs[::2], [version for version in value.pairs[1::2] if type(version) is not Repeated]
        return (
            (value.items, value.state, value.later) == (None, None, None)
            and set(map(type, versions)) <= {Dict}
            and _WALKED.isdisjoint(map(type, chain(keys, chain.from_iterable(versions))))
            and self.document.shared.keys().isdisjoint(map(id, chain([value], versions)))
        )

    def _add_leaf(self, leaf: Leaf) -> None:
        self._found.append(leaf)
        if len(self._found) > limits.TENSORS:
            limits.check("the number of its tensors", len(self._found), limits.TENSORS)
        leaf.parent.children[leaf.index] = leaf
        leaf.parent.count += 1

    def _admit(self, value: Value) -> bool:
        identity = id(value)
        if identity not in self.document.shared:
            return True
        is_object = type(value) is Call and value.function not in _PLAIN_DICTS
        if identity in self._open or (is_object and identity in self.places):
            return False
        self.places[identity] += 1
        if identity in self._barren:
            return False
        self._open.add(identity)
        return True

    def _close(self, branch: Branch) -> None:
        identity, parent = id(branch.value), branch.parent
        if identity in self._open:
            self._open.remove(identity)
            if not branch.count:
                self._barren.add(identity)
        if not branch.count and type(branch.value) in (list, tuple):
            branch.children.clear()  # logs and histories can be long
        if parent and (branch.count or branch.mode is Mode.FREE):
            parent.children[branch.index] = branch
            parent.count += branch.count

    def _name_leaves(self) -> dict[str, Leaf]:
        """By path. Where two would share a key, as with 1 and "1", the later gets a number: 1~2."""
        total, pending = 0, [self.root]
        while pending:
            branch = pending.pop()
            for place in branch.children.values():
                name = branch.prefix + (place.label or "")
                if (total := total + len(name)) > limits.BLOCK_BYTES:
                    limits.check("the length of all its names together", total, limits.BLOCK_BYTES)
                if isinstance(place, Leaf):
                    place.key = name
                else:
                    place.prefix = name if place.label is None else name + self.separator
                    pending.append(place)
        taken, uses = {leaf.key for leaf in self._found}, Counter[str]()
        self.names_length, self.has_equal_keys = total, len(taken) < len(self._found)
        for leaf in sorted(self._found, key=self._arrays.__contains__) if self.has_equal_keys else ():
            key = leaf.key
            uses[key] += 1
            if uses[key] > 1:
                while f"{key}~{uses[key]}" in taken:
                    uses[key] += 1
                leaf.key = f"{key}~{uses[key]}"
        return dict(zip(self.naming.paths_of(leaf.key for leaf in self._found), self._found, strict=True))


def is_module(branch: Branch) -> bool:
    """Whether it is a whole pickled `torch.nn.Module`."""
    state = branch.value.state if type(branch.value) is Call else None
    return type(state) is Dict and all(state.get(table) is not None for table in _MODULE_TABLES)


def holds_tensors(place: Branch | Leaf) -> bool:
    return isinstance(place, Leaf) or place.count > 0


def _label_and_mode(parent: Branch, index: int, key: Value, value: Value) -> tuple[str | None, Mode]:
    container, label, mode = parent.value, None, Mode.FREE
    if type(container) is not Call:
        if parent.mode is Mode.FIXED and type(key) is str and key in _MODULE_TABLES:
            mode = Mode.FIXED
        else:
            label = label_of(key, index)
    elif index == ARGUMENTS:
        mode = Mode.FIXED if container.opcode == NEWOBJ else Mode.SEALED
    elif index == STATE:
        label = "__dict__" if container.pairs or container.items else None
        mode = Mode.FIXED if type(value) is Dict else Mode.SEALED
    else:
        mode = parent.mode
    return label, Mode.SEALED if parent.mode is Mode.SEALED else mode
