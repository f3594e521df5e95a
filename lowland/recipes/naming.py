"""The folders that runs go to unless the user names one."""

import hashlib
import re
from collections.abc import Container
from pathlib import Path

from lowland.domaingen.settings import DomainSettings
from lowland.recipes import Recipe, files
from lowland.recipes.keys import COMPUTE_KEYS, LOCATION_KEYS


def home_of(recipe: str) -> Path:
    return Path("runs") / (recipe.replace("/", "-") if recipe in files.bundled() else Path(recipe).stem)


def run_path(recipe: Recipe, overrides: dict[str, str], varied: Container[str] = (), draw: int = 0) -> Path:
    """A report's row, and the run within it. The same command leads to the same folder, which is how it resumes.

    It leaves out what is only listed for other methods, so a sweep finds the runs of `train` or a narrower one.
    """
    settings = recipe.settings
    held_out = settings.data.test_domains if isinstance(settings, DomainSettings) else []
    row = {
        key: text
        for key, text in overrides.items()
        if recipe.uses(key) and key not in ("seed", "data.test_domain", "data.fold")
        if key.split(".")[0] != "parts" or (key in varied and settings.parts)  # `method` names them already
    }
    fold = str(settings.data.fold) if settings.data.folds else ""
    run = {"seed": str(settings.seed), "test": "+".join(held_out), "fold": fold, "draw": str(draw or "")}
    return Path(
        _folder_name(row | {"method": settings.method}, in_full=varied),
        _folder_name({key: text for key, text in run.items() if text}),
    )


def _folder_name(overrides: dict[str, str], in_full: Container[str] = ()) -> str:
    """It leaves out what may change when a run resumes, except for the keys `in_full`."""
    words = [
        f"{key}={Path(text).name if key in LOCATION_KEYS and key not in in_full else text}"
        for key, text in sorted(overrides.items())
        if key not in COMPUTE_KEYS or key in in_full
    ]
    name = ",".join(words)
    safe = re.sub(r"[^\w=,+.-]", "_", name, flags=re.ASCII)
    return name if name == safe[:120] else f"{safe[:110]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
