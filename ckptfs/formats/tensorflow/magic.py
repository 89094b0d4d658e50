"""Recognising a TensorFlow table by its end. Every path is tried so, which is why this is apart from the reader."""

from ckptfs.storage import Source

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
FOOTER_SIZE = 48


def is_table(file: Source) -> bool:
    return file.size >= FOOTER_SIZE and file.read(file.size - len(MAGIC)) == MAGIC
