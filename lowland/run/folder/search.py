"""Finds the folders that may hold runs."""

import os
from pathlib import Path

from lowland.utils.messages import InputError


def folders_below(root: Path) -> list[Path]:
    """Returns `root` and every folder in it, through links too, each once."""
    found: dict[Path, Path] = {}
    for folder, subfolders, _ in os.walk(root, followlinks=True):
        subfolders.sort()
        if found.setdefault(Path(folder).resolve(), Path(folder)) != Path(folder):
            subfolders.clear()
    return list(found.values())


def folders_below_all(roots: list[Path]) -> list[Path]:
    if missing := [root for root in roots if not root.is_dir()]:
        raise InputError(f"There is no folder {missing[0]}. Name a run's folder, or one that has runs below it.")
    return sorted({folder.resolve() for root in roots for folder in folders_below(root)})
