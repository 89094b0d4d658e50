"""A file of old and new names: JSON, or two columns however people and spreadsheets separate them."""

import ast
import csv
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ckptfs.errors import CkptfsError, UsageError
from ckptfs.operations.rename import MapNames
from ckptfs.regexes import lazy_regex
from ckptfs.text import typed_text
from ckptfs.workspace import Workspace

Pair = tuple[str, str]

_LARGEST = 64 << 20
_OLD = lazy_regex(r"(old|from|source|src|before|original|current)([ _-]?(name|path|key)s?)?|name|path|key", re.I)
_NEW = lazy_regex(r"(new|to|target|dest|dst|destination|after|renamed)([ _-]?(name|path|key)s?)?", re.I)
# Blank, a comment, a code fence, a spreadsheet's empty row, a rule under a heading, or Excel's separator note.
_NO_CONTENT = lazy_regex(r"[\s,;|:\"-]*|\s*(#|// |```).*|\"?sep=.\"?")
_COMMENT = lazy_regex(r"\s+#(\s.*)?$")
_NOT_JSON = lazy_regex(r"^[ \t]*(#|// |```).*|[ \t]// .*", re.MULTILINE)
_ARROW = lazy_regex("-+>|=>|→")
_ASSIGNMENT = lazy_regex(r":\s|(?<=['\"]):|=")
_SEPARATORS = "\t,;|"
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"


def read_map(workspace: Workspace, path: str) -> dict[str, str]:
    """Read a map file, and return each old path's new one."""
    with open(path, "rb") as file:
        content = file.read(_LARGEST + 1)
    names = MapNames(workspace)
    try:
        text = typed_text(content)
        if len(content) > _LARGEST or "\0" in text:
            raise UsageError("is not a list of names", hint="Write an old and a new name on each line")
        bare = _NOT_JSON.sub("", text)
        pairs = list(_json_pairs(bare) if re.match(r"\s*(\{|\[\s*[\[{(\]])", bare) else _table_pairs(text, names))
        if not pairs:
            raise UsageError("has no renames", hint="Write an old and a new name on each line")
        return names.moves(pairs)
    except CkptfsError as error:
        raise type(error)(path, error) from None


class _Heading(NamedTuple):
    """How many lines a title and a heading take, how many columns there are, and which two matter."""

    lines: int = 0
    columns: int = 2
    old: int = 0
    new: int = 1


def _table_pairs(text: str, names: MapNames) -> Iterator[Pair]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if not _NO_CONTENT.fullmatch(line)]
    heading = _find_heading([line for _, line in lines], names)
    for number, line in lines[heading.lines :]:
        readings = list(_readings(line, heading))
        if not readings:
            raise UsageError(f"line {number}: {line.strip()[:80]!r} is not two names", hint="Write it like: old new")
        # Names may hold any separator, so the reading that counts is the one that begins with a known name.
        old, new = next((pair for pair in readings if names.knows(pair[0])), readings[0])
        if names.knows(old):
            yield old, new
        elif not (heading.lines and _OLD.fullmatch(old) and _NEW.fullmatch(new)):  # joined files repeat theirs
            raise UsageError(f"line {number}: {names.unknown(old)}")


def _find_heading(lines: list[str], names: MapNames) -> _Heading:
    for count, line in enumerate(lines, 1):
        for cells in _cells(line):
            if any(map(names.knows, cells)):
                return _Heading()
            old, new = ([at for at, cell in enumerate(cells) if side.fullmatch(cell)] for side in (_OLD, _NEW))
            if len(old) == len(new) == 1:
                return _Heading(count, len(cells), old[0], new[0])
    return _Heading()


def _readings(line: str, heading: _Heading) -> Iterator[Pair]:
    """The ways in which a line gives two names, the likeliest first."""
    for cells in _cells(line, keep_empty=heading.columns > 2):
        if max(heading.old, heading.new) < len(cells) <= heading.columns:
            old, new = cells[heading.old], cells[heading.new]
            # A separator in the new name alone is a third column, unless it is quoted.
            is_whole = set(_SEPARATORS).intersection(new) <= set(old) or any(q + new in line for q in _QUOTES)
            if old and new and is_whole:
                yield old, new


def _cells(line: str, keep_empty: bool = False) -> Iterator[list[str]]:
    for cells in _splits(_COMMENT.sub("", line).strip(" ")):
        names = [_unquoted(cell.strip()) for cell in cells]
        yield names if keep_empty else list(filter(None, names))


def _splits(line: str) -> Iterator[list[str]]:
    yield _ARROW.split(line.removesuffix(","))
    for separator in _SEPARATORS:
        with suppress(csv.Error):
            yield next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    yield _ASSIGNMENT.split(line.removesuffix(","))
    # Not `old ->`, whose new name is missing.
    if not re.search(r"\s(-+>|=>|→|[=:,;|])$", line):
        yield line.split()
        with suppress(ValueError):
            yield shlex.split(line)


def _unquoted(cell: str) -> str:
    return cell[1:-1] if len(cell) > 1 and cell[0] in _QUOTES and cell[-1] in _QUOTES else cell


class _Object(list[tuple[Any, Any]]):
    """A JSON object's members, with any repeated name kept."""


def _json_pairs(text: str) -> Iterator[Pair]:
    """An object of old name to new, or a list of pairs or of objects with `from` and `to`."""
    document = _parsed(text)
    for entry in document:
        if isinstance(entry, _Object):
            fields = [[value for key, value in entry if side.fullmatch(str(key))] for side in (_OLD, _NEW)]
            entry = entry[0] if len(entry) == 1 else [*fields[0], *fields[1]] if all(fields) else entry
        match entry:
            case [str(old), str(new)]:
                yield old, new.strip()
            case _:
                raise UsageError(f"{str(entry)[:80]} is not two names", hint='Write the file like: {"old": "new"}')


def _parsed(text: str) -> list[Any]:
    try:
        with suppress(json.JSONDecodeError):
            return list(json.loads(text, object_pairs_hook=_Object))
        try:
            # Written by hand, it may have Python's quotes or a final comma.
            return list(_literal(ast.parse(text.strip(), mode="eval").body))
        except (SyntaxError, ValueError, TypeError):
            # One value on each line, or else the error is best told as JSON's.
            lines = [line for line in text.split("\n") if line.strip()]
            is_by_line = len(lines) > 1 and all(line.rstrip().endswith(("}", "]")) for line in lines)
            return list(json.loads(f"[{','.join(lines)}]" if is_by_line else text, object_pairs_hook=_Object))
    except (ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"is not valid JSON ({error})") from None


def _literal(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Dict):
        return _Object(zip(map(_literal, node.keys), map(_literal, node.values), strict=True))
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(element) for element in node.elts]
    if isinstance(node, ast.Constant):
        return node.value
    raise ValueError
