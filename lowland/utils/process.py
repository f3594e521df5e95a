"""How a process takes signals and manages its memory."""

import atexit
import ctypes
import gc
import platform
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


def tune_process() -> None:
    """Changes the whole process for speed and for plain messages, so only our own commands call it."""
    if platform.libc_ver()[0] == "glibc":  # it hands large blocks back, so each step would fault its activations in
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)
    # Importing torch makes a million objects that live for good. Walking over them takes a third of a short command.
    gc.set_threshold(*gc.get_threshold()[:2], 300)
    atexit.register(gc.freeze)
    threading.excepthook = _hide_tensorboard_traceback


def _hide_tensorboard_traceback(failure: threading.ExceptHookArgs) -> None:
    """After a fault in its thread, as on a full disk, TensorBoard's writer raises the same error at its next call."""
    if not type(failure.thread).__module__.startswith("tensorboard."):
        threading.__excepthook__(failure)
