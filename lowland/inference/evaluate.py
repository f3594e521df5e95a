"""`lowland evaluate`: scores a run's model on its own test images, or on others."""

from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Column, Table

from lowland.common.data.images import Rows
from lowland.common.data.reading import read_source
from lowland.common.data.settings import absolute
from lowland.common.data.split import with_labels
from lowland.common.data.table import ImageTable, join, split_of
from lowland.common.evaluation.scores import accuracy, balanced_accuracy, class_accuracy, class_counts, mean_accuracy
from lowland.common.runs.result import Result
from lowland.common.runs.run_folder import RunFolder
from lowland.common.utils import hardware
from lowland.common.utils.console import note, stdout, warn
from lowland.common.utils.errors import InputError
from lowland.common.utils.passed import PYTHON, passing
from lowland.inference.classifier import load
from lowland.inference.own_data import require_only_locations, trainer_of
from lowland.inference.predictions import Predictions, held_out_predictions, predictions_of
from lowland.recipes import Recipe, trusted_recipe
from lowland.recipes.keys import split_overrides


def evaluate(run: str | PathLike[str], dataset: Any = None, *, trust_code: bool = False) -> Result:
    """The run's result, with the accuracies of its model on `dataset`, or else on its own test images.

    `dataset` is what `train` takes as `labeled`, or a place that `data.test` could name.
    """
    folder, name = RunFolder(Path(run).expanduser()), f"{PYTHON}test"
    other = dataset if dataset is None or isinstance(dataset, str | PathLike) else name
    with passing({name: dataset}):
        tested, _ = predictions(folder, [] if other is None else [f"data.test={other}"], trust_code, held_out=False)
    counts, classes = list(tested.confusions().values()), tested.table.classes
    return replace(
        folder.read_result(),
        accuracy=mean_accuracy(counts),
        balanced_accuracy=balanced_accuracy(counts, classes),
        class_accuracy=class_accuracy(counts, classes),
    ).of_run(folder.path)


def print_evaluation(run: Path, overrides: list[str], trust_code: bool, page: Path | None) -> None:
    if page and page.exists():
        raise InputError(f"{page} exists already. Name a new file in --html.")
    tested, others = predictions(RunFolder(run), overrides, trust_code, held_out=True)
    by_set, classes = tested.confusions(), tested.table.classes
    counts = list(by_set.values())
    grid = Table("", Column("images", justify="right"), Column("accuracy", justify="right"), box=None, pad_edge=False)
    if len(counts) > 1:
        for name, confusion in by_set.items():
            grid.add_row(f"domain {name}", f"{int(confusion.values().sum()):,}", f"{accuracy(confusion):.2%}")
    sizes = dict(zip(classes, class_counts(counts)[1].tolist(), strict=True))
    for name, score in class_accuracy(counts, classes).items():
        grid.add_row(f"class {name}", f"{sizes[name]:,}", f"{score:.2%}")
    if page:
        from lowland.inference.page import write_page

        write_page(page, str(run), tested, others)
        note(f"Wrote {page}")
    stdout.print(f"{tested.summary()}\n", grid)


def predictions(
    folder: RunFolder, overrides: list[str], trust_code: bool, held_out: bool
) -> tuple[Predictions, Predictions | None]:
    """Those to score, and any others that the run has stored. These stand in for a test set if `held_out` allows."""
    if places := [word for word in overrides if "=" not in word]:
        raise InputError(f"To score other images, write data.test={places[0]}.")
    changes = split_overrides(overrides)
    require_only_locations(changes, "evaluate")
    model, device = load(folder.path, trust_code=trust_code), hardware.best_device()
    other = changes.pop("data.test", None)
    changed = [f"{key}={text}" for key, text in ({"workers": "auto"} | changes).items()]
    recipe = trusted_recipe(folder, *changed, trust_code=trust_code)
    table, sets = _other_images(recipe, other, model.classes) if other else _own_images(recipe, folder)
    stored = held_out_predictions(folder, table) if held_out and not other else None
    if stored and not sets:
        return stored, None
    if not sets:
        raise InputError("There are no labeled test images. Name some with data.test=FOLDER or, in Python, `dataset`.")
    if other:
        _warn_if_trained_on(table, recipe, folder)
    tested = predictions_of(model.to(device), table, sets, int(recipe.settings.resolved(device).workers))
    return replace(tested, adapted=not other and bool(recipe.protocol().get("data.adapt"))), stored


def _own_images(recipe: Recipe, folder: RunFolder) -> tuple[ImageTable, dict[str, Rows]]:
    trainer = trainer_of(recipe, folder)
    return trainer.table, {name: rows for name, rows in trainer.groups(trainer.split.test).items() if len(rows)}


def _other_images(recipe: Recipe, location: str, classes: list[str]) -> tuple[ImageTable, dict[str, Rows]]:
    data = recipe.settings.data
    by_split = {"test": split_of(read_source(absolute(location), data), "test")}
    table = join(location, by_split, classes, data.skip_unreadable)
    return table, table.by_domain(with_labels(table, table.rows("test")))


def _warn_if_trained_on(other: ImageTable, recipe: Recipe, folder: RunFolder) -> None:
    with suppress(InputError):  # the training data need not be here any more
        trainer = trainer_of(recipe, folder)
        if count := np.isin(other.pixel_hashes, trainer.table.pixel_hashes[trainer.split.unlabeled]).sum():
            warn(f"{count:,} of these {len(other.hashes):,} images were trained on, so this is no fair test.")
