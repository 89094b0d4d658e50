"""Settings for a process that is ckptfs's own: a command or a daemon, never a user of the Python API."""

import gc
import os

_MANY_TENSORS = 30_000
# glibc's M_ARENA_MAX, M_MMAP_THRESHOLD and M_TRIM_THRESHOLD, with their values.
_MALLOC_OPTIONS = {-8: 1, -3: 2 << 20, -1: 4 << 20}


def tune_process() -> None:
    # Commands multiply only small matrices, and starting BLAS's threads takes time and memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # An index is very many objects and no cycles. At the usual threshold, a third of opening it is spent looking.
    gc.set_threshold(100_000, 100)


def tune_for(tensors: int) -> None:
    """With very many, tables of megabytes come and go, and malloc would keep their room for each thread."""
    if tensors > _MANY_TENSORS:
        import ctypes

        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            for option in _MALLOC_OPTIONS.items():
                mallopt(*option)
