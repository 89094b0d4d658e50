"""How each dict names its contents, so that what is put into it is named the same way."""

from functools import cached_property

from ckptfs.formats.pytorch.nodes import METADATA, Call, Dict, Value
from ckptfs.formats.pytorch.tree import ITEMS, PAIRS, Branch, entries, holds_tensors
from ckptfs.regexes import lazy_regex

_INTEGER = lazy_regex(r"0|-?[1-9][0-9]{0,29}")


def as_integer(label: str) -> int | None:
    return int(label) if _INTEGER.fullmatch(label) else None


def body(branch: Branch) -> Branch:
    """The entries of an OrderedDict or the like; otherwise `branch` itself."""
    if type(branch.value) is Call:
        for part in (PAIRS, ITEMS):
            if isinstance(found := branch.children.get(part), Branch):
                return found
    return branch


def metadata_of(branch: Branch) -> Value:
    """The dict in which a module's state dict has the version of each submodule, or None."""
    owner = branch.parent.value if branch.parent and branch.index == PAIRS else None
    table = owner.state.get(METADATA) if type(owner) is Call and type(owner.state) is Dict else None
    return table if type(table) is Dict or (type(table) is Call and table.pairs) else None


def is_optimizer_state(branch: Branch) -> bool:
    """Whether `branch` is the dict that has an entry for each parameter."""
    named = branch.parent if branch.label is None and branch.parent else branch
    return named.label == "state" and named.parent is not None and named.parent.is_optimizer


class Style:
    """How one dict names its entries. With no branch, as a plain state dict does."""

    def __init__(self, branch: Branch | None, separator: str) -> None:
        self._branch, self._separator = branch, separator
        self._children = list(branch.children.values()) if branch else []
        self._inner = [body(child) for child in self._children if isinstance(child, Branch) and child.count]

    @cached_property
    def is_numbered(self) -> bool:
        if self._branch is None:
            return False
        keys = [key for key, _ in entries(self._branch.value)]
        return all(type(key) is int for key in keys) if keys else is_optimizer_state(self._branch)

    @cached_property
    def is_flat(self) -> bool:
        """Whether a scope is part of a key, as in a state dict, rather than a dict of its own."""
        if self._branch is None or metadata_of(self._branch) is not None:
            return True
        has_scopes = any(self._separator in (child.label or "") for child in filter(holds_tensors, self._children))
        return has_scopes or not (self._inner or self.is_numbered)

    def flatten(self) -> None:
        """Give new entries dotted keys instead of nesting them."""
        self.is_flat = True

    def key(self, label: str) -> Value:
        number = as_integer(label) if self.is_numbered else None
        return label if number is None else number

    def for_new_dict(self, first_name: str | None) -> "Style":
        """That of a dict beside it that has such a name in it already; failing that, of one that is flat."""
        return self._by_first_name.get(first_name) or self._by_first_name[None]

    @cached_property
    def _by_first_name(self) -> "dict[str | None, Style]":
        styles = [Style(branch, self._separator) for branch in self._inner if type(branch.value) is not Call]
        usual = sorted(styles, key=lambda style: not style.is_flat) or [Style(None, self._separator)]
        found: dict[str | None, Style] = {None: usual[0]}
        for style in styles:
            for child in style._children:
                found.setdefault((child.label or "").partition(self._separator)[0], style)
        return found
