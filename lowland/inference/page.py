"""`evaluate --html`: one file, with its pictures in it, that needs no server and runs no script."""

import base64
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
import torch
from numpy.typing import NDArray

from lowland.common.evaluation.scores import class_counts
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
    precision: float | None
    """None where the model never names the class."""
    recall: float | None
    f1: float | None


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
    """`others` are searched for wrong labels too."""
    classes, confusions = tested.table.classes, list(tested.confusions().values())
    right, true, said = counts = class_counts(confusions)
    shown = (2 * right - true - said).argsort(stable=True)[:LARGEST_MATRIX].sort().values
    matrix = torch.stack([each.index_select(0, shown).index_select(1, shown).to_dense() for each in confusions]).sum(0)
    wrong, bins = tested.predicted != tested.labels, reliability(tested)
    doubted = [(each, likely_wrong(each)) for each in (tested, others) if each]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lowland.inference", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["percent"] = lambda share: "n/a" if share is None else f"{share:.1%}"
    text = environment.get_template("page.html").render(
        run=run,
        tested=tested,
        scores=[class_scores(name, *own) for name, own in zip(classes, counts.T.tolist(), strict=True)],
        matrix=[
            (classes[row], matrix[place].tolist(), max(1, int(true[row]))) for place, row in enumerate(shown.tolist())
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


def class_scores(name: str, right: int, true: int, said: int) -> ClassScores:
    shares = ((right, said), (right, true), (2 * right, true + said))
    return ClassScores(name, true, *(part / whole if whole else None for part, whole in shares))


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
    """The most confident first."""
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
