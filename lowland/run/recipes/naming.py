"""The folders that runs go to unless the user names one."""

import hashlib
import json
import re
from collections.abc import Container, Iterable
from pathlib import Path

from lowland.run.catalog import bundled
from lowland.run.experiment import Recipe
from lowland.run.recipes.keys import Override, keys_with, parse_overrides, split_overrides
from lowland.utils.settings import Role


def home_of(recipe: str) -> Path:
    return Path("runs") / (recipe.replace("/", "-") if recipe in bundled() else Path(recipe).stem)


def texts_of(overrides: Iterable[Override]) -> dict[str, str]:
    """Returns each key's value as it would be typed, which is how a folder's name spells it."""
    texts: dict[str, str] = {}
    for override in overrides:
        if isinstance(override, str):
            texts |= split_overrides([override])
        else:
            values = parse_overrides([override]).items()
            texts |= {key: value if isinstance(value, str) else json.dumps(value) for key, value in values}
    return texts


def run_path(recipe: Recipe, overrides: dict[str, str], varied: Container[str] = (), draw: int = 0) -> Path:
    """Names a report's row, and the run within it. The same command leads to the same folder, and so resumes.

    It leaves out what is only listed for other methods, so a sweep finds the runs of `train` or a narrower one.
    """
    settings = recipe.settings
    row = {
        key: text
        for key, text in overrides.items()
        if recipe.uses(key) and key not in ("seed", "data.test_domain", "data.fold")
        if key.split(".")[0] != "parts" or (key in varied and settings.parts)  # `method` names them already
    }
    fold = str(settings.data.fold) if settings.data.folds else ""
    run = {"seed": settings.seed, "test": "+".join(settings.data.test_domains), "fold": fold, "draw": draw or ""}
    own = _folder_name({key: str(value) for key, value in run.items() if value != ""})
    return Path(_folder_name(row | {"method": settings.method}, in_full=varied), own)


def _folder_name(overrides: dict[str, str], in_full: Container[str] = ()) -> str:
    """Joins the overrides, less what may change when a run resumes, except for the keys `in_full`."""
    words = [
        f"{key}={Path(text).name if key in keys_with(Role.LOCATION) and key not in in_full else text}"
        for key, text in sorted(overrides.items())
        if key not in keys_with(Role.COMPUTE) or key in in_full
    ]
    name = ",".join(words)
    safe = re.sub(r"[^\w=,+.-]", "_", name, flags=re.ASCII)
    return name if name == safe[:120] else f"{safe[:110]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
