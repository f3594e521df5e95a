"""From a recipe to a finished run: starts it, resumes it, or finds it done."""

import os
import pickle
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import cloudpickle
from torch import nn

from lowland.data.table import ImageTable
from lowland.models.passed_model import pickled
from lowland.run.experiment import Recipe
from lowland.run.folder.migrate import made_two_passes
from lowland.run.folder.result import Result
from lowland.run.folder.run_folder import RunFolder
from lowland.run.pipeline import run_stages
from lowland.run.recipes import changed, find_recipe, load_recipe, protocol_of, stored_recipe
from lowland.run.recipes.keys import Override, keys_with
from lowland.run.recipes.naming import home_of, run_path, texts_of
from lowland.run.stages.begin import Run
from lowland.run.stages.provenance import changed_inputs
from lowland.utils import hardware
from lowland.utils.distributed import init_distributed, require_gpus
from lowland.utils.files import expanded
from lowland.utils.launcher import launched_ranks
from lowland.utils.messages import InputError, note, warn
from lowland.utils.settings import Role
from lowland.utils.user_code import PYTHON


def train(
    recipe: str | PathLike[str],
    *overrides: Override,
    labeled: Any = None,
    unlabeled: Any = None,
    model: nn.Module | None = None,
    out: str | PathLike[str] | None = None,
    nproc: int = 1,
) -> Result:
    """Trains by `recipe`, a bundled name or a YAML file, as `lowland train` does.

    `overrides` are KEY=VALUE texts, or dicts of keys and values. `labeled` and `unlabeled` stand for `data.source` and
    `data.unlabeled`: each is a path, a DataFrame, a list or a torch Dataset of (image, label) pairs or of images, or a
    Hugging Face Dataset. A copy of `model` stands for `model.name`.

    The run goes to the folder `out`, by default one under `runs/` that is named after the arguments. An unfinished
    run there is resumed, and a finished one gives its result. `nproc` processes share each batch. A mistake in the
    arguments raises ValueError.
    """
    given = {"data.source": (f"{PYTHON}labeled", labeled), "data.unlabeled": (f"{PYTHON}unlabeled", unlabeled)}
    if model is not None:
        given["model.name"] = pickled(model)
    given = {key: (name, value) for key, (name, value) in given.items() if value is not None}
    names = {key: _places(value) or name for key, (name, value) in given.items()}
    if twice := names.keys() & texts_of(overrides).keys():
        raise InputError(f"{min(twice)} is given both as a key and as an object. Drop one of them.")
    passed = {name: value for name, value in given.values() if name in names.values()}
    loaded = replace(load_recipe(str(recipe), *overrides, names), passed=passed)
    path = expanded(out) if out else home_of(str(recipe)) / run_path(loaded, texts_of([*overrides, names]))
    use_stored_table = find_recipe(str(recipe)) == RunFolder(path).config.resolve()
    return run(loaded, path, nproc, use_stored_table=use_stored_table)


def run(
    recipe: Recipe, path: Path, nproc: int = 1, table: ImageTable | None = None, use_stored_table: bool = False
) -> Result:
    """Runs a recipe in the folder `path`.

    Args:
        table: The recipe's data, where the caller has read it already.
        use_stored_table: Whether a run there goes on with its stored images, whatever its sources hold by now.
    """
    folder = RunFolder(path)
    if use_stored_table and recipe.settings.model.name.startswith(PYTHON):
        recipe = replace(recipe, passed={recipe.settings.model.name: folder.read_pickle(), **recipe.passed})
    if nproc > 1 and not folder.is_whole():
        from lowland.run.launch import launch

        if (ranks := launched_ranks()) and ranks.world_size > 1:
            raise InputError(
                f"This is one of {ranks.world_size} processes of a launcher, and --nproc would make each train alone. "
                "Drop it, and start a process for each GPU, as torchrun does."
            )
        recipe.require_divisible(nproc)
        require_gpus(nproc, recipe.settings.device)
        launch(partial(_run_launched, cloudpickle.dumps(recipe), path, use_stored_table), nproc)
        return folder.read_result()

    with init_distributed(recipe.settings.device) as distributed, ExitStack() as held:
        settled = distributed.run_on_main(lambda: _open(folder, recipe, table, use_stored_table, held))
        if distributed.run_on_main(folder.result.exists):
            note(f"The run in {folder.path} is finished.")
            return distributed.run_on_main(folder.read_result)
        recipe.require_divisible(distributed.world_size)
        stored = distributed.run_on_main(lambda: folder.read_data(recipe.settings.data, recipe.passed))
        checkpoint = distributed.run_on_main(lambda: folder.checkpoints.read(recipe.parts, recipe.settings))
        place = Run(folder, hardware.best_device(recipe.settings.device), distributed, table, stored, checkpoint)
        return run_stages(changed(recipe, settled), place)


