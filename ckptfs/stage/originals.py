"""What the checkpoint's tensors were when edits to them were staged.

If the checkpoint's files are touched or replaced later, these notes tell whether the edits still meet the same tensors.
"""

import json
import zlib
from collections.abc import Mapping
from functools import lru_cache
from itertools import chain, repeat
from typing import Literal, NamedTuple

from ckptfs import storage
from ckptfs.errors import CkptfsError
from ckptfs.stage.journal import DamagedStage, Journal
from ckptfs.stage.nodes import Nodes
from ckptfs.stage.rows import MOST_ROWS, packed, texts_in
from ckptfs.stage.table import NodeTable
from ckptfs.storage import File, Source
from ckptfs.tensors.paths import SUFFIX, encode, is_tensor_file
from ckptfs.tensors.tensor import Shape, Tensor
from ckptfs.text import format_shape

# A sample is this many bytes from the start, the middle and the end.
_WINDOW = 4096

# The checksum that the format stores, one of all the bytes, one of a sample, or none.
Method = Literal["stored", "all", "sample", "none"]


class Original(NamedTuple):
    # Its dtype and shape, such as `float32[4,3]`.
    signature: str
    method: Method
    checksum: int | None


def paths_used_by(*states: Nodes) -> dict[str, bool]:
    """Each path that these edits take or fill, and whether a written value replaces the one that it had."""
    paths: dict[str, bool] = {}
    tables = list(map(NodeTable.of, states))
    for table in tables:
        paths.update(zip(chain(table.plain, filter(None, table.plain.values())), repeat(False)))
    for table in tables:
        for name, node in table.others.items():
            is_written = False
            if node:
                is_written = node.value.file is not None
                for path in (*node.value.paths_read, node.origin):
                    if path is not None:
                        paths[path] = is_written or paths.get(path, False)
            if is_tensor_file(name):
                path = name[: -len(SUFFIX)]
                paths[path] = is_written or paths.get(path, False)
    return paths


def checksum_of(tensor: Tensor, method: Method) -> int | None:
    """None if it cannot be had that way."""
    return _checksum(_as_stored(tensor), method)


def _checksum(data: Source, method: Method) -> int | None:
    if method in ("stored", "none"):
        return data.stored_checksum() if method == "stored" else None
    size, checksum = data.size, 0
    try:
        if method == "sample":
            for offset in (0, size // 2, max(size - _WINDOW, 0)):
                checksum = zlib.crc32(data.read(offset, _WINDOW), checksum)
        else:
            for chunk in data.chunks():
                checksum = zlib.crc32(chunk, checksum)
    except CkptfsError:
        return None
    return checksum


def _as_stored(tensor: Tensor) -> Source:
    return packing.data if (packing := tensor.packing) else tensor.data


class _Observer:
    """Small tensors that lie side by side, as the scales of a quantized model do, are read together."""

    def __init__(self, is_remote: bool) -> None:
        self._is_remote = is_remote
        # The last read.
        self._file: File | None = None
        self._start, self._bytes = 0, b""

    def observe(self, tensor: Tensor, is_overwritten: bool) -> str:
        """The JSON of its Original.

        Only a tensor that is overwritten is worth reading whole: moving or removing one must stay quick.
        """
        method: Method = "none"
        data, checksum = _as_stored(tensor), tensor.data.stored_checksum()
        if checksum is not None:
            method, checksum = "stored", checksum if data is tensor.data else data.stored_checksum()
        elif is_overwritten and not self._is_remote:
            method, checksum = "all", _checksum(data, "all")
        elif not self._is_remote and tensor.dtype.itemsize and (extent := data.extent()):
            method, size = "all" if tensor.nbytes <= 3 * _WINDOW else "sample", data.size
            checksum = self._of_run(*extent, size) if method == "all" and size < _WINDOW else _checksum(data, method)
        signature = _signature(tensor.dtype.name, tensor.shape)
        return f'[{signature},"none",null]' if checksum is None else f'[{signature},"{method}",{checksum}]'

    def _of_run(self, file: File, start: int, size: int) -> int | None:
        if file is not self._file or not 0 <= start - self._start <= len(self._bytes) - size:
            try:
                self._file, self._start, self._bytes = file, start, file.read(start, _WINDOW)
            except CkptfsError:
                return None
        run = self._bytes[start - self._start : start - self._start + size]
        return zlib.crc32(run) if len(run) == size else None


@lru_cache(maxsize=256)
def _signature(dtype: str, shape: Shape) -> str:
    return json.dumps(dtype + format_shape(shape))


class Originals:
    """The journal's table `originals`. A stage may lack it, or some of its rows: older releases write none."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._is_remote = storage.is_remote(journal.setting("checkpoint") or "")
        self._fingerprint = journal.setting("fingerprint")
        # An older release may have started the stage over on another checkpoint, and left the table behind.
        self._is_started = self._fingerprint is not None and journal.setting("originals_of") == self._fingerprint
        try:
            rows = journal.rows("SELECT path, original FROM originals") if self._is_started else []
            self._texts: dict[str, str] = dict(texts_in(rows))
        except (ValueError, TypeError) as error:
            raise DamagedStage.of(error, journal.path) from None

    def get(self, path: str) -> Original | None:
        try:
            return Original(*json.loads(self._texts[path])) if path in self._texts else None
        except (ValueError, TypeError) as error:
            raise DamagedStage.of(error, self._journal.path) from None

    def observe(self, base: Mapping[str, Tensor], paths: Mapping[str, bool]) -> dict[str, str]:
        """The rows that are lacking for `paths`, which are as `paths_used_by` gives them. It reads tensors."""
        observe, known = _Observer(self._is_remote).observe, self._texts
        return {
            path: observe(base[path], is_overwritten)
            for path, is_overwritten in paths.items()
            if path in base and (path not in known or (is_overwritten and self._is_partial(path)))
        }

    def _is_partial(self, path: str) -> bool:
        known = self.get(path)
        return known is None or known.method in ("sample", "none")

    def write(self, rows: Mapping[str, str]) -> None:
        """The journal's part of adding rows. Call `written` once its transaction has succeeded."""
        if not self._is_started:
            self._journal.alter("DROP TABLE IF EXISTS originals")
            self._journal.alter("CREATE TABLE originals (path BLOB PRIMARY KEY, original TEXT) WITHOUT ROWID")
            self._journal.set(originals_of=self._fingerprint)
        if len(rows) > max(MOST_ROWS, len(self._texts) // 8):
            self._journal.change("DELETE FROM originals")
            self._journal.change("INSERT INTO originals VALUES (?, ?)", packed({**self._texts, **rows}.items()))
        else:
            self._journal.change("REPLACE INTO originals VALUES (?, ?)", ((encode(p), rows[p]) for p in rows))

    def written(self, rows: Mapping[str, str]) -> None:
        self._texts.update(rows)
        self._is_started = True
