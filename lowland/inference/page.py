"""`evaluate --html`: one file, with its pictures in it, that needs no server and runs no script."""

import base64
import warnings
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from lowland.common.data.images import Rows
from lowland.common.utils.errors import InputError
from lowland.common.utils.stored import replacing
from lowland.inference.predictions import Predictions

MOST_PICTURES = 60
PICTURE_SIDE = 160
LARGEST_MATRIX = 50
BINS = 10


class ClassScores(NamedTuple):
    name: str
    images: int
    precision: float
    """NaN where the model never names the class."""
    recall: float
    f1: float


class Bin(NamedTuple):
    confidence: float
    accuracy: float
    images: int


class Picture(NamedTuple):
    jpeg: str
    """In base64."""
    name: str
    label: str
    predicted: str
    confidence: float
    role: str


def write_page(path: Path, run: str, tested: Predictions, others: Predictions | None) -> None:
    """Writes the page of `tested`. `others` are searched for wrong labels too."""
    classes, labels, predicted = tested.table.classes, tested.labels, tested.predicted
    mistakes = np.concatenate([labels[labels != predicted], predicted[labels != predicted]])
    shown = np.sort(np.argsort(-np.bincount(mistakes, minlength=len(classes)), kind="stable")[:LARGEST_MATRIX])
    with warnings.catch_warnings(action="ignore"):  # of sets with one class, or with many
        matrix = confusion_matrix(labels, predicted, labels=shown)
        scores = class_scores(classes, labels, predicted)
    wrong, bins = tested.predicted != tested.labels, reliability(tested)
    doubted = [(each, likely_wrong(each)) for each in (tested, others) if each]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lowland.inference", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["percent"] = lambda share: "n/a" if np.isnan(share) else f"{share:.1%}"
    text = environment.get_template("page.html").render(
        run=run,
        tested=tested,
        scores=scores,
        matrix=[
            (classes[label], row.tolist(), max(1, scores[label].images))
            for label, row in zip(shown, matrix, strict=True)
        ],
        bins=bins,
        calibration_error=sum(each.images * abs(each.accuracy - each.confidence) for each in bins) / len(wrong),
        mistakes=_pictures(tested, wrong),
        mistake_count=wrong.sum(),
        doubted=sorted((one for each in doubted for one in _pictures(*each)), key=lambda one: -one.confidence),
        doubted_count=sum(mask.sum() for _, mask in doubted),
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(text.encode(errors="replace"))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --html.") from error


def class_scores(classes: list[str], labels: Rows, predicted: Rows) -> list[ClassScores]:
    *shares, sizes = precision_recall_fscore_support(
        labels, predicted, labels=range(len(classes)), zero_division=np.nan
    )
    return [ClassScores(*each) for each in zip(classes, sizes.astype(int), *shares, strict=True)]


def reliability(predictions: Predictions) -> list[Bin]:
    confidence, right = predictions.confidence, predictions.predicted == predictions.labels
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    members = (bins == each for each in np.unique(bins))
    return [Bin(confidence[own].mean(), right[own].mean(), own.sum()) for own in members]


def likely_wrong(predictions: Predictions) -> NDArray[np.bool_]:
    """The mistakes in which the model is as sure of a class as it is on average when that class is right.

    After confident learning (Northcutt et al., arXiv 1911.00068).
    """
    predicted, count = predictions.predicted, len(predictions.table.classes)
    right = predicted == predictions.labels
    sums, sizes = (np.bincount(predicted, weights, count) for weights in (predictions.confidence * right, right))
    return ~right & (sizes[predicted] > 0) & (predictions.confidence * sizes[predicted] >= sums[predicted])


def _pictures(predictions: Predictions, mask: NDArray[np.bool_]) -> list[Picture]:
    """Returns pictures of the masked images, the most confident first."""
    table, places, pictures = predictions.table, np.flatnonzero(mask), []
    for place in places[np.argsort(-predictions.confidence[places], kind="stable")[:MOST_PICTURES]]:
        row, jpeg = predictions.rows[place], BytesIO()
        image = table.images.open(row, at_least=PICTURE_SIDE).convert("RGB")
        image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
        image.save(jpeg, "JPEG", quality=90)
        label, predicted = table.classes[table.labels[row]], table.classes[predictions.predicted[place]]
        about = table.name_of(row), label, predicted, predictions.confidence[place], predictions.role
        pictures.append(Picture(base64.b64encode(jpeg.getvalue()).decode(), *about))
    return pictures
