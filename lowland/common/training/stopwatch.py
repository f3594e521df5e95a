"""Times the steps of a run, without its warm-up, evaluations and saves."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from lowland.common.utils.meter import Metrics

T = TypeVar("T")


class Stopwatch:
    _running_since: float

    def __init__(self, device: torch.device, images_per_step: int) -> None:
        self.device = device
        self.images_per_step = images_per_step
        self._restart()

    def watch(self, batches: Iterable[T]) -> Iterator[T]:
        """Passes the batches on, one for each step."""
        self._restart()
        asked = time.perf_counter()
        for index, batch in enumerate(batches):
            self._waiting += time.perf_counter() - asked
            self._steps += 1
            yield batch
            if index == 0:  # the first step starts the workers, picks kernels and compiles
                self._wait_for_device()
                self._restart()
            asked = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._wait_for_device()
        self._seconds += time.perf_counter() - self._running_since
        yield
        self._running_since = time.perf_counter()

    def read(self) -> Metrics:
        """The means since the last reading. Call it while paused."""
        metrics = {
            "time/seconds_per_step": self._seconds / self._steps,
            "time/images_per_second": self.images_per_step * self._steps / self._seconds,
            "time/share_waiting_for_data": self._waiting / self._seconds,
        }
        self._restart()
        return metrics

    def _restart(self) -> None:
        self._steps, self._seconds, self._waiting = 0, 0.0, 0.0
        self._running_since = time.perf_counter()

    def _wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
