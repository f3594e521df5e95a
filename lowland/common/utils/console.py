"""Results go to stdout, and everything else to stderr."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
_already_warned: list[set[str]] = []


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


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"
