"""Making requests: all run on fsspec's one event loop, each with a time limit, and passing faults are retried."""

import asyncio
import concurrent.futures
import math
import random
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from itertools import count
from typing import Any, NamedTuple, TypeVar

from ckptfs.errors import CkptfsError, NotFound, Stale, StorageError, Unreachable
from ckptfs.storage import progress
from ckptfs.storage.remote.store import Fault, Store
from ckptfs.text import without_secrets

T = TypeVar("T")


class Patience(NamedTuple):
    tries: int
    # For one try, besides the time that its bytes may take. No new try begins after this long.
    seconds: float


USUAL = Patience(6, 30.0)
ONCE = Patience(1, 300.0)
# For status, which must answer while the server is down.
BRIEF = Patience(1, 2.0)
FIRST_PAUSE_SECONDS = 0.2
PULSE_SECONDS = 15.0
_SLOWEST_BYTES_PER_SECOND = 10_000


class Denied(StorageError):
    """Servers that let nobody list also say this of files that do not exist."""


async def persist(
    store: Store, name: str, attempt: Callable[[], Awaitable[T]], size: int = 0, patience: Patience = USUAL
) -> T:
    """The result of `attempt`, which moves about `size` bytes. Every failure is a CkptfsError."""
    began, tries = time.monotonic(), count(1)
    while True:
        try:
            return await asyncio.wait_for(attempt(), patience.seconds + size / _SLOWEST_BYTES_PER_SECOND)
        except CkptfsError:
            raise
        except Fault as error:
            fault = error
        except (asyncio.TimeoutError, TimeoutError):
            fault = Fault("passing", "the server did not answer in time")
        except Exception as error:
            fault = store.fault_of(error)
        tried = next(tries)
        is_late = time.monotonic() - began + fault.pause > patience.seconds
        if fault.kind != "passing" or tried >= patience.tries or is_late:
            # Raised out here, it is not chained to the library's exception, which may spell out the whole URL.
            raise _error_of(fault, name, tried)
        await asyncio.sleep(fault.pause + FIRST_PAUSE_SECONDS * 2 ** (tried - 1) * random.uniform(0.5, 1))


def _error_of(fault: Fault, name: str, tried: int) -> CkptfsError:
    cause = " ".join(without_secrets(str(fault)).split())[:300].rstrip(".")
    if fault.kind == "missing":
        return NotFound(name, "no such file")
    if fault.kind == "changed":
        return changed(name)
    if fault.kind == "denied":
        return Denied(name, cause, fault.advice or "Check the URL and your credentials")
    tries = f" ({tried} tries)" if tried > 1 else ""
    if fault.pause:
        return Unreachable(name, f"{cause}{tries}", f"The server asks to wait {math.ceil(fault.pause):,} s. Try then")
    return Unreachable(name, f"{cause}{tries}", fault.advice or "Check the URL and the server, then try again")


def changed(name: str) -> Stale:
    return Stale(name, "was replaced or deleted on the server", "Open the checkpoint again")


async def in_thread(work: Callable[[], T]) -> T:
    """For a call that blocks. Should it hang, its thread does not keep the process from ending."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    from fsspec.asyn import get_loop  # after `schemes` has said how to install it

    return asyncio.run_coroutine_threadsafe(work, get_loop())


def wait(future: Future[T]) -> T:
    """Raises Cancelled if the command's caller goes meanwhile. The work goes on: others may be waiting for it."""
    pulse, due = None, time.monotonic() + PULSE_SECONDS
    while not (future.done() or concurrent.futures.wait([future], 0.05).done):
        progress.advance(0)
        if time.monotonic() > due:
            # Time limits are kept by the loop, and a finalizer that runs there can block on a lock that we hold.
            if pulse and not pulse.done():
                raise Unreachable("the thread that talks to servers is blocked", hint="Try again")
            pulse, due = start(asyncio.sleep(0)), time.monotonic() + PULSE_SECONDS
    return future.result()


def run(work: Coroutine[Any, Any, T]) -> T:
    future = start(work)
    try:
        return wait(future)
    finally:
        future.cancel()
