"""Changeable copies of the containers that an edit reaches. The document that was read is never changed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pickle import REDUCE

from ckptfs.formats.pytorch.nodes import METADATA, ORDERED_DICT, Call, Dict, Document, Value
from ckptfs.formats.pytorch.rebuild import in_agreement
from ckptfs.formats.pytorch.styles import Style
from ckptfs.formats.pytorch.tree import ITEMS, LONE, PAIRS, Branch, Mode, Tree, columns, label_of, lineage

VACANT = object()


class Draft:
    """Its entries are numbered as its branch's are, and keep their numbers."""

    def __init__(self, branch: Branch | None, style: Style) -> None:
        self.branch, self.style = branch, style
        self.kind: type = type(branch.value) if branch else Dict
        self.mode = branch.mode if branch else Mode.FREE
        # Each value is one of the pickle's, a Draft or VACANT.
        self.keys, self.values = map(list, columns(branch.value if branch else None))
        # Whether any entry is or was a container. If not, no key leads further in.
        self.has_containers = bool(branch and Branch in map(type, branch.children.values()))
        # The versions of a state dict's modules, if they have changed.
        self.metadata: dict[str, Value] | None = None
        # Whether a vacant entry goes, even though this is a part of an object.
        self.closes_gaps = False

    @cached_property
    def by_label(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for index, key in enumerate(self.keys if self.kind is not Call else ()):
            found.setdefault(label_of(key, index), index)
        return found

    @property
    def is_open_dict(self) -> bool:
        return self.kind is Dict and self.mode is Mode.FREE

    def end(self) -> int:
        """The number of entries, without the vacant ones at the end of a list."""
        end = len(self.values)
        while self.kind is list and end and self.values[end - 1] is VACANT:
            end -= 1
        return end

    def is_free(self, label: str) -> bool:
        index = self.by_label.get(label)
        return index is None or self.values[index] is VACANT or self.values[index] is None

    def put(self, label: str, value: Value, instead_of: int | None = None) -> None:
        """Under a free label: in that label's old entry, else in the vacant one `instead_of`, else at the end."""
        index = self.by_label.get(label)
        self.has_containers |= type(value) is Draft
        if index is None and self.kind is not Dict:
            for number in range(len(self.keys), int(label) + 1):
                index = self._append(str(number), number)
        elif index is None and instead_of is not None and self.values[instead_of] is VACANT:
            index, old = instead_of, label_of(self.keys[instead_of], instead_of)
            if self.by_label.get(old) == index:
                del self.by_label[old]
            self.keys[index], self.by_label[label] = self.style.key(label), index
        self.values[self._append(label, self.style.key(label)) if index is None else index] = value

    def _append(self, label: str, key: Value) -> int:
        self.by_label[label] = len(self.keys)
        self.keys.append(key)
        self.values.append(VACANT)
        return len(self.keys) - 1

    def inner(self) -> Iterator["Draft"]:
        return (value for value in self.values if isinstance(value, Draft))

    def build(self, built: dict["Draft", Value]) -> Value:
        """The edited container. `built` has the containers that were made for the drafts inside it."""
        if self.branch and self.kind not in (Call, Dict, list, tuple):  # a file can hold a mere number
            return self.branch.value
        values = [built[value] if isinstance(value, Draft) else value for value in self.values]
        if self.kind is Call:
            return self._build_call(values)
        if self.is_open_dict or (self.closes_gaps and self.kind is Dict):
            pairs = Dict.of(pair for pair in zip(self.keys, values, strict=True) if pair[1] is not VACANT)
            if self.branch is None and self.metadata:
                return Call(REDUCE, (ORDERED_DICT, ()), None, pairs, Dict([METADATA, Dict.of(self.metadata.items())]))
            return pairs
        # A gap is filled with None: later items must keep their numbers, and an object its fields.
        values = [None if value is VACANT else value for value in values[: self.end()]]
        return Dict.of(zip(self.keys, values, strict=True)) if self.kind is Dict else self.kind(values)

    def _build_call(self, values: list[Value]) -> Call:
        assert self.branch is not None
        old: Call = self.branch.value
        arguments, items, pairs, state = values
        entries_draft = self.values[PAIRS]
        if isinstance(entries_draft, Draft) and entries_draft.metadata is not None:
            table, versions = state.get(METADATA), Dict.of(entries_draft.metadata.items())
            table = replace(table, pairs=versions) if type(table) is Call else versions
            state = Dict.of((key, table if key == METADATA else value) for key, value in state.pairs())
        operands = old.operands if arguments is None else (old.operands[0], arguments)
        return in_agreement(old, replace(old, operands=operands, items=items, pairs=pairs, state=state))


class Drafts:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.root = Draft(tree.root, Style(tree.root, tree.separator))
        self.made = {tree.root: self.root}
        self._parts: dict[Draft, list[Draft]] = {}

    def of(self, branch: Branch) -> Draft:
        if branch in self.made:
            return self.made[branch]
        missing = []
        for ancestor in (branch, *lineage(branch)):
            if ancestor in self.made:
                break
            missing.append(ancestor)
        for found in reversed(missing):
            assert found.parent is not None
            self.made[found] = Draft(found, Style(found, self.tree.separator))
            self.made[found.parent].values[found.index] = self.made[found]
        return self.made[branch]

    def at(self, draft: Draft, index: int) -> Draft | None:
        """The container in one entry of `draft`, if there is one."""
        value, child = draft.values[index], draft.branch and draft.branch.children.get(index)
        if isinstance(value, Draft):
            return value
        return self.of(child) if isinstance(child, Branch) and child not in self.made and value is not VACANT else None

    def parts(self, draft: Draft) -> list[Draft]:
        """`draft` and the parts of it that add nothing to keys, the entries of a dict or list first."""
        if draft not in self._parts:
            self._parts[draft] = list(self._find_parts(draft))
        return self._parts[draft]

    def _find_parts(self, draft: Draft) -> Iterator[Draft]:
        if draft.kind is not Call:
            yield draft
        if draft.branch and (draft.kind is Call or draft.mode is not Mode.FREE):
            children = draft.branch.children
            for index in sorted(children, key=lambda index: index not in (ITEMS, PAIRS)):
                if children[index].label is None and (part := self.at(draft, index)):
                    yield from self.parts(part)

    def reachable(self) -> list[Draft]:
        """The root and every draft under it, parents first."""
        found = [self.root]
        for draft in found:
            found.extend(draft.inner())
        return found

    def document(self, tensors: list[Value], may_be_lone: bool = True) -> Document:
        """`tensors` are the calls that were put in; one may be in several places."""
        old, built = self.tree.document, dict[Draft, Value]()
        shared, replaced = old.shared | {id(tensor): tensor for tensor in tensors}, {}
        for draft in reversed(self.reachable()):
            built[draft] = new = draft.build(built)
            if draft.branch and self.tree.places[id(draft.branch.value)] == 1 and new != ():
                # References that are not shown, such as one from a child back to its parent, follow.
                replaced[id(draft.branch.value)] = shared[id(new)] = new
        root = built[self.root]
        if may_be_lone and self.tree.is_lone and root[::2] == [LONE] and self.tree.is_tensor(root[1]):
            root = root[1]
        return replace(old, root=root, shared=shared, replaced=replaced)
