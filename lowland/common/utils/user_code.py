"""Imports what a recipe names as `module:name`."""

import ast
import hashlib
import importlib
import inspect
import re
import sys
from contextlib import suppress
from importlib.util import find_spec, resolve_name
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
    """Hashes the file that a `module:name` is defined in, and the user's own files that it imports.

    Returns None for any other name, or where that is gone.
    """
    if is_reference(name):
        with suppress(ImportError, AttributeError, TypeError, OSError):
            module = inspect.getmodule(import_reference(name)) or sys.modules[name.partition(":")[0]]
            files = _own_files(module.__name__, {})
            return hashlib.sha256(b"".join(map(Path.read_bytes, files.values()))).hexdigest()[:16]
    return None


def _own_files(name: str, found: dict[str, Path]) -> dict[str, Path]:
    """Adds a module's file to those `found`, and then those that it imports, but for libraries'."""
    try:
        spec = find_spec(name)
    except (ImportError, ValueError, AttributeError):  # it names a function, or nothing
        return found
    if name in found or not (spec and spec.origin and spec.origin.endswith(".py")):
        return found
    found[name] = Path(spec.origin)
    for node in ast.walk(ast.parse(found[name].read_bytes())):
        imported = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), spec.parent)
            imported = [base, *(f"{base}.{each.name}" for each in node.names)]
        for each in filter(_is_users, imported):
            _own_files(each, found)
    return found


def _is_users(name: str) -> bool:
    package = name.partition(".")[0]
    spec = None if package in ("lowland", "__main__", *sys.stdlib_module_names) else find_spec(package)
    return spec is not None and "-packages" not in str(spec.origin or list(spec.submodule_search_locations or ()))
