"""The data that a finished run was trained on."""

from collections.abc import Iterable

from lowland.common.data.table import ImageTable, read_table
from lowland.common.runs.run_folder import RunFolder
from lowland.common.training.trainer import Trainer
from lowland.common.utils.errors import InputError
from lowland.recipes import Recipe
from lowland.recipes.keys import LOCATION_KEYS


def require_only_locations(keys: Iterable[str], command: str, also: tuple[str, ...] = ()) -> None:
    allowed = (*LOCATION_KEYS, "data.layout", "data.columns", "data.skip_unreadable", "workers", *also)
    if fixed := [key for key in keys if not any(f"{key}.".startswith(f"{each}.") for each in allowed)]:
        raise InputError(f"{fixed[0]} cannot change for a trained model. {command} takes: {', '.join(allowed)}.")


def trainer_of(recipe: Recipe, folder: RunFolder, table: ImageTable | None = None) -> Trainer:
    """With the run's own split. `table` is the recipe's data, where the caller has read it already."""
    table = table or read_table(recipe.settings.data)
    try:
        split = folder.split_of(folder.read_split(), table)
    except InputError as error:
        raise InputError(
            f"The data is not what {folder.path} was trained on, so its own images cannot be found. "
            "Name the original in data.source or, to evaluate, other images in data.test."
        ) from error
    return recipe.trainer(table, split)
