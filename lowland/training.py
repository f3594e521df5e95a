"""From a recipe to a finished run: starts it, resumes it, or finds it done."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
from torch import nn

from lowland.common.data.table import ImageTable, read_table
from lowland.common.models.passed_model import pickled
from lowland.common.runs.result import Result
from lowland.common.runs.run_folder import RunFolder
from lowland.common.training.provenance import warn_of_edited_code
from lowland.common.utils import hardware
from lowland.common.utils.console import note, warn
from lowland.common.utils.distributed import DistributedContext, init_distributed
from lowland.common.utils.errors import InputError
from lowland.common.utils.passed import PYTHON, all_passed, passing
from lowland.recipes import Recipe, load_recipe, stored_recipe
from lowland.recipes.keys import SETTLED_KEYS, as_overrides, flatten, split_overrides
from lowland.recipes.naming import home_of, run_path

if TYPE_CHECKING:
    from lowland.common.training.loop import Loop


class Found(NamedTuple):
    """What a run's folder holds already."""

    settled: dict[str, Any]
    split: dict[str, Any] | None
    checkpoint: dict[str, Any] | None


def train(
    recipe: str | PathLike[str],
    *overrides: str | Mapping[str, Any],
    labeled: Any = None,
    unlabeled: Any = None,
    model: nn.Module | None = None,
    out: str | PathLike[str] | None = None,
    nproc: int = 1,
) -> Result:
    """Trains by `recipe`, a bundled name or a YAML file, as `lowland train` does.

    `overrides` are KEY=VALUE texts, or dicts of keys and values. `labeled` and `unlabeled` stand for `data.source` and
    `data.unlabeled`: each is a torch Dataset of (image, label) pairs or of images, or a Hugging Face Dataset. A copy
    of `model` stands for `model.name`.

    The run goes to the folder `out`, by default one under `runs/` that is named after the arguments. An unfinished
    run there is resumed, and a finished one gives its result. `nproc` processes share each batch. A mistake in the
    arguments raises ValueError.
    """
    texts = [text for each in overrides for text in (as_overrides(each) if isinstance(each, Mapping) else [each])]
    given = {"data.source": (f"{PYTHON}labeled", labeled), "data.unlabeled": (f"{PYTHON}unlabeled", unlabeled)}
    given |= {"model.name": pickled(model)} if model is not None else {}
    given = {key: (name, value) for key, (name, value) in given.items() if value is not None}
    if twice := given.keys() & split_overrides(texts).keys():
        raise InputError(f"{min(twice)} is given both as a key and as an object. Drop one of them.")
    texts += [f"{key}={name}" for key, (name, _) in given.items()]
    loaded = load_recipe(str(recipe), *texts)
    if out is None:
        out = home_of(str(recipe)) / run_path(loaded, split_overrides(texts))
    with passing(dict(given.values())):
        return run(loaded, Path(out).expanduser(), nproc)


def run(recipe: Recipe, path: Path, nproc: int = 1, table: ImageTable | None = None) -> Result:
    """`table` is the recipe's data, where the caller has read it already."""
    folder = RunFolder(path)
    if nproc > 1 and not folder.result.exists():
        from lowland.launch import launch

        recipe.require_divisible(nproc)
        launch(partial(_run_launched, recipe, path, cloudpickle.dumps(all_passed())), nproc)
        return folder.read_result()

    with init_distributed() as distributed, ExitStack() as held:
        found = distributed.run_on_main(lambda: _open(folder, recipe, table, held))
        if isinstance(found, Result):
            note(f"The run in {folder.path} is finished.")
            return found
        recipe.require_divisible(distributed.world_size)
        if recipe.settings.data.rules == 1 and not found.split:
            warn("data.rules=1, as in any recipe of format 1, misreads some tables and deep images. Set data.rules=2.")
        recipe = recipe.changed(found.settled) if found.settled else recipe
        recipe = replace(recipe, settings=recipe.settings.resolved(hardware.best_device()))
        loop = distributed.local_main_first(lambda: _prepare(recipe, folder, found, table, distributed))
        if len(set(distributed.run_on_all(lambda: loop.trainer.table.fingerprint))) > 1:
            raise InputError(
                f"The data in {recipe.settings.data.source} differs between nodes. Give all the same copy."
            )
        recipe = replace(recipe, settings=loop.settings)
        return loop.run(recipe.to_yaml(), flatten(recipe.sections()))


def continuing(recipe: Recipe, folder: RunFolder) -> dict[str, Any]:
    """What the folder's run, if there is one, settled each `auto` as. Refuses a run of another experiment."""
    folder.require_free()
    if not folder.config.exists():
        return {}
    old, new = stored_recipe(folder).protocol(), recipe.protocol()
    settled = {key: old[key] for key in SETTLED_KEYS if key in old and new.get(key) == "auto"}
    new |= settled
    if differences := [f"{key} is {old[key]}, not {new[key]}" for key in old if new.get(key, old[key]) != old[key]]:
        raise InputError(
            f"{folder.path} holds a run of another recipe, where {'; '.join(differences):.500}. "
            "Choose another folder with --out."
        )
    warn_of_edited_code(recipe.settings, folder)
    return settled


def _run_launched(recipe: Recipe, path: Path, objects: bytes) -> None:
    with passing(cloudpickle.loads(objects)):
        run(recipe, path)


def _open(folder: RunFolder, recipe: Recipe, table: ImageTable | None, held: ExitStack) -> Found | Result:
    if not folder.result.exists():
        folder.require_free()
        held.enter_context(folder.claimed())
    settled = continuing(recipe, folder)
    if not folder.result.exists():
        return Found(settled, folder.read_split(), folder.checkpoints.read())
    try:
        table = table or read_table(recipe.changed(settled).settings.data)
    except InputError as error:  # a result outlives its data
        warn(f"Cannot tell whether the data has changed since this run. {error}")
    else:
        folder.split_of(folder.read_split(), table)
    return folder.read_result()


def _prepare(
    recipe: Recipe, folder: RunFolder, found: Found, table: ImageTable | None, distributed: DistributedContext
) -> "Loop":
    table = table or read_table(recipe.settings.data)
    trainer = recipe.trainer(table, folder.split_of(found.split, table))

    from lowland.common.training.loop import Loop  # its imports take seconds, so the quick checks come first

    return Loop(trainer, folder, hardware.best_device(), distributed, found.checkpoint)
