"""The failures that the command line reports as one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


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
