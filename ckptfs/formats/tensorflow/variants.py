"""Variant tensors, such as an iterator's state. They are only ever checked and copied.

    for each element: varint length | serialized value | masked running CRC, u32

The running CRC takes each length as u64, then the value, then the stored CRC.
"""

from ckptfs.errors import Damaged, FormatError
from ckptfs.formats.tensorflow import checksum
from ckptfs.formats.tensorflow.table import read_varint
from ckptfs.storage import Source
from ckptfs.tensors.ranges import Range, Sized


def variant_crc(stored: Source) -> int | None:
    """None if `stored` is not a row of elements."""
    crc = position = 0
    while position < stored.size:
        try:
            length, width = read_varint(stored.read(position, 10), 0)
        except FormatError:
            return None
        position += width
        if position + length + 4 > stored.size:
            return None
        crc = checksum.extend(crc, length.to_bytes(8, "little"))
        for chunk in Range(stored, position, length + 4).chunks():
            crc = checksum.extend(crc, chunk)
        position += length + 4
    return crc


class CheckedVariant(Sized):
    def __init__(self, damage: str, stored: Source, crc: int) -> None:
        super().__init__(stored.size)
        self._damage, self._stored, self._crc, self._passed = damage, stored, crc, False

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.verify()
        self._stored.read_into(offset, buffer)

    def verify(self) -> None:
        if not self._passed and variant_crc(self._stored) != self._crc:
            raise Damaged(self._damage)
        self._passed = True
