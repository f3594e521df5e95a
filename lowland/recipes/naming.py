"""The folders that runs go to unless the user names one."""

import hashlib
import re
from collections.abc import Container
from pathlib import Path

from lowland.recipes import files
from lowland.recipes.keys import COMPUTE_KEYS, LOCATION_KEYS


def home_of(recipe: str) -> Path:
    return Path("runs") / (recipe.replace("/", "-") if recipe in files.bundled() else Path(recipe).stem)


def folder_name(overrides: dict[str, str], in_full: Container[str] = ()) -> str:
    """It leaves out what may change when a run resumes, except for the keys `in_full`."""
    words = [
        f"{key}={Path(text).name if key in LOCATION_KEYS and key not in in_full else text}"
        for key, text in sorted(overrides.items())
        if key not in COMPUTE_KEYS or key in in_full
    ]
    name = ",".join(words)
    safe = re.sub(r"[^\w=,+.-]", "_", name, flags=re.ASCII)
    return name if name == safe[:120] else f"{safe[:110]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
