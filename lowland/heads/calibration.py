"""What held-out images say of a model: how far to trust its confidence, and what images it can vouch for."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from lowland.data.images import Rows

Floats = NDArray[np.float64]
WILSON_Z = 0.5  # a larger one gives up many images for little accuracy
VALUES_TO_FIT_TO = 2**22  # one number needs no more, and 10,000 classes would give far more
MOST_SHIFT = 0.03  # of the variance within a class
MOST_Z = 4
FEWEST_OF_A_DOMAIN, MOST_DOMAINS = 20, 10
REACH = 2  # times the largest shift between the run's own domains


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


class Appearance(NamedTuple):
    """Moments of unit features. They are kept by predicted class, so the classes' shares in a batch do not matter."""

    sums: Tensor
    """[G, C, D]. The first of the G groups has all images, and each further one those of a domain."""
    counts: Tensor
    """[G, C]."""
    variance: Tensor
    """The trace of the covariance Σ within a class."""
    squared_variance: Tensor
    """The trace of Σ²."""

    @classmethod
    def of(cls, features: Tensor, predicted: Tensor, classes: int, domains: Tensor) -> Self | None:
        """Returns the images' appearance, or None where too few images share a class to show how a class varies."""
        sums, counts = class_sums(features, predicted, classes)
        sizes = counts[predicted, None]
        residuals = (normalize(features.double()) - sums[predicted] / sizes) * (sizes / (sizes - 1)).sqrt()
        residuals = residuals[sizes[:, 0] > 1]
        if len(residuals) < 4:
            return None
        products = residuals @ residuals.T
        pairs = ~torch.eye(len(products), dtype=torch.bool)
        groups = [(sums, counts)]
        for domain, count in Counter(domains.tolist()).most_common(MOST_DOMAINS):
            if FEWEST_OF_A_DOMAIN <= count < len(domains):
                groups.append(class_sums(features[domains == domain], predicted[domains == domain], classes))
        sums, counts = (torch.stack(each) for each in zip(*groups, strict=True))
        return cls(sums, counts, products.diagonal().mean(), products[pairs].square().mean())

    def differs(self, sums: Tensor, counts: Tensor) -> bool:
        """Whether images with these `class_sums` are clearly unlike the run's, and unlike each of its domains."""
        return all(self._shift(*own, sums, counts) > MOST_SHIFT for own in zip(self.sums, self.counts, strict=True))

    def is_out_of_reach(self, sums: Tensor, counts: Tensor) -> bool:
        """Whether some images lie much further from the run's than any of the run's domains lies from the others."""
        between = [
            self._shift(self.sums[0] - own_sums, self.counts[0] - own_counts, own_sums, own_counts, z=0)
            for own_sums, own_counts in zip(self.sums[1:], self.counts[1:], strict=True)
        ]
        reach = REACH * max(filter(math.isfinite, between), default=0)
        return self.differs(sums, counts) and self._shift(self.sums[0], self.counts[0], sums, counts) > reach

    def _shift(self, own_sums: Tensor, own_counts: Tensor, sums: Tensor, counts: Tensor, z: float = MOST_Z) -> float:
        """Returns how far some images lie off the class means of others, or 0 if `z` standard deviations explain it.

        This is the two-sample test of Bai and Saranadasa (1996), on each image's difference from its class's mean.
        The result is the squared shift, as a share of the variance within a class.
        """
        known = own_counts > 0
        if counts[known].sum() < counts.sum() / 2:
            return math.inf
        total, own = counts[known].sum(), own_counts[known]
        shares = counts[known] / total
        shift = sums[known].sum(0) / total - (shares / own) @ own_sums[known]
        noise = 1 / total + (shares.square() / own).sum()
        excess = shift @ shift - noise * self.variance
        return float(excess / self.variance) if excess > z * noise * (2 * self.squared_variance).sqrt() else 0.0


def class_sums(features: Tensor, predicted: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Returns the sum of each class's unit features, and their count."""
    sums = torch.zeros(classes, features.shape[1], dtype=torch.float64)
    return sums.index_add(0, predicted, normalize(features.double())), predicted.bincount(minlength=classes).double()
