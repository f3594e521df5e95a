"""A bar with speed and time left on a terminal, and a plain line now and then anywhere else."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress

from lowland.common.utils.console import duration, note, stderr

SECONDS_BETWEEN_LINES = 15


class Progress:
    """Counts `total` of something. One that is opened inside another shows below it."""

    def __init__(self, title: str, total: int, unit: str, done: int = 0) -> None:
        self.title, self.total, self.unit, self.done = title, total, unit, done
        self.remark = ""
        self._last_line = time.monotonic()
        self._start: tuple[float, int] | None = None

    def advance(self, count: int = 1) -> None:
        self.done += count
        now = time.monotonic()
        self._start = self._start or (now, self.done)  # the first piece of work includes the warm-up
        if not stderr.is_terminal and now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            note(f"{self.title}  {self}")

    def __str__(self) -> str:
        words = [f"{self.done:,}/{self.total:,}"]
        if self._start and self.done > self._start[1]:
            speed = (self.done - self._start[1]) / (time.monotonic() - self._start[0])
            words.append(f"{speed:,.{0 if speed >= 100 else 1 if speed >= 1 else 2}f} {self.unit}/s")
            words.append(f"{duration((self.total - self.done) / speed)} left")
        return "  ".join([*words, self.remark]).strip()


class _Bars(rich.progress.Progress):
    def get_renderables(self) -> Iterator[rich.console.RenderableType]:
        for task in self.tasks:
            task.completed = task.fields["progress"].done
        yield from super().get_renderables()


_bars = _Bars(
    rich.progress.TextColumn("{task.description}", markup=False),
    rich.progress.BarColumn(bar_width=20),
    rich.progress.TextColumn("{task.fields[progress]}", markup=False),
    console=stderr,
    transient=True,
    redirect_stdout=False,
    refresh_per_second=4,
)


@contextmanager
def progress(title: str, total: int, unit: str, done: int = 0) -> Iterator[Progress]:
    counter = Progress(title, total, unit, done)
    task = _bars.add_task(title, total=total, progress=counter)
    if stderr.is_terminal:
        _bars.start()
    try:
        yield counter
    finally:
        _bars.remove_task(task)
        if not _bars.tasks and _bars.live.is_started:
            _bars.stop()
