"""The data that a finished run was trained on."""

from lowland.common.data.catalog import Catalog, read_catalog
from lowland.common.runs.run_folder import RunFolder
from lowland.common.training.trainer import Trainer
from lowland.common.utils.errors import InputError
from lowland.recipes import Recipe


def trainer_of(recipe: Recipe, folder: RunFolder, catalog: Catalog | None = None) -> Trainer:
    """With the run's own split. `catalog` is the recipe's data, where the caller has read it already."""
    catalog = catalog or read_catalog(recipe.settings.data)
    try:
        split = folder.split_of(folder.read_split(), catalog)
    except InputError as error:
        raise InputError(
            f"The data is not what {folder.path} was trained on, so its own images cannot be found. "
            "Name the original in data.source or, to evaluate, other images in data.test."
        ) from error
    return recipe.trainer(catalog, split)
