"""A staged tensor (`Node`), the kinds of value that it can have (`Value`), and their JSON in the journal.

A new kind of value is a subclass of `Value` and an entry in `_DECODERS`.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from json.encoder import encode_basestring_ascii
from typing import Any, Literal, NamedTuple

from ckptfs.errors import Stale
from ckptfs.stage.blobs import BlobStore
from ckptfs.stage.content import Content
from ckptfs.stage.value import Value, shared
from ckptfs.storage import Source
from ckptfs.tensors.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Stored(Value):
    """The value of one of the checkpoint's tensors."""

    path: str

    def tensor(self, base: Mapping[str, Tensor]) -> Tensor:
        if self.path not in base:
            raise Stale(self.path, "is no longer in the checkpoint")
        return base[self.path]

    def encode(self) -> str:
        return self.path

    @property
    def stored_path(self) -> str:
        return self.path


@dataclass(frozen=True, slots=True)
class Written(Value):
    """A whole, valid .npy file in the stage."""

    content: Content

    def tensor(self, base: Mapping[str, Tensor]) -> Tensor:
        return self.content.tensor

    def encode(self) -> dict[str, Any]:
        return _content_fields(self.content)

    @property
    def file(self) -> Content:
        return self.content


SideKind = Literal["file", "meta"]


@dataclass(frozen=True, slots=True)
class Side(Value):
    """The new bytes of a side file, or the new JSON of a value of metadata. It has a name from `side_name`.

    A version is text that is equal only for equal bytes, or None where there is no such file or value.
    """

    # None removes it. In a stage, though not in the preview of an edit, it is a Content.
    data: Source | None = field(compare=False)
    version: str | None
    # The version that the checkpoint had when this was staged.
    original: str | None

    def tensor(self, base: Mapping[str, Tensor]) -> Tensor:
        raise TypeError("a side file is not a tensor")

    def encode(self) -> dict[str, Any]:
        data = _content_fields(self.data) if isinstance(self.data, Content) else None
        return {"kind": "side", "data": data, "version": self.version, "original": self.original}

    @property
    def contents(self) -> tuple[Content, ...]:
        return (self.data,) if isinstance(self.data, Content) else ()


def side_name(kind: SideKind, path: str) -> str:
    """What the stage calls a side file or a value of metadata. No file in the tree can have such a name."""
    return f"\0{kind}/{path}\0"


def is_side(name: str) -> bool:
    return name.startswith("\0")


def side_path(name: str) -> str:
    """The `path` that `side_name` was given."""
    return name[:-1].partition("/")[2]


def _decode_linked(fields: Any, _: BlobStore) -> Value:
    from ckptfs.stage.computed import Linked  # few stages have these two kinds, which bring the recipes

    return Linked.decode(fields)


def _decode_computed(fields: Any, blobs: BlobStore) -> Value:
    from ckptfs.stage.computed import Computed

    return Computed.decode(fields, lambda value: _decode_value(value, blobs))


_DECODERS: dict[str, Callable[[Any, BlobStore], Value]] = {
    "stored": lambda path, _: Stored(shared(path)),
    "written": lambda fields, blobs: Written(_content(fields, blobs)),
    "linked": _decode_linked,
    "computed": _decode_computed,
    "side": lambda fields, blobs: Side(
        fields["data"] and _content(fields["data"], blobs), fields["version"], fields["original"]
    ),
}


class Node(NamedTuple):
    """The tensor at one name in the staged tree."""

    value: Value
    # The path in the checkpoint that it was moved from.
    origin: str | None = None
    # The dtype that it is to have, where that is not the dtype of the checkpoint's tensor.
    dtype: str | None = None
    # False for a command's value, which is kept in its stored dtype but is shown like any tensor.
    as_written: bool = True
    # For a tensor under a scratch name: the file that it was.
    parked_from: str | None = None


# By file name. None is a name at which there is no tensor.
Nodes = Mapping[str, Node | None]


def unedited(path: str) -> Node:
    """The checkpoint's tensor at `path`, as it is stored."""
    return Node(Stored(path), path)


def unedited_path(node: Node) -> str | None:
    """The `path` that `unedited` gives this node for, if any. A tensor that was only moved has such a node."""
    value, origin, dtype, as_written, parked_from = node
    is_plain = type(value) is Stored and value.path == origin and as_written and dtype is None and parked_from is None
    return origin if is_plain else None


def contents_of(nodes: Iterable[Node | None]) -> list[Content]:
    return [content for node in nodes if node and type(node.value) is not Stored for content in node.value.contents]


def encode_content(content: Content) -> str:
    return json.dumps(_content_fields(content))


_compact = json.JSONEncoder(separators=(",", ":")).encode


def encode_node(node: Node | None) -> str | None:
    if node is None:
        return None
    path = unedited_path(node)
    return _compact([node.value.encode(), *node[1:]]) if path is None else encode_basestring_ascii(path)


def decode_content(text: str, blobs: BlobStore) -> Content:
    return _content(json.loads(text), blobs)


def decode_node(text: str | None, blobs: BlobStore) -> Node | None:
    if text is None:
        return None
    if text.startswith('"'):
        return unedited(json.loads(text) if "\\" in text else text[1:-1])
    value, origin, dtype, *rest = json.loads(text)
    return Node(_decode_value(value, blobs), shared(origin), shared(dtype), *rest)


def _decode_value(value: Any, blobs: BlobStore) -> Value:
    kind = "stored" if isinstance(value, str) else dict(value).get("kind", "written")
    return _DECODERS[kind](value, blobs)


def _content_fields(content: Content) -> dict[str, Any]:
    pieces = [[start, stop, blob.name] for start, stop, blob in content.pieces]
    return {"size": content.size, "pieces": pieces} | ({"doubt": content.doubt} if content.doubt else {})


def _content(fields: dict[str, Any], blobs: BlobStore) -> Content:
    if not all(re.fullmatch("[0-9a-f]+", name) for _, _, name in fields["pieces"]):
        raise ValueError("not the name of a blob")
    pieces = tuple((start, stop, blobs.named(name)) for start, stop, name in fields["pieces"])
    return Content(fields["size"], pieces, fields.get("doubt"))
