"""Accuracies, from the true and the predicted class of each image."""

from statistics import fmean
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from lowland.common.data.images import Rows
from lowland.common.utils.meter import Metrics

Answers = dict[str, Tensor]
"""For each set of images, [2, N]: their true classes, and the predicted ones. A set is named as in the log."""


class Scores(TypedDict):
    accuracy: float | None
    balanced_accuracy: float | None
    class_accuracy: dict[str, float]


def accuracy(answers: Tensor) -> float:
    true, predicted = answers
    return int((true == predicted).sum()) / len(true)


def largest_class(labels: Rows) -> float:
    """Returns the accuracy of always naming the commonest of the labels."""
    return float(np.bincount(labels).max() / len(labels))


def of_role(answers: Answers, role: str) -> Answers:
    return {name: own for name, own in answers.items() if name.split("/")[0] == role}


def mean_accuracy(answers: Answers) -> float | None:
    """Averages over the sets. Each counts the same, whatever its size."""
    return sum(map(accuracy, answers.values())) / len(answers) if answers else None


def scores_of(answers: Answers, classes: list[str]) -> Scores:
    """Scores the sets. A class's accuracy is over all of them together."""
    if not answers:
        return Scores(accuracy=None, balanced_accuracy=None, class_accuracy={})
    each_class = _class_accuracy(torch.cat(list(answers.values()), dim=1), len(classes))
    known = {name: score for name, score in zip(classes, each_class, strict=True) if score is not None}
    return Scores(accuracy=mean_accuracy(answers), balanced_accuracy=fmean(known.values()), class_accuracy=known)


def by_class(answers: Answers, classes: int) -> Metrics:
    """Returns each class's accuracy and its share of the predictions, over the domains of each role together."""
    metrics: Metrics = {}
    for role in ("val", "test"):
        if sets := of_role(answers, role):
            pooled = torch.cat(list(sets.values()), dim=1)
            counts = pooled[1].bincount(minlength=classes).tolist()
            metrics[f"class_accuracy/{role}"] = _class_accuracy(pooled, classes)
            metrics[f"predictions/{role}"] = [count / pooled.shape[1] for count in counts]
    return metrics


def _class_accuracy(answers: Tensor, classes: int) -> list[float | None]:
    """Returns each class's accuracy, or None for a class with no image."""
    true, predicted = answers
    sizes, hits = (each.bincount(minlength=classes).tolist() for each in (true, true[true == predicted]))
    return [right / size if size else None for right, size in zip(hits, sizes, strict=True)]
