"""What held-out predictions say of a model: how far to trust its confidence, and its accuracy."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from lowland.common.data.images import Rows

Floats = NDArray[np.float64]
WILSON_Z = 0.5  # a larger one gives up many images for little accuracy
VALUES_TO_FIT_TO = 2**22  # one number needs no more, and 10,000 classes would give far more


@dataclass(frozen=True)
class HeldOut:
    """What `held_out.json` holds: predictions for labeled images, by a model that was not trained on them."""

    temperature: float
    """The confidences and the saved model's head already include this temperature."""
    role: str
    """`validation`, `cross-validated` or `test`."""
    new_domains: Rows | None
    """Each image's domain, if the model that predicted it had seen none of that domain."""
    rows: Rows
    labels: Rows
    predicted: Rows
    confidence: Floats
    suggested: bool = False
    """Whether a model picked the images, so that they are no fair sample."""
    other: int | None = None
    """The number of the class `other`."""

    @property
    def right(self) -> NDArray[np.bool_]:
        return self.predicted == self.labels

    @property
    def of_classes(self) -> NDArray[np.bool_]:
        """A mask of the images that the model gave a class. Easy images of `other` must not vouch for those."""
        return self.predicted != self.other

    def least_confidence(self, accuracy: float) -> float | None:
        """Returns the lowest confidence above which the accuracy is met in each new domain, also without `other`."""
        domains = np.zeros_like(self.rows) if self.new_domains is None else self.new_domains
        thresholds = np.unique(self.confidence)
        holds = np.ones(len(thresholds), bool)
        for own in (mask & (domains == each) for each in np.unique(domains) for mask in (True, self.of_classes)):
            meets = _meets(self.confidence[own], self.right[own], thresholds, accuracy)
            if not meets.any():
                return None
            holds &= meets | (thresholds > self.confidence[own].max())
        return float(thresholds[holds][0]) if holds.any() else None


def _meets(confidence: Floats, right: NDArray[np.bool_], thresholds: Floats, accuracy: float) -> NDArray[np.bool_]:
    """Whether, above each threshold, both the mean confidence and Wilson's bound on accuracy meet the target.

    The bound alone is met too often by chance, since so many thresholds are tried.
    """
    order, counts = np.argsort(-confidence), np.arange(1, len(right) + 1)
    confidence, share, spread = confidence[order], np.cumsum(right[order]) / counts, WILSON_Z**2 / counts
    bound = (share + spread / 2 - np.sqrt(spread * share * (1 - share) + spread**2 / 4)) / (1 + spread)
    by_count = np.concatenate([[False], np.minimum(bound, np.cumsum(confidence) / counts) >= accuracy])
    return by_count[np.searchsorted(-confidence, -thresholds, side="right")]


def likely_wrong(labels: Rows, predicted: Rows, confidence: Floats) -> NDArray[np.bool_]:
    """Returns a mask of the mistakes in which the model is as sure of a class as it is on average when that is right.

    After confident learning (Northcutt et al., arXiv 1911.00068).
    """
    right = predicted == labels
    sums, sizes = (np.bincount(predicted, weights) for weights in (confidence * right, right))
    return ~right & (sizes[predicted] > 0) & (confidence * sizes[predicted] >= sums[predicted])


def confidence_of(logits: Tensor, temperature: float) -> Floats:
    return torch.cat([(some.double() / temperature).softmax(1).amax(1) for some in logits.split(1024)]).numpy()


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Finds the temperature with the least log-loss (Guo et al., arXiv 1706.04599).

    As in Platt's scaling, n labels are smoothed by 1 / (n + 2).
    Otherwise a few images that are all right would make every confidence 1.
    """
    from scipy.optimize import minimize_scalar  # it takes a second to import

    every = math.ceil(logits.numel() / VALUES_TO_FIT_TO)
    logits, labels = logits[::every], labels[::every]

    def loss(log: float) -> float:
        return cross_entropy(logits.double() / math.exp(log), labels, label_smoothing=1 / (len(labels) + 2)).item()

    return math.exp(minimize_scalar(loss, bounds=(-8, 8), method="bounded").x)
