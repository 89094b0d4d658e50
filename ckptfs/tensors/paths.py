"""Keys and paths, one to one.

A key is the checkpoint's name for a tensor; bytes of it that are not UTF-8 are held as surrogate escapes. Its
components are the parts between separators. A path is the components, escaped to be file names and joined by `/`.
A file name is a path plus `.npy`. The root's path is empty.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

from ckptfs.errors import InvalidName
from ckptfs.regexes import lazy_regex
from ckptfs.tensors import limits

SUFFIX = ".npy"
CONTROL_DIRECTORY = ".ckptfs"
NAME_MAX = 255

_EMPTY = "%"
_SHORTENED = "%~"
_ALWAYS_ESCAPED = lazy_regex("[%/\0\ud800-\udfff]")
_ESCAPE = lazy_regex(b"%([0-9A-F]{2})")
_ORDINARY_TEXT = lazy_regex(r"[\w:/-]+", re.ASCII)
_LONGEST_ORDINARY = 250
_BATCH = 1024


def encode(name: str) -> bytes:
    try:
        return name.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return name.encode("utf-8", "surrogatepass")


def decode(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def is_tensor_file(name: str) -> bool:
    """Whether a file of this name is a tensor. Any other is scratch."""
    return name.endswith(SUFFIX) and name[name.rfind("/") + 1] != "."


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def leaf(path: str) -> str:
    return path.rpartition("/")[2]


def join(scope: str, name: str) -> str:
    return f"{scope}/{name}" if scope and name else scope or name


def ancestors(path: str) -> Iterator[str]:
    """The scopes above `path`, nearest first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def scopes_of(paths: Iterable[str]) -> set[str]:
    """Every scope above any of `paths`, without the root."""
    scopes: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in scopes:
            scopes.add(path)
    return scopes


def is_within(path: str, scope: str) -> bool:
    """Whether `path` is `scope` or lies under it."""
    return not scope or path == scope or path.startswith(scope + "/")


def is_ordinary(path: str, longest: int = _LONGEST_ORDINARY) -> bool:
    """Whether it is spelled just as its components are, and is well within the limits. Nearly every path is."""
    if len(path) > longest or _ORDINARY_TEXT.fullmatch(path) is None:
        return False
    return "//" not in path and path[0] != "/" != path[-1]


def unusual(paths: Collection[str]) -> list[str]:
    """Those that are not ordinary. It is much quicker than asking of each."""
    text = "/".join(paths)
    if max(map(len, paths), default=0) <= _LONGEST_ORDINARY and is_ordinary(text, len(text)):
        return []
    return [path for path in paths if not is_ordinary(path)]


class Naming:
    """One checkpoint's mapping. With no separator, components are not joined into keys and may hold anything."""

    def __init__(self, separator: str | None = "/") -> None:
        self.separator = separator
        # A shortened name cannot be decoded, only remembered.
        self._shortened: dict[str, str] = {}

    @classmethod
    def for_dotted(cls, keys: Iterable[str]) -> "Naming":
        """Split at dots, unless some key holds a slash and none holds a dot."""
        text = "".join(keys)
        return cls("/" if "/" in text and "." not in text else ".")

    def path_of(self, key: str) -> str:
        separator = self.separator or "/"
        if (separator == "/" or "/" not in key) and is_ordinary(path := key.replace(separator, "/")):
            return path
        limits.check(f"{key[:40]}...: the length of this key", len(key), limits.KEY_BYTES)
        return self.path(key.split(separator))

    def paths_of(self, keys: Iterable[str]) -> Iterator[str]:
        """As `path_of` gives for each, but quicker for many."""
        separator, rest = self.separator or "/", iter(keys)
        while batch := list(islice(rest, _BATCH)):
            paths = [key.replace(separator, "/") for key in batch]
            is_plain = (separator == "/" or "/" not in "".join(batch)) and not unusual(paths)
            yield from paths if is_plain else map(self.path_of, batch)

    def key_of(self, path: str) -> str:
        separator = self.separator or "/"
        return separator.join(self.components(path)) if "%" in path else path.replace("/", separator)

    def path(self, components: Sequence[str]) -> str:
        if is_ordinary(path := "/".join(components)) and path.count("/") == len(components) - 1:
            return path
        limits.check(f"{components[0][:40]}/...: the depth of this name", len(components), limits.DEPTH)
        *scopes, name = components
        return "/".join([*map(self._directory_name, scopes), self._file_stem(name)])

    def components(self, path: str) -> list[str]:
        parts = path.split("/")
        return [self._unescape(part) if "%" in part else part for part in parts] if "%" in path else parts

    def check(self, path: str) -> None:
        """Refuse a new path unless the tensor would be found there again after a commit."""
        if is_ordinary(path):
            return
        key = self.key_of(path)
        if len(encode(key)) > limits.KEY_BYTES or key.count(self.separator or "/") >= limits.DEPTH:
            raise InvalidName(f"{path[:40]}...", "this name is too long or too deep for a key")
        proper = self.path_of(key) if self.separator else self.path(self.components(path))
        if proper != path:
            raise InvalidName(path, f"the key {key} belongs to the path {proper}", "Use that name")

    def _directory_name(self, component: str) -> str:
        name = self._escape(component)
        if name in (".", "..", CONTROL_DIRECTORY):
            name = "%2E" + name[1:]
        if name.endswith(SUFFIX):
            name = name[: -len(SUFFIX)] + "%2Enpy"
        return self._shorten(name, component, NAME_MAX)

    def _file_stem(self, component: str) -> str:
        name = self._escape(component)
        if name.startswith("."):
            name = "%2E" + name[1:]
        return self._shorten(name, component, NAME_MAX - len(SUFFIX))

    @staticmethod
    def _escape(component: str) -> str:
        escaped = _ALWAYS_ESCAPED.sub(lambda match: "%" + encode(match[0]).hex("%").upper(), component)
        return escaped or _EMPTY

    def _unescape(self, name: str) -> str:
        if name in self._shortened:
            return self._shortened[name]
        if name == _EMPTY:
            return ""
        return decode(_ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), encode(name)))

    def _shorten(self, name: str, component: str, room: int) -> str:
        encoded = name.encode()
        if len(encoded) <= room:
            return name
        import hashlib

        digest = hashlib.sha256(encode(component)).hexdigest()[:32]
        short = encoded[:200].decode(errors="ignore") + _SHORTENED + digest
        self._shortened[short] = component
        return short
