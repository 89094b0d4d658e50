"""The process that `probe` starts."""

import json
import os
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

from ckptfs import storage
from ckptfs.errors import Damaged, FormatError
from ckptfs.formats.keras.layer_names import read_attributes
from ckptfs.formats.keras.metadata import read_metadata
from ckptfs.formats.keras.probe import FOUND_DAMAGE
from ckptfs.formats.keras.rebuild import Item, rebuilt
from ckptfs.formats.keras.weights import Weights
from ckptfs.tensors.dtypes import DTYPES
from ckptfs.tensors.ranges import Zeros
from ckptfs.tensors.strings import strings_of
from ckptfs.tensors.tensor import Tensor

# Of processor time inside one call of the library that reads and writes nothing.
_PATIENCE_SECONDS = 3
# Beyond a few times the size of the file.
_MEMORY_BYTES = 512 << 20
_NEW_VALUE = Tensor(DTYPES["uint8"], (0,), Zeros(0))


def main() -> None:
    request = json.load(sys.stdin)
    file = storage.open_file(storage.name_of(request["path"]))
    _set_limits(_MEMORY_BYTES + 4 * file.size)
    try:
        _perform(Weights(file, verify=False, probes=False), request)
    except (Damaged, FormatError) as error:
        print(json.dumps(str(error)), flush=True)
        os._exit(FOUND_DAMAGE)
    finally:
        # After any other failure too: Python drops its handlers as it shuts down, and the timer would then be fatal.
        os._exit(0)


def _perform(weights: Weights, request: dict[str, Any]) -> None:
    if "names" in request:
        read_attributes(weights.hdf5)
        return
    if "metadata" in request:
        read_metadata(weights.hdf5)
        return
    if "strings" in request:
        strings_of(weights.tensors[request["strings"]]).widest()
        return
    items = [
        Item(key, _NEW_VALUE if copies is None else weights.tensors[copies], copies, replaces)
        for key, copies, replaces in request["items"]
    ]
    with rebuilt(weights, items, request["places"], request["directory"], {}):
        pass


def _set_limits(memory: int) -> None:
    """Python runs a signal handler only between calls, so a call that spins lets the fatal timer run out."""
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, memory)):
        with suppress(ValueError, OSError):
            resource.setrlimit(limit, (most, most))
    signal.signal(signal.SIGALRM, lambda *_: signal.setitimer(signal.ITIMER_PROF, _PATIENCE_SECONDS))
    signal.setitimer(signal.ITIMER_PROF, _PATIENCE_SECONDS)
    signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
