"""Signals that come while a commit has the checkpoint in a state that no loader can read."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

# Ctrl-C; `kill`, `timeout` or a scheduler; a terminal or an SSH connection that closes.
STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def handled_by(handler: Callable[[int, object], None], numbers: Iterable[int] = STOPPING) -> Iterator[None]:
    """Ignored signals stay so. Outside the main thread it does nothing."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def interrupting_once() -> Iterator[Callable[[], None]]:
    """The first signal raises KeyboardInterrupt, so that what was begun can be taken back. Any other waits for the end.

    So does the first, once the function that this gives has been called. At the end each has its usual effect.
    A signal for which the program has a handler of its own is left to that.
    """
    received: set[int] = set()
    is_held = False

    def hold() -> None:
        nonlocal is_held
        is_held = True

    def interrupt(number: int, _frame: object) -> None:
        received.add(number)
        if not is_held:
            hold()
            raise KeyboardInterrupt

    usual = [number for number in STOPPING if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)]
    try:
        with handled_by(interrupt, usual):
            yield hold
    finally:
        for number in received - {signal.SIGINT}:
            signal.raise_signal(number)
    if received:  # a failure is reported in place of Ctrl-C
        signal.raise_signal(signal.SIGINT)
