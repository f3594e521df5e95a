"""What the user is told: errors with no traceback, and notes, warnings and progress, which go to stderr."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

import rich.progress
from rich.console import Console

stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
_already_warned: list[set[str]] = []


class InputError(ValueError):
    """A mistake in the user's input. The message names the cause and the fix."""


class TrainingError(RuntimeError):
    """A run that started well and cannot go on."""


class LostProcess(TrainingError):
    """Another process of the run is gone."""


class Stopped(TrainingError):
    """A signal asked the run to end, and it has saved."""

    def __init__(self, message: str, signal: int | None = None) -> None:
        super().__init__(message)
        self.signal = signal


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or all of them when none is near."""
    valid = list(valid)
    if near := get_close_matches(name, valid, n=1):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {', '.join(valid)}."


def needs_extra(what: str, extra: str) -> str:
    return f"{what} needs Lowland's `{extra}` extra. In its checkout, run: pip install '.[{extra}]'"


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def note(message: str) -> None:
    stderr.print(message)


def warn(message: str) -> None:
    if not any(message in messages for messages in _already_warned):
        stderr.print(f"warning: {message}", style="yellow")
    for messages in _already_warned:
        messages.add(message)


def warn_once(warned: set[str], fault: str, message: str) -> None:
    """For a fault whose message may differ each time that it is seen."""
    if fault not in warned:
        warned.add(fault)
        warn(message)


@contextmanager
def each_warning_once() -> Iterator[None]:
    _already_warned.append(set())
    try:
        yield
    finally:
        _already_warned.pop()


@contextmanager
def quietly() -> Iterator[None]:
    was_quiet, stderr.quiet = stderr.quiet, True
    try:
        yield
    finally:
        stderr.quiet = was_quiet


def counted(count: int, noun: str) -> str:
    """Returns "1 image" or "2,000 images"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


SECONDS_BETWEEN_LINES = 15


_bars = rich.progress.Progress(
    rich.progress.TextColumn("{task.description}", markup=False),
    rich.progress.BarColumn(bar_width=20),
    rich.progress.TextColumn("{task.fields[text]}", markup=False),
    console=stderr,
    transient=True,
    redirect_stdout=False,
    refresh_per_second=4,
    speed_estimate_period=math.inf,  # one piece of work may take hours
)


class Progress:
    """Counts `total` of something. One that is opened inside another shows below it."""

    def __init__(self, title: str, total: int, unit: str, done: int = 0) -> None:
        self.unit, self.done, self.remark = unit, done, ""
        self._last_line = time.monotonic()
        added = _bars.add_task(title, total=total, completed=done, text="")
        self.task = next(task for task in _bars.tasks if task.id == added)
        self.task.fields["text"] = self

    def advance(self, count: int = 1) -> None:
        self.done += count
        _bars.advance(self.task.id, count)
        if not stderr.is_terminal and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            note(f"{self.task.description}  {self}")

    def __str__(self) -> str:
        words = [f"{self.done:,}/{self.task.total:,}"]
        if speed := self.task.speed:
            rate = f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"
            words += [f"{rate} {self.unit}/s", f"{duration(self.task.time_remaining or 0)} left"]
        return "  ".join([*words, self.remark]).strip()


@contextmanager
def progress(title: str, total: int, unit: str, done: int = 0) -> Iterator[Progress]:
    """Shows a bar with speed and time left on a terminal, and a plain line now and then anywhere else."""
    counter = Progress(title, total, unit, done)
    if stderr.is_terminal:
        _bars.start()
    try:
        yield counter
    finally:
        _bars.remove_task(counter.task.id)
        if not _bars.tasks and _bars.live.is_started:
            _bars.stop()
