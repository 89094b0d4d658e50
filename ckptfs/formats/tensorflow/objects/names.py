"""The three spellings of a place in the object graph.

             path                                  key
variable     a/b                                   a/b/.ATTRIBUTES/VARIABLE_VALUE
slot         a/b/.OPTIMIZER_SLOT/optimizer/m       a/b/.OPTIMIZER_SLOT/optimizer/m/.ATTRIBUTES/VARIABLE_VALUE
other state  a/.ATTRIBUTES/table-keys              a/.ATTRIBUTES/table-keys

A key escapes `.` as `..` and `/` as `.S`. A path has the names that the program uses.
"""

import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ckptfs.errors import InvalidName
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.paths import Naming, is_ordinary

# The names of the edges that lead from the root to a node.
Position = tuple[str, ...]

ATTRIBUTES = ".ATTRIBUTES"
SLOTS = ".OPTIMIZER_SLOT"
VARIABLE = "VARIABLE_VALUE"
# What a variable's key has beyond its path, where neither has an escape.
VARIABLE_ENDING = f"/{ATTRIBUTES}/{VARIABLE}"

_LIKE_A_MARKER = lazy_regex(r"\.+(ATTRIBUTES|OPTIMIZER_SLOT)")
_NEEDS_NO_ESCAPES = lazy_regex(r"(?:(?:[\w:-]{1,250}|\.OPTIMIZER_SLOT)/){0,64}[\w:-]{1,250}", re.ASCII)
_PLAIN_NAME = lazy_regex(r"[\w:-]+", re.ASCII)
_KEY_ESCAPE = lazy_regex(r"\.([.S])")


class Address(NamedTuple):
    # Of the object that has the value. For a slot, of the variable that it belongs to.
    position: Position
    # What follows `.ATTRIBUTES/` in the key.
    attribute: str = VARIABLE
    optimizer: Position | None = None
    slot: str = ""

    @classmethod
    def of_key(cls, key: str) -> "Address | None":
        stem, marker, attribute = key.partition(f"/{ATTRIBUTES}/")
        if not marker:
            return None
        variable, marker, rest = stem.partition(f"/{SLOTS}/")
        if not marker:
            return cls(_split(stem), sys.intern(attribute))
        optimizer, _, slot = rest.rpartition("/")
        return cls(_split(variable), attribute, _split(optimizer), _unescape(slot)) if attribute == VARIABLE else None

    @classmethod
    def of_components(cls, components: Sequence[str]) -> "Address | None":
        """The address that a path spells. None if .ATTRIBUTES or .OPTIMIZER_SLOT is out of place in it."""
        match [index for index, name in enumerate(components) if name in (ATTRIBUTES, SLOTS)]:
            case []:
                return cls(_names(components))
            case [index] if components[index] == ATTRIBUTES and index == len(components) - 2:
                return cls(_names(components[:index]), _names(components[-1:])[0])
            case [index] if components[index] == SLOTS and index < len(components) - 1:
                rest = _names(components[index + 1 :])
                return cls(_names(components[:index]), VARIABLE, rest[:-1], rest[-1])
        return None

    def components(self) -> list[str]:
        if self.optimizer is not None:
            return [*_shown(self.position), SLOTS, *_shown((*self.optimizer, self.slot))]
        if self.attribute == VARIABLE and self.position:
            return _shown(self.position)
        return [*_shown(self.position), ATTRIBUTES, *_shown((self.attribute,))]

    def key(self) -> str:
        stem = _join(self.position)
        if self.optimizer is not None:
            stem += f"/{SLOTS}/{_join(self.optimizer)}/{_join((self.slot,))}"
        return f"{stem}/{ATTRIBUTES}/{self.attribute}"


def _split(stem: str) -> Position:
    if "." in stem:
        return tuple(map(_unescape, stem.split("/")))
    return tuple(map(sys.intern, stem.split("/"))) if stem else ()


def _unescape(name: str) -> str:
    return _KEY_ESCAPE.sub(lambda match: "." if match[1] == "." else "/", name)


def _join(position: Position) -> str:
    if "." not in (joined := "/".join(position)) and joined.count("/") == len(position) - 1:
        return joined
    return "/".join([name.replace(".", "..").replace("/", ".S") for name in position])


def _shown(names: Sequence[str]) -> list[str]:
    """Edge names as path components. One that looks like .ATTRIBUTES or .OPTIMIZER_SLOT gets another dot."""
    return ["." + name if name[:1] == "." and _LIKE_A_MARKER.fullmatch(name) else name for name in names]


def _names(components: Sequence[str]) -> Position:
    return tuple([name[1:] if name[:1] == "." and _LIKE_A_MARKER.fullmatch(name) else name for name in components])


def is_plain_name(name: str) -> bool:
    """Whether neither a key nor a path has an escape for an edge of this name, if it is short."""
    return _PLAIN_NAME.fullmatch(name) is not None


def _is_plain(path: str) -> bool:
    """Whether it is a variable's, and has no escape or marker."""
    return "." not in path and "%" not in path


class ObjectNaming(Naming):
    def __init__(self) -> None:
        super().__init__(None)

    def path_at(self, address: Address) -> str:
        if address.optimizer is None and address.attribute == VARIABLE and "." not in "".join(address.position or "."):
            return self.path(address.position)
        components = address.components()
        path = "/".join(components)
        is_plain = _NEEDS_NO_ESCAPES.fullmatch(path) and path.count("/") == len(components) - 1
        return path if is_plain else self.path(components)

    def address(self, path: str) -> Address:
        if _is_plain(path):
            return Address(tuple(map(sys.intern, path.split("/"))))
        address = Address.of_components(self.components(path))
        if address is None:
            raise InvalidName(
                path,
                "not a place in an object graph",
                f"Use NAME, VARIABLE/{SLOTS}/OPTIMIZER/SLOT or OBJECT/{ATTRIBUTES}/NAME",
            )
        return address

    def path_of(self, key: str) -> str:
        """Where a key is shown if the graph has nothing to say about it."""
        return self.path_at(Address.of_key(key) or Address(tuple(key.split("/"))))

    def key_of(self, path: str) -> str:
        return path + VARIABLE_ENDING if _is_plain(path) else self.address(path).key()

    def check(self, path: str) -> None:
        if is_ordinary(path):
            return
        super().check(path)
        if (proper := self.path_at(self.address(path))) != path:
            raise InvalidName(path, "a variable's value is shown as the variable itself", f"Use the name {proper}")
