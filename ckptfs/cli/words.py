"""Text as a shell reads it: into commands, and, while it is still being typed, into words."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckptfs.regexes import lazy_regex

# A quote may be left open.
_WORD = r"""(?:[^\s;'"\\]|\\.?|'[^']*'?|"(?:[^"\\]|\\.?)*"?)+"""
_TOKEN = lazy_regex(rf"(?P<skip>\\\n|#[^\n]*)|(?P<end>[;\n]|&&)|{_WORD}", re.DOTALL)
_PIECE = lazy_regex(r"""\\(.?)|'([^']*)('?)|"((?:[^"\\]|\\.?)*)("?)|[^\\'"]+""", re.DOTALL)
_SPECIAL = lazy_regex(r"[^\w/.,:+%@=-]")


class Command(NamedTuple):
    line: int
    # As typed, with their quotes.
    words: list[str]


def commands(text: str) -> Iterator[Command]:
    """A newline, `;` or `&&` ends each, unless it is quoted. The last may have no words."""
    command, line, counted_to = Command(1, []), 1, 0
    for token in _TOKEN.finditer(text):
        line, counted_to = line + text.count("\n", counted_to, token.start()), token.start()
        if token["end"]:
            yield command
            command = Command(line, [])
        elif not token["skip"]:
            command = command if command.words else Command(line, [])
            command.words.append(token[0].removesuffix("\\\n"))
    yield command


def unquoted(word: str) -> tuple[str, str]:
    """What a word spells so far, and the quote that is still open, if any."""
    text, quote = "", ""
    for piece in _PIECE.finditer(word):
        if piece[2] is not None:
            text, quote = text + piece[2], "" if piece[3] else "'"
        elif piece[4] is not None:
            text, quote = text + re.sub(r'\\([\\"$`])', r"\1", piece[4]), "" if piece[5] else '"'
        else:
            text += piece[0] if piece[1] is None else piece[1]
    return text, quote


def being_typed(line: str) -> tuple[list[str], str]:
    """The finished words of the last command, unquoted, and the word at the cursor as it was typed."""
    *finished, current = [*commands(line + "x")][-1].words or ["x"]
    return [unquoted(word)[0] for word in finished], current[:-1]


def insertions(word: str, fragment: str, candidates: Iterable[str]) -> Iterator[str]:
    """What readline is to put in place of `fragment`, the end of `word`, for the word to spell each candidate."""
    kept, quote = unquoted(word[: len(word) - len(fragment)])
    for candidate in candidates:
        rest = candidate[len(kept) :]
        if quote == "'":
            yield rest.replace("'", "'\\''")
        elif quote:
            yield re.sub(r'[\\"]', r"\\\g<0>", rest).replace("!", '"\\!"').replace("$", '"\\$"').replace("`", '"\\`"')
        else:
            yield _SPECIAL.sub(r"\\\g<0>", rest)
