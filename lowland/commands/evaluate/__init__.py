"""`lowland evaluate`: scores a run's model on its own test images, or on others."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Column, Table

from lowland.commands.inference.classifier import Classifier, load_on
from lowland.commands.inference.predictions import (
    ON_THIS_MACHINE,
    Predictions,
    experiment_of,
    predictions_of,
    require_only_locations,
    with_images,
)
from lowland.data.readers import read_source
from lowland.data.reading import join, split_of, tell_of_left_out, with_other
from lowland.data.settings import absolute, require_unambiguous
from lowland.data.sources.listing import Account
from lowland.data.split import fair_sample, with_labels, without
from lowland.data.table import ImageTable
from lowland.models.scoring import accuracy, largest_class, scores_of
from lowland.run.experiment import Recipe
from lowland.run.folder.result import Result, as_fields, in_words
from lowland.run.folder.run_folder import RunFolder
from lowland.run.folder.stored_table import read_stored_table
from lowland.run.recipes import stored_recipe
from lowland.run.recipes.keys import split_overrides
from lowland.run.stages.finish import tested_on
from lowland.run.stages.provenance import seen_by
from lowland.utils import hardware
from lowland.utils.files import expanded
from lowland.utils.messages import InputError, counted, note, stdout
from lowland.utils.user_code import NOTHING, PYTHON, Passed

MOST_OF_THE_POOL = 5000
NO_TEST_IMAGES = "There are no labeled test images. Name some with data.test=FOLDER or, in Python, `dataset`."


def evaluate(run: str | PathLike[str], dataset: Any = None, *, trust_code: bool = False) -> Result:
    """Returns the run's result, with the accuracies of its model on `dataset`, or else on its own test images.

    `dataset` is what `train` takes as `labeled`, or a place that `data.test` could name.
    """
    folder = RunFolder(expanded(run))
    model, recipe = _opened(folder, [], trust_code)
    if dataset is None:
        tested, held_out = own_predictions(model, recipe, folder)
        if held_out and not tested:
            return folder.read_result()
    elif isinstance(dataset, str | PathLike):
        tested = _other_predictions(model, recipe, folder, str(dataset))
    else:
        tested = _other_predictions(model, recipe, folder, f"{PYTHON}test", {f"{PYTHON}test": dataset})
    if not tested:
        raise InputError(NO_TEST_IMAGES)
    result = replace(folder.read_result(), **as_fields(scores_of(tested.answers(), tested.table.classes)))
    result = replace(result, largest_class=largest_class(tested.labels))
    return result if dataset is None else replace(result, tested_on="")


def show(run: Path, overrides: list[str], trust_code: bool, page: Path | None) -> None:
    if page and page.exists():
        raise InputError(f"{page} exists already. Name a new file in --html.")
    if places := [word for word in overrides if "=" not in word]:
        raise InputError(f"To score other images, write data.test={places[0]}.")
    folder, changes = RunFolder(run), split_overrides(overrides)
    require_only_locations(changes, "evaluate")
    other = changes.pop("data.test", None)
    model, recipe = _opened(folder, [f"{key}={text}" for key, text in changes.items()], trust_code)
    if other:
        tested, held_out = _other_predictions(model, recipe, folder, other), None
    else:
        tested, held_out = own_predictions(model, recipe, folder, shown=bool(page))
    if not tested:  # what calibrated the model stands in for test images
        tested, held_out = held_out, None
    pool = _pool_predictions(model, recipe, folder) if page and not other else None
    if not (tested or pool):
        raise InputError(NO_TEST_IMAGES)
    if page:
        from lowland.commands.evaluate.page import write_page

        write_page(page, str(run), model.backbone, tested, held_out, pool)
        note(f"Wrote {page}")
    if tested:
        stdout.print(f"{tested.summary()}\n", _grid(tested))
    else:
        stdout.print(f"The accuracy is unknown. {NO_TEST_IMAGES}")


def own_predictions(
    model: Classifier, recipe: Recipe, folder: RunFolder, shown: bool = False
) -> tuple[Predictions | None, Predictions | None]:
    """Returns the predictions for the run's test images, and the held-out predictions that the run stored.

    If `shown`, the held-out images can be opened too.
    """
    experiment, stored = experiment_of(recipe, folder), folder.read_held_out()
    split = experiment.split
    experiment = with_images(experiment, np.concatenate([split.test, stored.rows]) if shown and stored else split.test)
    tested = held_out = None
    if len(split.test):
        workers = recipe.settings.workers_on(model.backbone.device)
        tested = predictions_of(model.backbone, experiment.table, experiment.by_domain(split.test), workers)
        tested = replace(tested, adapted=bool(recipe.settings.data.target_domains), place=tested_on(experiment))
    if stored and stored.role != "test":
        held_out = Predictions(stored.role, experiment.table, {"": stored.rows}, stored.predicted, stored.confidence)
        place = ["new domains"] if stored.new_domains is not None else experiment.place_of(stored.rows)
        folds = folder.read_result().cross_validation if stored.role == "cross-validated" else None
        held_out = replace(held_out, place=" of ".join(place), stated=in_words(folds) if folds else "")
        held_out = replace(held_out, logits=folder.read_held_out_logits() if shown else None)
    return tested, held_out


def _pool_predictions(model: Classifier, recipe: Recipe, folder: RunFolder) -> Predictions | None:
    """Returns the predictions for a sample of the run's unlabeled images, if it has any and they are still there."""
    experiment = experiment_of(recipe, folder)
    unlabeled = without(experiment.split.training, experiment.split.labeled)
    if not len(rows := fair_sample(experiment.table, unlabeled, MOST_OF_THE_POOL)):
        return None
    try:
        table = with_images(experiment, rows).table
    except InputError:
        note("The page leaves out the unlabeled images, since some are gone.")
        return None
    predictions = predictions_of(model.backbone, table, {"": rows}, recipe.settings.workers_on(model.backbone.device))
    place = f"a sample of the {len(unlabeled):,}" if len(rows) < len(unlabeled) else ""
    return replace(predictions, role="unlabeled", place=place)


