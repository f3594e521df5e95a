"""Accuracies from counts of [true class, predicted class]."""

from statistics import fmean

import torch
from torch import Tensor


def accuracy(confusion: Tensor) -> float:
    return int(confusion.trace()) / int(confusion.sum())


def of_role(confusions: dict[str, Tensor], role: str) -> list[Tensor]:
    return [confusion for name, confusion in confusions.items() if name.split("/")[0] == role]


def mean_accuracy(confusions: list[Tensor]) -> float | None:
    """Each set counts the same, whatever its size."""
    return sum(map(accuracy, confusions)) / len(confusions) if confusions else None


def class_accuracy(confusions: list[Tensor], classes: list[str]) -> dict[str, float]:
    """Over all the sets together, for each class that they have."""
    if not confusions:
        return {}
    total = torch.stack(confusions).sum(0)
    counts = zip(classes, total.diagonal().tolist(), total.sum(1).tolist(), strict=True)
    return {name: right / size for name, right, size in counts if size}


def balanced_accuracy(confusions: list[Tensor], classes: list[str]) -> float | None:
    return fmean(class_accuracy(confusions, classes).values()) if confusions else None
