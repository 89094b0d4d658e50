"""CRC-32C, by google-crc32c, which is the faster, or by fastcrc, which has wheels for musl."""

import warnings
from importlib.util import find_spec

from ckptfs.storage.source import Bytes

try:
    with warnings.catch_warnings():
        if find_spec("fastcrc"):
            warnings.simplefilter("error", RuntimeWarning)  # it warns where it would run as plain Python
        import google_crc32c

    def crc32c(data: Bytes, before: int = 0) -> int:
        """`before` is the checksum of what precedes `data`."""
        return int(google_crc32c.extend(before, data))

except (ImportError, RuntimeWarning):
    from fastcrc.crc32 import iscsi

    def crc32c(data: Bytes, before: int = 0) -> int:
        return int(iscsi(data, before))
