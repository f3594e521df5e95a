"""From a recipe to a finished run: starts it, resumes it, or finds it done."""

import hashlib
import re
from dataclasses import replace
from os import PathLike
from pathlib import Path

from lowland.common import hardware
from lowland.common.console import note
from lowland.common.data.catalog import Catalog, read_catalog
from lowland.common.errors import InputError
from lowland.common.run_folder import Result, RunFolder
from lowland.recipes import Recipe, files, load_recipe
from lowland.recipes.keys import COMPUTE_KEYS, LOCATION_KEYS, flatten, split_overrides
from lowland.registry import TRAINERS


def train(recipe: str | PathLike[str], *overrides: str, out: str | PathLike[str] | None = None) -> Result:
    """Trains by `recipe`, a bundled name or a YAML file, with KEY=VALUE `overrides`, as `lowland train` does.

    The run goes to the folder `out`, by default one under `runs/` that is named after the arguments. An unfinished
    run there is resumed, and a finished one gives its result. A mistake in the arguments raises ValueError.
    """
    loaded = load_recipe(str(recipe), *overrides)
    if out is None:  # the same command always leads to the same folder, which is how it resumes
        out = home_of(str(recipe)) / (folder_name(split_overrides(overrides)) or "default")
    return run(loaded, Path(out))


def run(recipe: Recipe, path: Path, catalog: Catalog | None = None) -> Result:
    """`catalog` is the recipe's data, where the caller has read it already."""
    folder = RunFolder(path.expanduser())
    folder.require_free()
    if folder.config.exists():
        recipe = continuing(recipe, folder)
        if folder.result.exists():
            if load_recipe(str(folder.config)).settings.data != recipe.settings.data:
                folder.read_split(catalog or read_catalog(recipe.settings.data))
            note(f"The run in {folder.path} is finished.")
            return folder.read_result()

    device = hardware.best_device()
    recipe = replace(recipe, settings=recipe.settings.resolved(device))
    settings = recipe.settings
    catalog = catalog or read_catalog(settings.data)
    trainer = TRAINERS[settings.task](settings, recipe.method, catalog, folder.read_split(catalog))

    from lowland.common.loop import Loop  # its imports take seconds, so the quick checks come first

    loop = Loop(trainer, folder, device)
    folder.create()
    folder.write_config(recipe.to_yaml())
    folder.write_split(trainer.split, trainer.describe_data())
    split = trainer.split
    note(
        f"Training {settings.method} into {folder.path}\n"
        f"  {len(split.labeled):,} labeled of {len(split.unlabeled):,} training images, {len(split.val):,} for "
        f"validation, {len(split.test):,} for test\n"
        f"  {settings.model.name} for {settings.steps:,} steps in {settings.precision} on {hardware.describe(device)}"
    )
    return loop.run(flatten(recipe.sections()))


def continuing(recipe: Recipe, folder: RunFolder) -> Recipe:
    """`recipe`, as it goes on from the stored run. Refuses one that is another experiment."""
    stored = load_recipe(str(folder.config))
    if recipe.settings.precision == "auto":  # it was settled when the run began, perhaps on other hardware
        recipe = recipe.changed({"precision": stored.settings.precision})
    old, new = stored.protocol(), recipe.protocol()
    if differences := [f"{key} is {old[key]}, not {new[key]}" for key in old if new.get(key, old[key]) != old[key]]:
        raise InputError(
            f"{folder.path} holds a run of another recipe, where {'; '.join(differences):.500}. "
            "Choose another folder with --out."
        )
    return recipe


def home_of(recipe: str) -> Path:
    """Where a recipe's runs go unless the user says otherwise."""
    return Path("runs") / (recipe.replace("/", "-") if recipe in files.bundled() else Path(recipe).stem)


def folder_name(overrides: dict[str, str]) -> str:
    words = [
        f"{key}={Path(text).name if key in LOCATION_KEYS else text}"
        for key, text in sorted(overrides.items())
        if key not in COMPUTE_KEYS
    ]
    name = ",".join(words)
    safe = re.sub(r"[^\w=,+.-]", "_", name)
    return name if name == safe[:100] else f"{safe[:90]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
