"""Turns the signals that ask a job to end into a request that the job honors when it is ready."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Schedulers warn of a time limit with SIGUSR1 or SIGUSR2.
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # but not under nohup
    SIGNALS.append(signal.SIGHUP)


@contextmanager
def deferred_signals(impatient: bool) -> Iterator[list[int]]:
    """Yields the list of the signals received. If `impatient`, a second Ctrl-C interrupts at once."""
    received: list[int] = []

    def record(number: int, _: object) -> None:
        if impatient and number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    catchable = SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, record) for number in catchable}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def ignore_signals(_: int) -> None:
    """For loader workers: a signal reaches the whole job, and they must last until the run is saved."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
