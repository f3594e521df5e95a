"""Finds the files that a manifest names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path
from urllib.parse import unquote

from lowland.common.data.sources.account import Account
from lowland.common.data.sources.listing import walk
from lowland.common.utils.console import note
from lowland.common.utils.errors import InputError, some

UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio's


def locate(written: Sequence[str], manifest: Path) -> list[str]:
    """Paths start at the manifest. If none of them does, they are ids, or another machine's, and are searched for."""
    paths = [path_from(manifest.parent, each) for each in written]
    if any(map(os.path.isfile, paths)):
        return paths
    by_name = defaultdict(list)
    for folder, names in walk(manifest.parent, Account(judges=False)):
        for name in names:
            for key in {_key(name), _key(Path(name).stem)}:
                by_name[key].append(folder / name)
    found = {each: _search(each, by_name, manifest) for each in written}
    if example := next((f"{each} is {file}" for each, file in found.items() if file), None):
        note(f"Finding the images of {manifest} by their names: {example}.")
    seen: dict[Path, str] = {}
    for each, file in found.items():
        if file and seen.setdefault(file, each) != each:
            raise InputError(
                f"In {manifest}, both {seen[file]} and {each} would be {file}. Write paths from its folder."
            )
    return [str(found[each] or path) for each, path in zip(written, paths, strict=True)]


def path_from(folder: Path, written: str) -> str:
    """Resolves a written path, which may have Windows' backslashes, or another system's spelling of accents."""
    path = os.path.normpath(folder / written.replace("\\", "/"))
    if path.isascii():
        return path
    spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next((spelling for spelling in spellings if Path(spelling).exists()), path)


def _search(written: str, by_name: dict[str, list[Path]], manifest: Path) -> Path | None:
    """The file of that name whose folders agree longest with those written, or else with the manifest's name."""
    *folders, name = map(_key, re.split(r"[/\\]|\?d=", written))  # the last is how Label Studio names a local file
    files = by_name.get(name) or by_name.get(UPLOAD_PREFIX.sub("", unquote(name)), [])

    def agreement(file: Path) -> tuple[int, bool]:
        own = [_key(part) for part in file.parent.parts]
        first_word = re.split(r"[\W_]", _key(manifest.stem))[0]
        return sum(takewhile(bool, map(eq, folders[::-1], own[::-1]))), own[-1].startswith(first_word)

    if folders and not (UPLOAD_PREFIX.match(name) or "://" in written):  # `images/1.jpg` is never `masks/1.jpg`
        files = [file for file in files if agreement(file)[0] or file.parent == manifest.parent]
    most = max(map(agreement, files), default=None)
    best = [file for file in files if agreement(file) == most]
    if len(best) > 1:
        raise InputError(f"In {manifest}, {written} could be any of {some(best, 3)}. Write paths from its folder.")
    return best[0] if best else None


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
