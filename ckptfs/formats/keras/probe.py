"""Trying the risky work in another process first.

The HDF5 library trusts a file's heap of variable-length data, and the objects that it is asked to copy. If they are
damaged it can crash, spin or take all memory, and a mount would go with it. `probe_child` is that other process.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping

from ckptfs import storage
from ckptfs.errors import Damaged
from ckptfs.messages import phrase

# The probe_child's exit status for damage that it found without crashing. Its output is the message.
FOUND_DAMAGE = 3


def probe(path: str, part: Mapping[str, object]) -> None:
    """Raises Damaged if the file at `path` cannot stand `part`. Any other failure is left to the real thing."""
    program = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; from {__package__}.probe_child import main; main()"
    )
    request = json.dumps({"path": storage.with_secrets(path), **part}).encode()
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread would count against its memory
    result = subprocess.run([sys.executable, "-I", "-c", program], input=request, capture_output=True, env=environment)
    if result.returncode == FOUND_DAMAGE:
        raise Damaged(json.loads(result.stdout))
    if result.returncode < 0:
        raise Damaged(
            path,
            "damaged so that the HDF5 library crashes or hangs on it",
            phrase("Copy or download it again, or save its numbers with: `ckptfs convert`"),
        )
