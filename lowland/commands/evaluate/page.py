"""`evaluate --html`: one file, with its pictures in it, that needs no server and runs no script."""

import base64
import math
import warnings
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from sklearn.metrics import confusion_matrix, precision_recall_curve, precision_recall_fscore_support
from torch import Tensor

from lowland.commands.inference.predictions import Predictions
from lowland.data.images import Rows
from lowland.data.table import other_in
from lowland.heads.calibration import LEAST_TO_BELIEVE, likely_wrong
from lowland.models.backbone import Backbone
from lowland.models.heatmaps import heatmap
from lowland.utils.files import replacing
from lowland.utils.messages import InputError

MOST_PICTURES, POOL_PICTURES = 60, 30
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


class Curve(NamedTuple):
    """Precision against recall, as the class's threshold moves."""

    name: str
    points: str
    """In a square of 100, as SVG takes them."""
    average_precision: float
    now: tuple[float, float] | None
    """The recall and the precision of naming the likeliest class."""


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
    heatmap: str = ""
    """Of the predicted class, in base64."""


def write_page(
    path: Path,
    run: str,
    backbone: Backbone,
    tested: Predictions | None,
    others: Predictions | None,
    pool: Predictions | None,
) -> None:
    """Writes the page about `tested` and the unlabeled `pool`. Wrong labels are sought in `tested` and in `others`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lowland.commands.evaluate", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda share: "n/a" if np.isnan(share) else f"{share:.1%}"
    content = (_of_labeled(backbone, tested, others) if tested else {}) | (_of_pool(pool) if pool else {})
    text = environment.get_template("page.html").render(run=run, tested=tested, pool=pool, **content)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(text.encode(errors="replace"))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --html.") from error


def _of_labeled(backbone: Backbone, tested: Predictions, others: Predictions | None) -> dict[str, Any]:
    classes, labels, predicted = tested.table.classes, tested.labels, tested.predicted
    wrong, bins = predicted != labels, reliability(tested)
    mistakes_by_class = np.bincount(np.concatenate([labels[wrong], predicted[wrong]]), minlength=len(classes))
    shown = np.sort(np.argsort(-mistakes_by_class, kind="stable")[:LARGEST_MATRIX])
    with warnings.catch_warnings(action="ignore"):  # of sets with one class, or with many
        matrix = confusion_matrix(labels, predicted, labels=shown)
        scores = class_scores(classes, labels, predicted)
    doubted = [(each, likely_wrong(each.labels, each.predicted, each.confidence)) for each in (tested, others) if each]
    return {
        "scores": scores,
        "matrix": [
            (classes[label], row.tolist(), max(1, scores[label].images))
            for label, row in zip(shown, matrix, strict=True)
        ],
        "curves": [
            _curve(tested, tested.logits, label) for label in shown if tested.logits is not None and label in labels
        ],
        "is_believable": (~wrong).mean() >= LEAST_TO_BELIEVE,
        "bins": bins,
        "calibration_error": sum(each.images * abs(each.accuracy - each.confidence) for each in bins) / len(wrong),
        "mistakes": _surest(tested, wrong, backbone),
        "mistake_count": wrong.sum(),
        "doubted": sorted((one for each in doubted for one in _surest(*each)), key=lambda one: -one.confidence),
        "doubted_count": sum(mask.sum() for _, mask in doubted),
    }


def _curve(tested: Predictions, logits: Tensor, label: int) -> Curve:
    is_own, chosen = tested.labels == label, tested.predicted == label
    # A test image can be labeled `other` in a run whose model has no such class.
    scores = logits.log_softmax(1)[:, label].numpy() if label < logits.shape[1] else np.zeros(len(is_own))
    precision, recall, _ = precision_recall_curve(is_own, scores)
    points = dict.fromkeys(f"{round(100 * x)},{round(100 - 100 * y)}" for x, y in zip(recall, precision, strict=True))
    now = (chosen[is_own].mean(), is_own[chosen].mean()) if chosen.any() else None
    return Curve(tested.table.classes[label], " ".join(points), float(-np.diff(recall) @ precision[:-1]), now)


def _of_pool(pool: Predictions) -> dict[str, Any]:
    classes, is_other = pool.table.classes, pool.predicted == other_in(pool.table.classes)
    by_confidence = np.argsort(pool.confidence, kind="stable")
    junk = by_confidence[is_other[by_confidence]][::-1]
    return {
        "pool_counts": list(zip(classes, np.bincount(pool.predicted, minlength=len(classes)).tolist(), strict=True)),
        # Evenly from the surest to the least sure, since the surest alone would hide any mistake.
        "junk": _pictures(pool, junk[:: max(1, math.ceil(len(junk) / POOL_PICTURES))]),
        "junk_count": len(junk),
        "unsure": _pictures(pool, by_confidence[:POOL_PICTURES]),
    }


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


def _surest(predictions: Predictions, mask: NDArray[np.bool_], explained_by: Backbone | None = None) -> list[Picture]:
    """Returns pictures of the masked images, the most confident first."""
    places = np.flatnonzero(mask)
    places = places[np.argsort(-predictions.confidence[places], kind="stable")[:MOST_PICTURES]]
    return _pictures(predictions, places, explained_by)


def _pictures(predictions: Predictions, places: Rows, explained_by: Backbone | None = None) -> list[Picture]:
    table, pictures = predictions.table, []
    for row, predicted, confidence in zip(
        predictions.rows[places], predictions.predicted[places], predictions.confidence[places], strict=True
    ):
        image = table.images.open(row, at_least=4 * PICTURE_SIDE)
        heat = _encoded(heatmap(explained_by, image, predicted, PICTURE_SIDE)) if explained_by else ""
        label = "" if predictions.role == "unlabeled" else table.classes[table.labels[row]]
        about = table.name_of(row), label, table.classes[predicted], confidence, predictions.role
        pictures.append(Picture(_encoded(image), *about, heat))
    return pictures


def _encoded(image: Image.Image) -> str:
    small, jpeg = image.convert("RGB"), BytesIO()
    small.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    small.save(jpeg, "JPEG", quality=90)
    return base64.b64encode(jpeg.getvalue()).decode()
