"""Changing one value in a JSON document, and leaving the rest of its text as it is."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckptfs.errors import Refused
from ckptfs.formats.metadata import REMOVED, list_index
from ckptfs.regexes import lazy_regex

_SPACE = lazy_regex(r"[ \t\r\n\ufeff]*")
_INDENT = lazy_regex(r"(\r?\n)([ \t]+)\S")
_DECODER = json.JSONDecoder()


class _Member(NamedTuple):
    """One entry of an object or a list, by offsets in the text. In a list, the key takes no room."""

    key: str
    start: int
    key_end: int
    value_start: int
    end: int


def with_value(text: str, keys: Sequence[str], value: Any) -> str:
    """`text`, which is valid JSON, with `value` at `keys`. REMOVED deletes, and missing objects are made.

    The index after a list's last appends. Raises Refused where `keys` lead through a value that has no parts.
    """
    start = _skip(text, 0)
    end = _DECODER.raw_decode(text, start)[1]
    for depth, key in enumerate(keys):
        if text[start] not in "{[":
            raise Refused(f"{key} would be inside a value that is neither an object nor a list")
        members = _members(text, start)
        found = [index for index, member in enumerate(members) if member.key == key]
        if not found:
            return text if value is REMOVED else _added(text, start, end, members, keys[depth:], value)
        if value is REMOVED and depth == len(keys) - 1:
            text = _without(text, start, end, members, found[-1])
            return with_value(text, keys, REMOVED) if len(found) > 1 else text
        start, end = members[found[-1]].value_start, members[found[-1]].end
    is_one_line = text[start] in "{[" and end - start > 2 and "\n" not in text[start:end]
    return text[:start] + _written(text, start, value, is_one_line) + text[end:]


def _skip(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _members(text: str, opening: int) -> list[_Member]:
    members: list[_Member] = []
    position = _skip(text, opening + 1)
    while text[position] not in "}]":
        key, key_end, value_start = str(len(members)), position, position
        if text[opening] == "{":
            key, key_end = _DECODER.raw_decode(text, position)
            value_start = _skip(text, _skip(text, key_end) + 1)
        end = _DECODER.raw_decode(text, value_start)[1]
        members.append(_Member(key, position, key_end, value_start, end))
        position = _skip(text, end)
        if text[position] == ",":
            position = _skip(text, position + 1)
    return members


def _without(text: str, start: int, end: int, members: Sequence[_Member], index: int) -> str:
    if len(members) == 1:
        return text[: start + 1] + text[end - 1 :]
    if index:
        return text[: members[index - 1].end] + text[members[index].end :]
    return text[: members[0].start] + text[members[1].start :]


def _added(text: str, start: int, end: int, members: Sequence[_Member], keys: Sequence[str], value: Any) -> str:
    is_list = text[start] == "["
    if is_list and list_index(keys[0]) != len(members):
        raise Refused(f"that list has no item {keys[0]}", hint=f"To add one at its end, use {len(members)}")
    for key in reversed(keys[1:]):
        value = {key: value}
    if not members:
        return text[:start] + _written(text, start, [value] if is_list else {keys[0]: value}) + text[end:]
    last = members[-1]
    comma = text[members[-2].end : last.start] if members[1:] else "," + (text[start + 1 : last.start] or " ")
    key = "" if is_list else _written(text, start, keys[0]) + text[last.key_end : last.value_start]
    entry = key + _written(text, last.start, value, "\n" not in comma)
    # Keys that are sorted, as transformers writes them, stay so.
    names = [member.key for member in members]
    if not is_list and len(names) > 2 and names == sorted(names) and keys[0] < last.key:
        position = next(member.start for member in members if member.key > keys[0])
        return text[:position] + entry + comma + text[position:]
    return text[: last.end] + comma + entry + text[last.end :]


def _written(text: str, position: int, value: Any, is_one_line: bool = False) -> str:
    """`value` in the style of `text`, for the line that `position` is on."""
    indent = None if is_one_line else _INDENT.search(text)
    written = json.dumps(value, ensure_ascii=text.isascii(), indent=indent[2] if indent else None)
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return written.replace("\n", indent[1] + line[: _skip(line, 0)]) if indent else written
