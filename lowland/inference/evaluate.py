"""`lowland evaluate`: scores a run's model on its own test images, or on others."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from rich.table import Column, Table

from lowland.common.data.catalog import Catalog, join, split_of
from lowland.common.data.images import Rows
from lowland.common.data.reading import read_source
from lowland.common.data.settings import absolute
from lowland.common.data.split import with_labels
from lowland.common.evaluation.outputs import confusions
from lowland.common.evaluation.scores import accuracy, balanced_accuracy, class_accuracy, mean_accuracy
from lowland.common.runs.run_folder import RunFolder
from lowland.common.utils import hardware
from lowland.common.utils.console import stdout, warn
from lowland.common.utils.errors import InputError
from lowland.inference.classifier import load
from lowland.inference.own_data import trainer_of
from lowland.recipes import Recipe, trusted_recipe
from lowland.recipes.keys import LOCATION_KEYS, split_overrides

ALLOWED = (*LOCATION_KEYS, "data.layout", "data.columns", "data.skip_unreadable", "workers")


def evaluate(run: Path, overrides: list[str], trust_code: bool) -> None:
    if places := [word for word in overrides if "=" not in word]:
        raise InputError(f"To score other images, write data.test={places[0]}.")
    changes = split_overrides(overrides)
    if fixed := [key for key in changes if not any(f"{key}.".startswith(f"{allowed}.") for allowed in ALLOWED)]:
        raise InputError(f"{fixed[0]} cannot change for a trained model. evaluate takes: {', '.join(ALLOWED)}.")
    model, folder, device = load(run, trust_code=trust_code), RunFolder(run), hardware.best_device()
    other = changes.pop("data.test", None)
    changed = [f"{key}={text}" for key, text in ({"workers": "auto"} | changes).items()]
    recipe = trusted_recipe(folder, *changed, trust_code=trust_code)
    catalog, sets = _other_images(recipe, other, model.classes) if other else _own_images(recipe, folder)
    if not sets:
        raise InputError("There are no labeled test images. Name some with data.test=FOLDER.")
    if other:
        _warn_if_trained_on(catalog, recipe, folder)

    workers = int(recipe.settings.resolved(device).workers)
    (by_set,) = confusions([model._model.to(device)], catalog, model._preprocessing, sets, workers)
    counts = list(by_set.values())
    table = Table("", Column("images", justify="right"), Column("accuracy", justify="right"), box=None, pad_edge=False)
    if len(counts) > 1:
        for name, confusion in by_set.items():
            table.add_row(f"domain {name}", f"{int(confusion.sum()):,}", f"{accuracy(confusion):.2%}")
    for name, score in class_accuracy(counts, model.classes).items():
        size = sum(int(confusion[model.classes.index(name)].sum()) for confusion in counts)
        table.add_row(f"class {name}", f"{size:,}", f"{score:.2%}")
    over = " (the mean over domains)" if len(counts) > 1 else ""
    balanced = balanced_accuracy(counts, model.classes)
    stdout.print(f"test accuracy {mean_accuracy(counts):.2%}{over}, balanced accuracy {balanced:.2%}\n", table)


def _own_images(recipe: Recipe, folder: RunFolder) -> tuple[Catalog, dict[str, Rows]]:
    trainer = trainer_of(recipe, folder)
    return trainer.catalog, {name: rows for name, rows in trainer.groups(trainer.split.test).items() if len(rows)}


def _other_images(recipe: Recipe, location: str, classes: list[str]) -> tuple[Catalog, dict[str, Rows]]:
    data = recipe.settings.data
    catalog = join("", {"test": split_of(read_source(absolute(location), data), "test")}, classes, data.skip_unreadable)
    return catalog, catalog.by_domain(with_labels(catalog, catalog.rows("test")))


def _warn_if_trained_on(other: Catalog, recipe: Recipe, folder: RunFolder) -> None:
    with suppress(InputError):  # the training data need not be here any more
        trainer = trainer_of(recipe, folder)
        if count := np.isin(other.hashes, trainer.catalog.hashes[trainer.split.unlabeled]).sum():
            warn(f"{count:,} of these {len(other.hashes):,} images were trained on, so this is no fair test.")