def continuing(recipe: Recipe, folder: RunFolder) -> dict[str, Any]:
    """Returns what the folder's run, if there is one, settled each `auto` as. Refuses a run of another experiment."""
    folder.require_free()
    if not folder.config.exists():
        return {}
    old, new = protocol_of(stored_recipe(folder)), protocol_of(recipe)
    settled = {key: old[key] for key in keys_with(Role.SETTLED) if key in old and new.get(key) == "auto"}
    new |= settled
    if differences := [f"{key} is {old[key]}, not {new[key]}" for key in old if new.get(key, old[key]) != old[key]]:
        raise InputError(
            f"{folder.path} holds a run of another recipe, where {'; '.join(differences):.500}. "
            f"Choose another folder with --out. {folder.how_to_finish}"
        )
    return settled


def require_same_inputs(
    recipe: Recipe, folder: RunFolder, table: ImageTable | None, use_stored_table: bool = False
) -> None:
    """Refuses to take up a run whose data, code or first weights have changed, and to start one that would mislead."""
    if not folder.split.exists():
        recipe.require_no_objection()
    elif not use_stored_table:
        folder.require_same_data(recipe.settings.data, recipe.passed, table)
        if change := changed_inputs(recipe, folder):
            raise InputError(
                f"{change} since the run in {folder.path} began. Choose another --out. {folder.how_to_finish}"
            )
    elif not folder.result.exists() and (change := changed_inputs(recipe, folder)):
        warn(f"{change}, so the run in {folder.path} ends on other ones than it began with.")


def _places(given: Any) -> str | list[str] | None:
    """Returns what a key would hold for a source that is given by its path, or for a list of folders."""
    if isinstance(given, str | PathLike):
        return os.fspath(given)
    if isinstance(given, list) and all(isinstance(each, str | PathLike) and Path(each).is_dir() for each in given):
        return list(map(os.fspath, given))
    return None


def _run_launched(recipe: bytes, path: Path, use_stored_table: bool) -> None:
    run(pickle.loads(recipe), path, use_stored_table=use_stored_table)


def _open(
    folder: RunFolder, recipe: Recipe, table: ImageTable | None, use_stored_table: bool, held: ExitStack
) -> dict[str, Any]:
    """Claims the folder unless its run is finished, and returns what `continuing` does. Refuses other data."""
    can_save_again = folder.checkpoints.last.exists() or not recipe.settings.steps
    saves_again = folder.result.exists() and can_save_again and not folder.is_whole()
    if saves_again or not folder.result.exists():
        folder.require_free()
        held.enter_context(folder.claimed())
    settled = continuing(recipe, folder)
    require_same_inputs(changed(recipe, settled), folder, table, use_stored_table)
    if made_two_passes(folder.split, recipe.parts, recipe.settings.model):
        warn(f"The run in {folder.path} began with two passes, which cost accuracy. Train again, with another --out.")
    if saves_again:
        note(f"The model or the result in {folder.path} is gone or damaged, and is made again.")
        folder.result.unlink()
    return settled
