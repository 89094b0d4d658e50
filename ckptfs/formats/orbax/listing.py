"""`_METADATA`, the JSON file that lists the leaves of an Orbax tree.

    {"tree_metadata": {"('a', '0')": {"key_metadata": [{"key": "a", "key_type": 2}, {"key": "0", "key_type": 1}],
                                      "value_metadata": {"value_type": "np.ndarray", ...}}, ...},
     "use_ocdbt": true, ...}

That is 400 bytes for a leaf of a large model, and ten objects once parsed. So it is written in batches of leaves,
and read so too if it is spelled as `json.dumps` spells it. Anything else, damage included, is parsed whole.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from ckptfs.formats.flax.pytree import DEPTH, Container, Keys
from ckptfs.formats.metadata import list_index
from ckptfs.formats.orbax.folder import Folder, kept_small
from ckptfs.formats.orbax.layout import METADATA
from ckptfs.regexes import lazy_regex
from ckptfs.storage import Source
from ckptfs.tensors import limits
from ckptfs.tensors.paths import encode
from ckptfs.tensors.ranges import Concatenation, Deferred, Memory, Range

# A leaf's `value_metadata`.
Entry = Mapping[str, Any]
T = TypeVar("T")

_INDEX_KEY, _NAME_KEY = 1, 2
_START = b'{"tree_metadata": {'
_LEAF = lazy_regex(
    rb'"([ !#-\[\]-~]*(?:\\(?:u[0-9a-f]{4}|["\\])[ !#-\[\]-~]*)*)": '
    rb'\{"key_metadata": \[\{([^\]]*)\}\], "value_metadata": \{([^}]*)\}\}(, |\})'
)
_BLOCK_BYTES = 1 << 20
_BATCH = 2048
_BACKSLASH = ord("\\")


class Listing(NamedTuple):
    entries: dict[Keys, Entry]
    lists: dict[Keys, Container]
    # The file up to the end of `tree_metadata`, and the fields beside that.
    head: Source
    fields: dict[str, Any]


def read_listing(folder: Folder) -> Listing:
    """Raises KeyError, TypeError, ValueError or AttributeError for JSON that is not what Orbax writes."""
    try:
        listing = _read_as_usually_spelled(folder.json_source(METADATA))
    except (KeyError, ValueError, RecursionError):
        listing = None
    listing = listing or _read_whole(folder.json(METADATA, partial(_once, {})))
    limits.check(f"{folder.directory}: the number of leaves", len(listing.entries), limits.TENSORS)
    limits.check(f"{folder.path(METADATA)}: the depth of a name", max(map(len, listing.entries), default=0), DEPTH)
    return listing


def _once(known: dict[object, dict[str, Any]], found: dict[str, Any]) -> dict[str, Any]:
    """One object for all that describe the same key or kind of value."""
    if len(found) == 2 and type(key := found.get("key")) is str and type(kind := found.get("key_type")) is int:
        return known.setdefault((key, kind), found)
    return known.setdefault(repr(found), found) if "skip_deserialize" in found else found


def _is_index(part: Mapping[str, Any]) -> bool:
    return part["key_type"] == _INDEX_KEY and list_index(str(part["key"])) is not None


def _read_whole(fields: dict[str, Any]) -> Listing:
    leaves = fields.pop("tree_metadata")
    head = Deferred(None, lambda: Memory(json.dumps({"tree_metadata": leaves})[:-1].encode()))
    listing = Listing({}, {}, head, fields)
    for found in leaves.values():
        parts, entry = found["key_metadata"], found["value_metadata"]
        keys = tuple([str(part["key"]) for part in parts])
        if not keys or keys in listing.entries:
            raise ValueError("a leaf has no name, or is listed twice")
        listing.entries[keys] = entry if isinstance(entry, dict) else dict(entry)
        listing.lists.update((keys[:depth], "list") for depth, part in enumerate(parts[:DEPTH]) if _is_index(part))
    return listing


def _read_as_usually_spelled(file: Source) -> Listing | None:
    """The text is cut into its innermost objects, and each different one is parsed once."""
    entries: dict[Keys, Entry] = {}
    lists: dict[Keys, Container] = {}
    indexes: set[bytes] = set()
    # Of two leaves with one label, JSON keeps the last.
    labels: set[int] = set()

    @cache
    def parsed(members: bytes) -> Any:
        return json.loads("{" + members.decode("ascii") + "}")

    @cache
    def key_in(members: bytes) -> str:
        if _is_index(part := parsed.__wrapped__(members)):
            indexes.add(members)
        return str(part["key"])

    if file.read(0, len(_START)) != _START:
        return None
    offset, count, is_last = len(_START), 0, False
    while not is_last:
        text, end = file.read(offset, _BLOCK_BYTES), 0
        while not is_last and (match := _LEAF.match(text, end)):
            label, members, entry, after = match.groups()
            keys = tuple(map(key_in, parts := members.split(b"}, {")))
            entries[keys], end, is_last = parsed(entry), match.end(), after == b"}"
            labels.add(hash(encode(json.loads(b'"%s"' % label)) if _BACKSLASH in label else label))
            count += 1
            if indexes and not indexes.isdisjoint(parts):
                lists.update((keys[:depth], "list") for depth, part in enumerate(parts[:DEPTH]) if part in indexes)
        if not end:
            return None
        offset += end
    rest = file.read(offset).decode()
    fields = {} if rest.rstrip(" \n") == "}" else json.loads("{" + rest[1:]) if rest.startswith(', "') else None
    if fields is None or "tree_metadata" in fields or not count == len(entries) == len(labels):
        return None
    return Listing(entries, lists, Range(file, 0, offset), fields)


def batched(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, _BATCH)):
        yield batch


def json_of_many(start: str, runs: Iterable[str], end: str) -> Source:
    """The text of an object or a list, from runs of its members."""
    texts = (", " + run if number else run for number, run in enumerate(runs))
    return kept_small(text.encode() for text in chain([start], texts, [end]))


def listed(entries: Iterable[tuple[Keys, Entry]], lists: set[Keys]) -> Source:
    """A new `Listing.head`."""
    quoted = cache(lambda key: json.dumps(repr(key))[1:-1])
    as_name = cache(lambda key: json.dumps({"key": key, "key_type": _NAME_KEY}))
    as_index = cache(lambda key: json.dumps({"key": key, "key_type": _INDEX_KEY}))
    depths = sorted(set(map(len, lists)))

    def run_of(batch: list[tuple[Keys, Entry]]) -> str:
        distinct = {id(entry): entry for _, entry in batch}
        values, texts = {identity: json.dumps(entry) for identity, entry in distinct.items()}, []
        for keys, entry in batch:
            parts = list(map(as_name, keys))
            for depth in depths:
                if depth < len(keys) and keys[:depth] in lists:
                    parts[depth] = as_index(keys[depth])
            label, value = ", ".join(map(quoted, keys)) + ("," if len(keys) == 1 else ""), values[id(entry)]
            texts.append(f'"({label})": {{"key_metadata": [{", ".join(parts)}], "value_metadata": {value}}}')
        return ", ".join(texts)

    return json_of_many(_START.decode(), map(run_of, batched(entries)), "}")


def metadata_file(head: Source, fields: Mapping[str, Any]) -> Source:
    return Concatenation([head, Memory(((", " if fields else "") + json.dumps(fields)[1:]).encode())])
