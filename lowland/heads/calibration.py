"""What held-out images say of a model: how far to trust its confidence, and where to put thresholds."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from lowland.data.images import Rows

Floats = NDArray[np.float64]
WILSON_Z = 0.5  # a larger one gives up many images for little accuracy
FEWEST_TO_VOUCH = 4  # held-out images above a threshold; a higher accuracy needs so many that half a mistake is due
VALUES_TO_FIT_TO = 2**22  # one number needs no more, and 10,000 classes would give far more
LEAST_TO_BELIEVE = 0.8  # a model that is right less often is not believed against a label
RECALL_RISK = 0.1  # how often a recall may fall short of its target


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
    def domains(self) -> Rows:
        """`new_domains`, or one domain for all images where none was held out."""
        return np.zeros_like(self.rows) if self.new_domains is None else self.new_domains

    def thresholds(self, accuracy: float, classes: int) -> Floats:
        """Returns for each class the lowest confidence above which its predictions are so accurate, or infinity.

        Each class must show that itself, in each new domain, since a batch may hold any shares of them.
        """
        found = np.full(classes, np.inf)
        for label in np.unique(self.predicted):
            confidence, right, places = (
                each[self.predicted == label] for each in (self.confidence, self.right, self.domains)
            )
            candidates = np.unique(confidence)
            holds = np.ones(len(candidates), bool)
            for own in (places == each for each in np.unique(places)):
                meets = _meets(confidence[own], right[own], candidates, accuracy)
                holds &= meets.any() & (meets | (candidates > confidence[own].max()))
            found[label] = candidates[holds].min(initial=np.inf)
        # A few lucky images must not admit labels that the model itself thinks far more often wrong than is allowed.
        return found.clip(min=1 - 1.5 * (1 - accuracy))


def recall_threshold(scores: Floats, recall: float) -> float:
    """Returns the highest of a class's held-out `scores` that so many new images of it should reach.

    The k-th lowest of n scores falls short of the recall as often as a binomial count of misses stays under k.
    """
    from scipy.special import bdtr  # the binomial distribution; it takes a second to import

    allowed = int((bdtr(np.arange(len(scores)), len(scores), 1 - recall) <= RECALL_RISK).sum())
    return float(np.sort(scores)[max(0, allowed - 1)])


def fewest_for_recall(recall: float) -> int:
    """Returns how many held-out images of a class it takes for the lowest score to be a `recall_threshold`."""
    return math.ceil(math.log(RECALL_RISK) / math.log(recall))


def _meets(confidence: Floats, right: NDArray[np.bool_], thresholds: Floats, accuracy: float) -> NDArray[np.bool_]:
    """Whether, above each threshold, both the mean confidence and Wilson's bound on accuracy meet the target.

    The bound alone is met too often by chance, since so many thresholds are tried.
    """
    order, counts = np.argsort(-confidence), np.arange(1, len(right) + 1)
    confidence, share, spread = confidence[order], np.cumsum(right[order]) / counts, WILSON_Z**2 / counts
    bound = (share + spread / 2 - np.sqrt(spread * share * (1 - share) + spread**2 / 4)) / (1 + spread)
    enough = counts >= round(max(FEWEST_TO_VOUCH, 0.5 / (1 - accuracy)))
    by_count = np.concatenate([[False], enough & (np.minimum(bound, np.cumsum(confidence) / counts) >= accuracy)])
    return by_count[np.searchsorted(-confidence, -thresholds, side="right")]


def likely_wrong(labels: Rows, predicted: Rows, confidence: Floats) -> NDArray[np.bool_]:
    """Returns a mask of the mistakes in which the model is as sure of a class as it is on average when that is right.

    After confident learning (Northcutt et al., arXiv 1911.00068).
    """
    right = predicted == labels
    if right.mean() < LEAST_TO_BELIEVE:
        return np.zeros_like(right)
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
