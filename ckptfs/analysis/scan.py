"""One pass over many tensors, on two threads where that pays.

Reading and NumPy's loops release the GIL. Only the calling thread reports progress.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from threading import Event
from typing import TypeVar

import numpy as np

from ckptfs.storage import CHUNK, progress
from ckptfs.tensors.arrays import values
from ckptfs.tensors.layout import Array
from ckptfs.tensors.tensor import Tensor

Result = TypeVar("Result")

_THREADS = 2
# On less, the threads would mostly wait for each other.
_WORTH_A_THREAD = CHUNK // 2
_REPORT_SECONDS = 0.1


def scan(label: str, tensors: Mapping[str, Tensor], work: Callable[[str], Result]) -> dict[str, Result]:
    """`work` for each path, in the order given. It should count the tensor's bytes as progress."""
    return scan_sizes(label, {path: tensor.nbytes for path, tensor in tensors.items()}, work)


def scan_sizes(label: str, sizes: Mapping[str, int], work: Callable[[str], Result]) -> dict[str, Result]:
    progress.start(label, sum(sizes.values()))
    large = sorted((path for path in sizes if sizes[path] >= _WORTH_A_THREAD), key=lambda path: -sizes[path])
    done = _on_threads(deque(large), work) if len(large) > 1 else {}
    return {path: done[path] if path in done else work(path) for path in sizes}


def _on_threads(waiting: deque[str], work: Callable[[str], Result]) -> dict[str, Result]:
    results: dict[str, Result] = {}
    stop, reported = Event(), 0
    tallies = [progress.Progress(is_cancelled=stop.is_set) for _ in range(_THREADS)]

    def drain(tally: progress.Progress) -> None:
        with progress.watched_by(tally):
            while not stop.is_set():
                try:
                    path = waiting.popleft()
                except IndexError:
                    return
                results[path] = work(path)

    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            running = {pool.submit(drain, tally) for tally in tallies}
            while running:
                ended, running = wait(running, _REPORT_SECONDS, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                done = sum(tally.done for tally in tallies)
                progress.advance(done - reported)
                reported = done
        finally:
            stop.set()
    return results


def is_numeric(tensor: Tensor) -> bool:
    return tensor.dtype.kind not in ("string", "opaque")


def numbers(tensor: Tensor) -> Iterator[Array]:
    """A numeric tensor's values in flat blocks, counted as progress. Each may be overwritten by the next."""
    for block in values(tensor):
        # NumPy has fast loops for neither of these.
        if block.dtype == np.float16:
            block = block.astype(np.float32)
        elif block.dtype == np.bool_:
            block = (block.view(np.uint8) != 0).view(np.uint8)
        yield block
        progress.advance(block.size * tensor.dtype.itemsize)


def reals(tensor: Tensor) -> Iterator[Array]:
    """As `numbers`, with complex ones as their magnitudes."""
    return map(np.abs, numbers(tensor)) if tensor.dtype.kind == "complex" else numbers(tensor)


def index_of(flat: int, tensor: Tensor) -> list[int]:
    return [int(index) for index in np.unravel_index(flat, tensor.shape)]
