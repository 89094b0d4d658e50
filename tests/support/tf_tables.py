"""Tables with valid checksums around any content, and V1 checkpoints written by TensorFlow."""

from ckptfs.formats.tensorflow import checksum
from ckptfs.formats.tensorflow.magic import FOOTER_SIZE, MAGIC
from ckptfs.formats.tensorflow.table import build_table, read_table, varint
from ckptfs.tensors.ranges import Memory
from tests.support.tf_oracle import tensorflow


def records_of(path):
    return list(read_table(Memory(path.read_bytes())))


def rewrite_table(path, change):
    path.write_bytes(build_table([(key, change(key, value)) for key, value in records_of(path)]))


def block_of(records):
    body = b"".join(b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in records)
    return body + bytes(4) + (1).to_bytes(4, "little")


def table_of(block, compression=0):
    """A table whose one data block is stored as the bytes `block`."""
    table = bytearray()

    def add(stored, kind=0):
        handle, stored = varint(len(table)) + varint(len(stored)), stored + bytes([kind])
        table.extend(stored + checksum.mask(checksum.extend(0, stored)).to_bytes(4, "little"))
        return handle

    data = add(block, compression)
    handles = add(block_of([])) + add(block_of([(b"\xff", data)]))
    return bytes(table) + handles.ljust(FOOTER_SIZE - len(MAGIC), b"\0") + MAGIC


def save_v1(path, tensors):
    """`tensors` lists (name, slice as TensorFlow spells it, value)."""
    tf = tensorflow()
    names, slices, values = zip(*tensors, strict=True)
    data = [tf.constant(value) for value in values]
    tf.raw_ops.SaveSlices(filename=str(path), tensor_names=names, shapes_and_slices=slices, data=data)
    return path
