"""Work that is done ahead of the model, by loader processes or by threads."""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from operator import length_hint
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from lowland.common.utils.errors import InputError
from lowland.common.utils.interruption import ignore_signals

K = TypeVar("K")
T = TypeVar("T")


class _ReturningErrors:
    """A DataLoader would bury a worker's message in a traceback."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self.make = make

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.make(key)
        except InputError as error:
            return error


def prefetch(make: Callable[[K], T], keys: Iterable[K], device: torch.device, workers: int) -> Generator[T]:
    """`make(key)` for each key, made ahead of time by `workers` processes, and pinned for a GPU."""
    workers = min(workers, length_hint(keys, workers))
    # With a generator of its own, the loader does not draw from torch's global one.
    loader: DataLoader[Any] = DataLoader(
        _ReturningErrors(make),  # type: ignore[arg-type]
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        # A launched process would spawn them, and each would import torch and copy the data at every evaluation.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),
        worker_init_fn=ignore_signals,
    )
    results: Any = iter(loader)
    try:
        for result in results:
            if isinstance(result, InputError):
                raise result
            yield result
    except (ConnectionError, EOFError) as error:  # it died while handing a batch over, before torch could notice
        raise RuntimeError("DataLoader worker exited unexpectedly") from error
    finally:
        if loader.num_workers:  # Python's own way to end them, at exit, is a signal that they ignore
            results._shutdown_workers()


def in_threads(make: Callable[[K], T], keys: Iterable[K], ahead: int = 0) -> Generator[T]:
    """`make(key)` for each key, by as many threads as torch has. They keep busy, or work so many keys `ahead`."""
    threads, pending = torch.get_num_threads(), deque[Future[T]]()
    with ThreadPoolExecutor(threads) as pool:
        for key in keys:
            pending.append(pool.submit(make, key))
            if len(pending) > max(threads, ahead):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
