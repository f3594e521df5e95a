"""Imports what a recipe names as `module:name`."""

import importlib
import re
import sys
from pathlib import Path
from typing import Any


def is_reference(text: str) -> bool:
    return re.fullmatch(r"[\w.]+:\w+", text) is not None


def import_reference(reference: str) -> Any:
    module, name = reference.split(":")
    if str(Path.cwd()) not in sys.path:  # `python -m` looks there, but an installed command does not
        sys.path.append(str(Path.cwd()))
    return getattr(importlib.import_module(module), name)
