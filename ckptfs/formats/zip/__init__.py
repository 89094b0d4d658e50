"""Zip archives, which hold PyTorch, npz and Keras checkpoints: `archive` reads them and `writer` writes them."""

from ckptfs.storage import Source

LOCAL_MAGIC = b"PK\3\4"
END_MAGIC = b"PK\5\6"


def is_zip(file: Source) -> bool:
    """Whether `file` starts as an archive does. It may still be cut short."""
    return file.read(0, 4) in (LOCAL_MAGIC, END_MAGIC)
