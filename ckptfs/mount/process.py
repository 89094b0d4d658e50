"""Settings for a process that is ckptfs's own: a command or a daemon, never a user of the Python API."""

import gc
import os

_MANY_TENSORS = 30_000
# glibc's numbers for the options of malloc.
_ARENA_MAX, _MMAP_THRESHOLD, _TRIM_THRESHOLD = -8, -3, -1


def tune_process() -> None:
    # Commands multiply only small matrices, and starting BLAS's threads takes time and memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # An index is very many objects and no cycles. At the usual threshold, a third of opening it is spent looking.
    gc.set_threshold(100_000, 100)


def share_one_heap() -> None:
    """The threads of libfuse take turns. With a heap each, a read would seldom get a buffer that is still cached."""
    _set_malloc({_ARENA_MAX: 1})


def tune_for(tensors: int) -> None:
    """With very many, tables of megabytes come and go, and malloc would keep their room for each thread."""
    if tensors > _MANY_TENSORS:
        _set_malloc({_ARENA_MAX: 1, _MMAP_THRESHOLD: 2 << 20, _TRIM_THRESHOLD: 4 << 20})


def _set_malloc(options: dict[int, int]) -> None:
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option in options.items():
            mallopt(*option)
