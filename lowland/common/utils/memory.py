"""How a process manages its memory."""

import atexit
import ctypes
import gc
import platform


def keep_freed_memory() -> None:
    """glibc hands large blocks back at once, so each step on a CPU would fault all its activations in again.

    This changes the whole process, so only our own commands call it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


def collect_garbage_seldom() -> None:
    """Importing torch makes a million objects that live for good. Walking over them takes a third of a short command.

    So full collections come less often, and there is none at exit. This too changes the whole process.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 300)
    atexit.register(gc.freeze)
