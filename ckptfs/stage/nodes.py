"""What stands at a name in the staged tree, and its form in the journal."""

import json
import re
from typing import Any, NamedTuple

from ckptfs.stage.blobs import BlobStore
from ckptfs.stage.content import Content


class Node(NamedTuple):
    """A tensor."""

    # The path in the checkpoint whose value it has, or a whole, valid .npy file.
    value: str | Content
    # The path in the checkpoint that it was moved from.
    origin: str | None = None
    # The dtype that it is to have, where that is not the dtype of the checkpoint's tensor.
    dtype: str | None = None
    # False for a command's value, which is kept in its stored dtype but is shown like any tensor.
    as_written: bool = True
    # For a tensor under a scratch name: the file that it was.
    parked_from: str | None = None


def encode_content(content: Content) -> str:
    return json.dumps(_content_fields(content))


def encode_node(node: Node | None) -> str | None:
    if node is None:
        return None
    value = node.value if isinstance(node.value, str) else _content_fields(node.value)
    return json.dumps([value, *node[1:]])


def decode_content(text: str, blobs: BlobStore) -> Content:
    return _content(json.loads(text), blobs)


def decode_node(text: str | None, blobs: BlobStore) -> Node | None:
    if text is None:
        return None
    value, *rest = json.loads(text)
    return Node(value if isinstance(value, str) else _content(value, blobs), *rest)


def _content_fields(content: Content) -> dict[str, Any]:
    pieces = [[start, stop, blob.name] for start, stop, blob in content.pieces]
    return {"size": content.size, "pieces": pieces} | ({"doubt": content.doubt} if content.doubt else {})


def _content(fields: dict[str, Any], blobs: BlobStore) -> Content:
    if not all(re.fullmatch("[0-9a-f]+", name) for _, _, name in fields["pieces"]):
        raise ValueError("not the name of a blob")
    pieces = tuple((start, stop, blobs.named(name)) for start, stop, name in fields["pieces"])
    return Content(fields["size"], pieces, fields.get("doubt"))
