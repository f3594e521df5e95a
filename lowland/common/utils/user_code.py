"""Imports what a recipe names as `module:name`."""

import hashlib
import importlib
import inspect
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

REFERENCE = r"[\w.]+:\w+"


def is_reference(text: str) -> bool:
    return re.fullmatch(REFERENCE, text) is not None


def import_reference(reference: str) -> Any:
    module, name = reference.split(":")
    if str(Path.cwd()) not in sys.path:  # `python -m` looks there, but an installed command does not
        sys.path.append(str(Path.cwd()))
    return getattr(importlib.import_module(module), name)


def code_digest(name: str) -> str | None:
    """Hashes the file that a `module:name` is defined in. Returns None for any other name, or where that is gone."""
    if is_reference(name):
        with suppress(ImportError, AttributeError, TypeError, OSError):
            return hashlib.sha256(Path(inspect.getfile(import_reference(name))).read_bytes()).hexdigest()[:16]
    return None
