"""What a run's images look like to its model, and whether other images look alike."""

import math
from collections import Counter
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

MOST_SHIFT = 0.03  # of the variance within a class
MOST_Z = 4
FEWEST_OF_A_DOMAIN, MOST_DOMAINS = 20, 10
REACH = 2  # times the largest shift between the run's own domains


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
