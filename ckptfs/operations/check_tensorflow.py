"""Having TensorFlow's own reader read a checkpoint.

It runs as a process of its own: TensorFlow keeps 500 MB once imported, and aborts on some damaged files.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from ckptfs import storage
from ckptfs.errors import Refused, Unavailable, import_extra
from ckptfs.formats.interface import Checkpoint
from ckptfs.messages import phrase
from ckptfs.storage import progress

_READER = "ckptfs.operations.check_tensorflow_child"


def _prefix(checkpoint: Checkpoint) -> str:
    """What to give TensorFlow, if it can be asked at all."""
    name, prefix = checkpoint.location.name, checkpoint.tensorflow_prefix()
    if prefix is None:
        raise Refused(
            name, f"TensorFlow does not read this format ({checkpoint.kind})", phrase("Leave out `--tensorflow`")
        )
    if storage.is_remote(prefix):
        raise Refused(name, "TensorFlow is given only local files", phrase("Download it, or leave out `--tensorflow`"))
    if not sys.modules.get("tensorflow") and not importlib.util.find_spec("tensorflow"):
        import_extra("tensorflow", "tensorflow", phrase("`check --tensorflow`"))
    return prefix


def complaints(checkpoint: Checkpoint) -> list[tuple[str | None, str]]:
    """What TensorFlow cannot read: the key, or None for the whole checkpoint, and its reason."""
    command = [sys.executable, "-m", _READER, _prefix(checkpoint)]
    # `-m` imports from the working directory, which therefore must not be the user's.
    directory, environment = Path(__file__).parents[2], os.environ | {"TF_CPP_MIN_LOG_LEVEL": "2"}
    sizes = {tensor.key: tensor.nbytes for tensor in checkpoint.tensors.values()}
    progress.start("Reading with TensorFlow", sum(sizes.values()))
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, cwd=directory, env=environment
        ) as reader,
    ):
        found, key, has_begun = [], None, False
        try:
            for key, reason in _reports(reader.stdout or ()):
                has_begun = True
                progress.advance(0 if reason or key is None else sizes.get(key, 0))
                found += [(key, reason)] if reason else []
        except BaseException:
            reader.kill()
            raise
        if status := reader.wait():
            log.seek(max(log.seek(0, os.SEEK_END) - 1000, 0))
            last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            if not has_begun:
                raise Unavailable(
                    f"TensorFlow cannot be imported ({last_words})",
                    hint=phrase("Repair it, or leave out `--tensorflow`"),
                )
            found.append((key, f"its process ended with status {status} and read no further. {last_words}".strip()))
    return found


def _reports(lines: Iterable[bytes]) -> Iterator[tuple[str | None, str | None]]:
    """Anything else on its output is some library's chatter."""
    return (tuple(json.loads(line[len(_READER) :])) for line in lines if line.startswith(_READER.encode()))
