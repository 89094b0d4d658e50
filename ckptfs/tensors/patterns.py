"""Finding tensors by what users type: a path, a file name, a stored key, a scope or a glob."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from ckptfs.errors import NoSuchTensor
from ckptfs.messages import phrase
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.paths import SUFFIX, leaf

EMPTY_NAME = "a tensor's path or a pattern is empty. For the whole checkpoint, write /"
_GLOB = lazy_regex(r"[*?\[]")


def is_glob(text: str) -> bool:
    return bool(_GLOB.search(text))


def find(tensors: Collection[str], name: str) -> str | None:
    """The path of the one tensor that `name` means, if any."""
    path = name.lstrip("/")
    for candidate in (path, path.removesuffix(SUFFIX)):
        if candidate in tensors:
            return candidate
    return None


def under(tensors: Collection[str], scope: str) -> list[str]:
    """The paths inside a scope. The root's is empty, or `/`."""
    prefix = scope.strip("/") + "/"
    return [path for path in tensors if prefix == "/" or path.startswith(prefix)]


def matching(tensors: Collection[str], pattern: str) -> list[str]:
    """`w` means the tensor and the scope of that name, `w.npy` only the tensor, `w/` only the scope.

    Failing those it is a glob. `*`, `?` and `[...]` stay within a component, and `**` is any number of components.
    """
    if not pattern:  # most likely a script's unset variable, which must not mean everything
        return []
    exact = find(tensors, pattern)
    literal = ([] if exact is None else [exact]) + under(tensors, pattern)
    if literal or not _GLOB.search(pattern):
        return literal
    parts = pattern.strip("/").split("/")
    if pattern.endswith(SUFFIX):
        return [path for path in tensors if _matches(parts, (path + SUFFIX).split("/"))]
    parts += ["*", "**"] if pattern.endswith("/") else ["**"]
    return [path for path in tensors if _matches(parts, path.split("/"))]


def _matches(parts: Sequence[str], components: Sequence[str]) -> bool:
    reached = [0]
    for part in parts:
        if part == "**":
            reached = list(range(reached[0], len(components) + 1))
        else:
            reached = [at + 1 for at in reached if at < len(components) and fnmatchcase(components[at], part)]
        if not reached:
            return False
    return reached[-1] == len(components)


def not_found(tensors: Collection[str], name: str, what: str = "no such tensor") -> NoSuchTensor:
    """The error for a name that matches no tensor, with a guess at what was meant."""
    import difflib

    if not name:
        return NoSuchTensor(EMPTY_NAME)
    bare = name.strip("/")
    if under(tensors, bare) and bare:
        advice = "It is a scope: name a tensor in it"
    elif _GLOB.search(bare) and (found := matching(tensors, bare)):
        advice = f"This takes one name and not a glob, such as {found[0]}"
    elif bare and "*" not in bare and (found := matching(tensors, "**/" + bare)):
        advice = f"Did you mean {found[0]}? A pattern that matches at any depth is '**/{bare}'"
    elif deeper := _at_any_depth(tensors, bare):
        advice = f"A * stays within one component, and ** is any number of them: write '{deeper}'"
    else:
        alike = [path for path in tensors if leaf(path)[:2] == leaf(bare)[:2]] if len(tensors) > 2000 else tensors
        close = difflib.get_close_matches(bare[:200], [path for path in alike if len(path) < 300][:2000], 1)
        advice = f"Did you mean {close[0]}?" if close else phrase("List them with: `tensors`")
    return NoSuchTensor(name, what, advice)


def _at_any_depth(tensors: Collection[str], glob: str) -> str | None:
    """A pattern that matches what `glob` would if a * crossed components, as it does in other tools."""
    for spelling in (glob, glob.removesuffix(SUFFIX).replace(".", "/")) if "*" in glob else ():
        parts = ["**" if part == "*" else part for part in spelling.split("/")]
        for candidate in ("/".join(parts), "/".join(["**", *parts])):
            if matching(tensors, candidate):
                return candidate
    return None
