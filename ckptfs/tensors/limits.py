"""Bounds on what a file may claim. They are far above real use, and are checked before anything is allocated."""

import math
from collections.abc import Sequence

from ckptfs.errors import FormatError

TENSORS = 5_000_000
GRAPH_NODES = 4 * TENSORS
SHARDS = 20_000
KEY_BYTES = 65_536
DEPTH = 4_096
RANK = 64
INDEX_BYTES = 1 << 30
BLOCK_BYTES = 256 << 20
# Protobuf's own limit, and so that of a tensor in a V1 checkpoint.
MESSAGE_BYTES = 1 << 31
STATE_FILE_BYTES = 16 << 20
SAFETENSORS_HEADER_BYTES = 100_000_000
GGUF_HEADER_BYTES = 256 << 20
GGUF_KEYS = 1_000_000
GGUF_ALIGNMENT = 1 << 21
JSON_SIDE_FILE_BYTES = 64 << 20
# Deeper than this, a value of metadata is not looked into.
METADATA_DEPTH = 64
NPY_HEADER_BYTES = 65_536
TENSOR_BYTES = 1 << 50


def check(what: str, claimed: int, limit: int) -> None:
    if claimed > limit:
        raise FormatError(f"{what} is {claimed:,}, over the limit of {limit:,}")


def check_shape(name: str, shape: Sequence[int], itemsize: int) -> None:
    if len(shape) > RANK:
        raise FormatError(name, f"has {len(shape):,} axes, over the limit of {RANK}")
    # Zero lengths are left out, because NumPy refuses a huge axis even in an empty array.
    if shape and (min(shape) < 0 or math.prod(filter(None, shape)) * (itemsize or 1) > TENSOR_BYTES):
        raise FormatError(name, f"claims the impossible shape {list(shape)}")
