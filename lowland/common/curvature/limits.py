"""What can keep a measure from being taken."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch


class Unmeasurable(Exception):
    """A measure cannot be taken. The message says why."""


@contextmanager
def measuring() -> Iterator[None]:
    """Raises `Unmeasurable` when the model turns out to lack a second derivative, or to be too large."""
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 would round small perturbations away
            yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise Unmeasurable("it does not fit in memory") from error
    except RuntimeError as error:
        raise Unmeasurable(f"torch cannot work it out for this model ({str(error).splitlines()[0]:.150})") from error


def require_memory(needed: int) -> None:
    """Refuses a measure that needs too much memory, since the system would end the process without a word."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if needed > memory / 2:
        raise Unmeasurable(f"it needs {needed / 1e9:.1f} GB, over half of this machine's {memory / 1e9:.1f} GB")
