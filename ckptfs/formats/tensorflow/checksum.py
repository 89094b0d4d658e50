"""CRC-32C, and the masked form in which TensorFlow stores it."""

from ckptfs.storage.crc32c import crc32c
from ckptfs.storage.source import Bytes

_MASK_DELTA = 0xA282EAD8


def extend(crc: int, data: Bytes) -> int:
    return crc32c(data, crc)


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def unmask(masked: int) -> int:
    rotated = (masked - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF
