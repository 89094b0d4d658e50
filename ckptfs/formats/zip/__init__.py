"""Zip archives, which hold PyTorch, npz and Keras checkpoints: `archive` reads them and `writer` writes them."""

from ckptfs.storage import Source

LOCAL_MAGIC = b"PK\3\4"
END_MAGIC = b"PK\5\6"
# In a local header.
_NAME_SIZE_OFFSET, _NAME_OFFSET = 26, 30


def is_zip(file: Source) -> bool:
    """Whether `file` starts as an archive does. It may still be cut short."""
    return file.read(0, 4) in (LOCAL_MAGIC, END_MAGIC)


def first_name(file: Source) -> bytes:
    """That of an archive's first member, without reading its directory."""
    return file.read(_NAME_OFFSET, int.from_bytes(file.read(_NAME_SIZE_OFFSET, 2), "little"))
