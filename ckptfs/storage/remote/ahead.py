"""How far to read ahead.

Reads that follow one another are a run. Within a tensor, a run earns a window that grows fast and stops at the
tensor's end. Only a run of many small reads, as in a pass over many small tensors, earns any bytes beyond that.
"""

import threading
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

from ckptfs.storage import cache
from ckptfs.storage.remote.store import PAGE

_GROWTH = 8
_LARGEST_WINDOW = 64 << 20
# The kernel's own read-ahead arrives out of order by a few reads. Headers that lie far apart are no run.
_SLACK_IN_READS = 4
# A run that is no longer than this claims no share of the cache.
_LONGEST_GLANCE = 4 * PAGE


@dataclass(eq=False, slots=True)
class _Run:
    file: Hashable
    position: int
    length: int = 0
    # Earned by the latest reads in a row that left nothing of their tensor.
    beyond: int = 0
    is_streaming: bool = False
    # `_clock` at its last read.
    last_read: int = 0


_lock = threading.Lock()
# The latest first.
_runs: deque[_Run] = deque(maxlen=64)
# Bytes read so far, by all runs.
_clock = 0


def window(file: Hashable, start: int, stop: int, end: int, needed: int) -> int:
    """Note a read, of a tensor that goes on to `end`. Returns how many more bytes should be on their way.

    `needed` of them are certain to be read.
    """
    global _clock
    with _lock:
        run = _run_at(file, start, slack=max(PAGE, _SLACK_IN_READS * (stop - start)))
        earned = max(needed, _GROWTH * run.length if stop < end else run.beyond)
        new = max(stop - max(start, run.position), 0)
        _clock += stop - start
        run.position, run.length, run.last_read = max(run.position, stop), run.length + new, _clock
        run.beyond = 0 if stop < end else run.beyond + min(new, PAGE)
        run.is_streaming = (run.length if stop < end else run.beyond) > _LONGEST_GLANCE
        return min(earned, _share()) if earned > PAGE else earned


def _run_at(file: Hashable, start: int, slack: int) -> _Run:
    for run in _runs:
        if run.file is file and abs(run.position - start) <= slack:
            _runs.remove(run)
            break
    else:
        run = _Run(file, start)
    _runs.appendleft(run)
    return run


def _share() -> int:
    """Runs share the cache, so that what one has fetched is not pushed out by the others before it is read."""
    capacity = cache.capacity()
    streams = sum(run.is_streaming and _clock - run.last_read < capacity for run in _runs)
    return min(capacity // (3 * max(streams, 1)), _LARGEST_WINDOW)
