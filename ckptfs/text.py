"""Wording that every layer's messages share."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from ckptfs.errors import UsageError
from ckptfs.regexes import lazy_regex

# Controls, line separators, the marks that reorder text, and the stand-ins for bytes that are not UTF-8.
_UNPRINTABLE = lazy_regex("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_URL_SECRETS = lazy_regex(
    r"(://)(?:[^\s/@:]*:[^\s@]*@|(?:(?<=http://)|(?<=https://))(?!query-)[^\s/]*@)?([^\s?]*)(?:\?\S*=\S*)?"
)
_DIGITS = lazy_regex(r"([0-9]{1,30})")


def printable(text: str) -> str:
    """`text` with everything that a terminal would obey, or a table would split at, escaped."""
    return text if text.isprintable() else _UNPRINTABLE.sub(_escape, text)


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else ascii(match[0])[1:-1]


def without_secrets(text: str) -> str:
    """For words that are not ours, or were never parsed: each URL in them loses its login and its query."""
    return _URL_SECRETS.sub(r"\1\2", text)


def typed_text(content: bytes) -> str:
    """The text of a file that someone wrote in any editor or spreadsheet, with plain line ends."""
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        text = content.decode("utf-16", "replace")
    else:
        try:
            text = content.decode()
        except UnicodeDecodeError:
            text = content.decode("cp1252", "replace")
    return re.sub("\r+\n?", "\n", re.sub("(?<![^\r\n])\ufeff", "", text))


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some(names: Iterable[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def parse_size(text: str) -> int:
    """Bytes in `64MB`, `1.5 GiB`, `5g` or `4096`."""
    match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text, re.IGNORECASE)
    if not match:
        raise UsageError(f"{text!r} is not a size", hint="Write it like 64MB or 2GiB")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    unit: int = (1024 if match[3] else 1000) ** power
    return int(float(match[1]) * unit)


def format_shape(shape: Sequence[int]) -> str:
    return f"[{','.join(map(str, shape))}]"


def natural_order(name: str) -> str:
    """A sort key that puts layer_2 before layer_10, and keeps a scope's members together."""
    # Many names share all but their last few components.
    return "\1".join(map(_with_sortable_numbers, name.rsplit("/", 3)))


@lru_cache(maxsize=4096)
def _with_sortable_numbers(part: str) -> str:
    """A number comes before any character, and a shorter number before a longer."""
    if "/" in part:
        return "\1".join(map(_with_sortable_numbers, part.split("/")))
    return _DIGITS.sub(lambda match: f"\0{chr(len(digits := match[0].lstrip('0')))}{digits}", part)