def _opened(folder: RunFolder, overrides: list[str], trust_code: bool) -> tuple[Classifier, Recipe]:
    folder.require_model()
    recipe = stored_recipe(folder, *ON_THIS_MACHINE, *overrides)
    return load_on(hardware.best_device(recipe.settings.device), folder, trust_code), recipe


def _other_predictions(
    model: Classifier, recipe: Recipe, folder: RunFolder, location: str, passed: Passed = NOTHING
) -> Predictions | None:
    require_unambiguous(location)
    data = recipe.settings.data.model_copy(update={"pixel_range": model.pixel_range})
    account = Account()
    by_split = {"test": split_of(read_source(absolute(location), data, account, passed), "test")}
    table = join(by_split, with_other(model.classes, by_split), data.model_copy(update={"source": location}), account)
    tell_of_left_out(account, table)
    if not len(rows := with_labels(table, table.rows("test"))):
        return None
    unseen = rows if _is_published_test_set(folder, table) else rows[~seen_by(folder, table)[rows]]
    if not len(unseen):
        raise InputError(f"{folder.path} has trained on all these images, or on their near copies. Name other ones.")
    if len(unseen) < len(rows):
        note(f"Leaving out {counted(len(rows) - len(unseen), 'image')} with the origin of a training image.")
    workers = recipe.settings.workers_on(model.backbone.device)
    return predictions_of(model.backbone, table, table.by_domain(unseen), workers)


def _is_published_test_set(folder: RunFolder, table: ImageTable) -> bool:
    """Whether these are just the test images of a run on a benchmark, which are scored with their copies."""
    if not folder.table.exists() or not (own := read_stored_table(folder.table)).is_benchmark:
        return False
    return set(own.hashes[own.rows("test")]) == set(table.hashes)


def _grid(tested: Predictions) -> Table:
    by_domain, classes = tested.answers(), tested.table.classes
    grid = Table("", Column("images", justify="right"), Column("accuracy", justify="right"), box=None, pad_edge=False)
    if len(by_domain) > 1:
        for name, answers in by_domain.items():
            grid.add_row(f"domain {name}", f"{answers.shape[1]:,}", f"{accuracy(answers):.2%}")
    sizes = dict(zip(classes, np.bincount(tested.labels, minlength=len(classes)), strict=True))
    for name, score in scores_of(by_domain, classes)["class_accuracy"].items():
        grid.add_row(f"class {name}", f"{sizes[name]:,}", f"{score:.2%}")
    return grid
