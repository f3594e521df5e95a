"""The data that a finished run was trained on."""

from collections.abc import Iterable
from dataclasses import replace

from lowland.common.data.finding import find_images
from lowland.common.data.images import Rows
from lowland.common.experiment import Experiment
from lowland.common.recipe import Recipe
from lowland.common.runs.run_folder import RunFolder
from lowland.common.settings import Role
from lowland.common.utils.errors import InputError
from lowland.recipes.keys import keys_with

ON_THIS_MACHINE = "workers=auto", "device=auto"
"""Overrides for a stored recipe, which may have run on another machine."""


def require_only_locations(keys: Iterable[str], command: str, also: tuple[str, ...] = ()) -> None:
    reading = "data.layout", "data.columns", "data.skip_unreadable"
    allowed = (*keys_with(Role.LOCATION), *reading, "workers", "device", *also)
    if fixed := [key for key in keys if not any(f"{key}.".startswith(f"{each}.") for each in allowed)]:
        raise InputError(f"{fixed[0]} cannot change for a trained model. {command} takes: {', '.join(allowed)}.")


def experiment_of(recipe: Recipe, folder: RunFolder) -> Experiment:
    """Returns a run's recipe with its stored images and roles. Only `with_images` makes sure of the images."""
    if not (stored := folder.read_data(recipe.settings.data)):
        raise InputError(f"{folder.path} has no {folder.split.name}. Restore it from a copy.")
    return Experiment(recipe, *stored)


def with_images(experiment: Experiment, rows: Rows) -> Experiment:
    """Returns a stored experiment in which the images of `rows` can be opened."""
    return replace(experiment, table=find_images(experiment.table, rows, experiment.settings.data))
