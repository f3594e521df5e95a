"""Accuracies, from the true and the predicted class of each image."""

from statistics import fmean
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from lowland.common.data.images import Rows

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
    true, predicted = torch.cat(list(answers.values()), dim=1)
    sizes, hits = (each.bincount(minlength=len(classes)).tolist() for each in (true, true[true == predicted]))
    by_class = {name: right / size for name, right, size in zip(classes, hits, sizes, strict=True) if size}
    return Scores(accuracy=mean_accuracy(answers), balanced_accuracy=fmean(by_class.values()), class_accuracy=by_class)
