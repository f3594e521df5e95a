"""What a recipe names of the user's own: code as `module:name`, and objects of a Python call as `python:NAME`."""

import ast
import hashlib
import importlib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType
from typing import Any

from lowland.utils.messages import InputError

PYTHON = "python:"
Passed = Mapping[str, Any]
"""The objects by those names."""
NOTHING: Passed = MappingProxyType({})
REFERENCE = r"[\w.]+:\w+"
_first_seen: dict[Path, tuple[ModuleSpec, bytes]] = {}


def passed_object(name: str, passed: Passed) -> Any:
    if name not in passed:
        raise InputError(
            f"'{name}' was an object in a Python call, and a run stores no images. To train, pass it to lowland.train "
            "again. To evaluate or suggest, name images in data.test or data.source, or pass them to lowland.evaluate."
        )
    return passed[name]


def is_reference(text: str) -> bool:
    return re.fullmatch(REFERENCE, text) is not None


def import_reference(reference: str) -> Any:
    module, name = reference.split(":")
    if str(Path.cwd()) not in sys.path:  # `python -m` looks there, but an installed command does not
        sys.path.append(str(Path.cwd()))
    return getattr(importlib.import_module(module), name)


def code_digest(name: str) -> str | None:
    """Hashes the code of `code_files`, without its comments and its layout. Returns None where there are none."""
    files = code_files(name)
    return hashlib.sha256(b"".join(map(_bare, files))).hexdigest()[:16] if files else None


def code_files(name: str) -> list[bytes]:
    """Returns the file that a `module:name` is defined in, and the user's own files that it imports.

    There are none for any other name, or where that is gone.
    """
    if not is_reference(name):
        return []
    try:
        module = inspect.getmodule(import_reference(name)) or sys.modules[name.partition(":")[0]]
        files = _own_files(Path(inspect.getfile(module)), {})
    except (ImportError, AttributeError, TypeError, OSError):
        return []
    _require_as_imported({path: _bare(content) for path, content in files.items()})
    return list(files.values())


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


@cache
def _bare(source: bytes) -> bytes:
    try:
        return ast.unparse(_WithoutDocstrings().visit(ast.parse(source))).encode()
    except (SyntaxError, ValueError):  # it is compiled, or is never run
        return source


def _require_as_imported(files: dict[Path, bytes]) -> None:
    """Refuses a file that has been edited while this process still runs its old code, as in a notebook."""
    for module in list(sys.modules.values()):
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if spec and spec.origin and spec.origin.endswith(".py") and (path := Path(spec.origin)) in files:
            if path not in _first_seen or _first_seen[path][0] is not spec:  # a reload makes a new spec
                _first_seen[path] = spec, files[path]
            if _first_seen[path][1] != files[path]:
                raise InputError(f"{path} has changed since it was imported. Reload it, or start Python again.")


def _own_files(file: Path, found: dict[Path, bytes]) -> dict[Path, bytes]:
    """Adds a file to those `found`, and then those that it imports, but for libraries'. It runs none of them."""
    if file in found:
        return found
    found[file] = file.read_bytes()
    with suppress(SyntaxError, ValueError):  # it is compiled, or is never run
        for node in ast.walk(ast.parse(found[file])):
            for each in _imported_files(node, file):
                _own_files(each, found)
    return found


def _imported_files(node: ast.AST, importer: Path) -> Iterator[Path]:
    """Yields the user's files that a statement imports: each module's, and those of the packages above it."""
    names, level = [], 0
    if isinstance(node, ast.Import):
        names = [each.name for each in node.names]
    if isinstance(node, ast.ImportFrom):
        names, level = [f"{node.module or ''}.{each.name}".lstrip(".") for each in node.names], node.level
    for words in (name.split(".") for name in names):
        for folder in importer.parents[level - 1 : level] if level else _users_folders_with(words[0]):
            for place in (folder.joinpath(*words[:count]) for count in range(1, len(words) + 1)):
                yield from filter(Path.is_file, [place / "__init__.py", place.with_name(f"{place.name}.py")])


def _users_folders_with(package: str) -> list[Path]:
    """Returns the folders that a top-level module or package lies in, unless it is a library."""
    if package in ("lowland", "__main__", *sys.stdlib_module_names) or not (spec := find_spec(package)):
        return []
    places = spec.submodule_search_locations or [spec.origin or ""]
    return [Path(place).parent for place in places if "-packages" not in place]
