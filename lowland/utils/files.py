"""Paths as users type them, and files that are written whole or not at all."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from lowland.utils.messages import InputError

LFS_POINTER = b"version https://git-lfs"
PARTIAL = ".partial"


def expanded(path: str | os.PathLike[str]) -> Path:
    """Returns the path with a leading `~` made the home folder. A name such as `~copy.png` stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises at such a name)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Writes one line for each key, however long its value."""
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
    with replacing(path) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it from a copy, or train again.") from error


def require_no_lfs_pointer(place: Path) -> None:
    """Refuses a file, or a folder with one, in whose place git has left only a pointer."""
    for path in filter(Path.is_file, [place, *place.glob("*"), *place.glob("*/*")]):
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise InputError(f"{path} is a Git LFS pointer, and not the file itself. Run `git lfs pull`.")
