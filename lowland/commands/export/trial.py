"""Tries an export on the run's images, before it is written."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import median

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lowland.commands.inference.classifier import Classifier
from lowland.commands.inference.predictions import experiment_of, with_images
from lowland.commands.inference.summary import exported_thresholds
from lowland.data.images import Rows
from lowland.data.reading import read_table
from lowland.data.table import SPLITS, ImageTable
from lowland.run.recipes import stored_recipe
from lowland.run.recipes.keys import Override
from lowland.utils.messages import InputError, TrainingError, progress

LEAST_AGREEMENT, LEAST_OF_A_CLASS = 0.95, 0.9
SURE = 0.7  # below this confidence, rounding alone may change an answer
# A fault in an exact export shows on any image, but quantizing changes only a few answers.
TO_CHECK_EXACT, TO_CHECK_INT8, TO_QUANTIZE_BY = 20, 200, 64


def sample(model: Classifier, overrides: Sequence[Override], int8: bool) -> tuple[Tensor, str]:
    """Returns images to try the export on, and the words that describe them.

    If the run's images are gone, made-up ones serve for an exact export.
    """
    recipe = stored_recipe(model.run, *overrides)
    count = TO_CHECK_INT8 + TO_QUANTIZE_BY if int8 else TO_CHECK_EXACT
    if overrides:
        source_alone = recipe.settings.data.model_copy(update={"unlabeled": None, "val": None, "test": None})
        table = read_table(source_alone, labeled=False)
        return _prepared(model, table, _mixed(table, table.rows(*SPLITS))[:count]), "of the given images"
    try:
        experiment = experiment_of(recipe, model.run)
        table, split = experiment.table, experiment.split
        test = split.test[:0] if table.is_benchmark else split.test
        # Held-out images come first, since a model is surer of those that it has trained on.
        by_role = table.compared, split.val, test, split.training
        rows = np.concatenate([_mixed(table, rows) for rows in by_role])
        rows = rows[np.sort(_turns(table.labels[rows]).argsort(kind="stable")[:count])]
        return _prepared(model, with_images(experiment, rows).table, rows), "of its images"
    except InputError as error:
        if int8:
            raise InputError(
                f"--int8 needs images like those of {model.run.path}, whose own cannot be found. "
                "Name some with data.source=FOLDER."
            ) from error
    channels, *size = model.backbone.preprocessing.shape
    patches = torch.rand(TO_CHECK_EXACT, channels, 5, 5, generator=torch.Generator().manual_seed(0))
    return interpolate(patches, size, mode="bilinear"), "made-up images"


def _mixed(table: ImageTable, rows: Rows) -> Rows:
    """Returns the rows in the order of their hashes, since a source lists its images by class."""
    return rows[table.hashes[rows].argsort(kind="stable")]


def _prepared(model: Classifier, table: ImageTable, rows: Rows) -> Tensor:
    return model.prepare(map(table.images.open, rows))


@torch.no_grad()
def tried(runner: Callable[[Tensor], Tensor], model: Classifier, images: Tensor) -> tuple[float, Tensor, Tensor]:
    """Returns the export's seconds for an image, its probabilities, and the model's."""
    times, theirs = [], []
    with progress("checking the export", len(images), "images") as bar:
        for image in images.split(1):
            started = time.perf_counter()
            theirs.append(runner(image))
            times.append(time.perf_counter() - started)
            bar.advance()
    ours = [model(some) for some in images.split(20)]
    return median(times), torch.cat(theirs).softmax(1), torch.cat(ours).softmax(1)


@torch.no_grad()
def for_ranges(model: Classifier, images: Tensor) -> Tensor:
    """Returns a mask of the images that set the ranges of 8-bit values, which are the last of each class."""
    predicted = torch.cat([model(some).argmax(1) for some in images.split(20)]).numpy()[::-1]
    turns = _turns(predicted)
    candidates = np.flatnonzero(turns < np.maximum(1, np.bincount(predicted)[predicted] // 2))
    chosen = candidates[turns[candidates].argsort(kind="stable")][: min(TO_QUANTIZE_BY, len(images) // 2)]
    return torch.from_numpy(np.isin(np.arange(len(images))[::-1], chosen))


def _turns(labels: Rows) -> Rows:
    """Returns how many earlier entries have each entry's label. In that order, a rare class comes early."""
    order, turns = labels.argsort(kind="stable"), np.empty_like(labels)
    turns[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return turns


def require_agreement(theirs: Tensor, ours: Tensor, classes: list[str], checked_on: str, int8: bool) -> float:
    """Returns the share of the images on which an export gives the run's probabilities or, in int8, its class."""
    confidence, predicted = ours.max(1)
    agrees = (theirs.argmax(1) == predicted if int8 else (theirs - ours).abs().amax(1) < 0.01).double()
    faults = [f"{agrees.mean():.0%} of {checked_on}"] if agrees.mean() < LEAST_AGREEMENT else []
    for label in predicted[confidence > SURE].unique().tolist():
        if (own := agrees[(predicted == label) & (confidence > SURE)]).mean() < LEAST_OF_A_CLASS:
            faults.append(f"{own.sum():.0f} of the {len(own)} images that the run takes for '{classes[label]}'")
    if faults:
        advice = " Export it without --int8. A well-trained student of `lowland distill` suits int8." if int8 else ""
        raise TrainingError(f"The export agrees with the run on only {faults[0]}, so it is not written.{advice}")
    return agrees.mean().item()


def supported_thresholds(model: Classifier, theirs: Tensor, ours: Tensor) -> dict[str, dict[str, float]]:
    """Returns the run's thresholds by accuracy and class, where the export's own mistakes leave room for them."""
    (confidence, predicted), supported = (each.numpy() for each in theirs.max(1)), {}
    differs = predicted != ours.argmax(1).numpy()
    for accuracy, thresholds in exported_thresholds(model.run, len(model.classes)).items():
        kept = confidence >= thresholds[predicted]
        if differs[kept].sum() <= (1 - accuracy) / 2 * kept.sum():
            named = zip(model.classes, thresholds.tolist(), strict=True)
            supported[str(accuracy)] = {name: least for name, least in named if math.isfinite(least)}
    return supported
