"""What the files of a sharded PyTorch set are called.

pytorch_model.bin.index.json         pytorch_model-00001-of-00002.bin
pytorch_model.bin.index.fp16.json    pytorch_model.fp16-00001-of-00002.bin
"""

import re

from ckptfs.regexes import lazy_regex

SHARD_SUFFIX = ".bin"
_INDEX = lazy_regex(r"(.*)\.bin\.index(\.[\w-]+)?\.json", re.DOTALL)


def is_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def set_stem(index: str) -> str:
    """What the names of an index's shards start with."""
    return _INDEX.sub(r"\1\2", index)
