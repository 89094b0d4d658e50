"""Settings for a process that is ckptfs's own: a command or a daemon, never a user of the Python API."""

import gc
import os


def tune_process() -> None:
    # Commands multiply only small matrices, and starting BLAS's threads takes time and memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # An index is very many objects and no cycles. At the usual threshold, a third of opening it is spent looking.
    gc.set_threshold(100_000)
