"""What a run's images look like to its model, and whether other images look alike."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

MOST_SHIFT = 0.03  # of the variance within a class
MOST_Z = 4


class Appearance(NamedTuple):
    """Moments of unit features, by predicted class. So a batch with other shares of the classes still looks alike."""

    sums: Tensor
    """[C, D]."""
    counts: Tensor
    """[C]."""
    variance: Tensor
    """The trace of the covariance Σ within a class."""
    squared_variance: Tensor
    """The trace of Σ²."""

    @classmethod
    def of(cls, features: Tensor, predicted: Tensor, classes: int) -> Self | None:
        """Returns None where too few images share a class to show how it varies."""
        sums, counts = class_sums(features, predicted, classes)
        sizes = counts[predicted, None]
        residuals = (normalize(features.double()) - sums[predicted] / sizes) * (sizes / (sizes - 1)).sqrt()
        residuals = residuals[sizes[:, 0] > 1]
        if len(residuals) < 4:
            return None
        products = residuals @ residuals.T
        pairs = ~torch.eye(len(products), dtype=torch.bool)
        return cls(sums, counts, products.diagonal().mean(), products[pairs].square().mean())

    def differs(self, sums: Tensor, counts: Tensor) -> bool:
        """Whether images with these `class_sums` lie off their classes' means, clearly and by more than chance would.

        This is the two-sample test of Bai and Saranadasa (1996), on each image's difference from its class's mean.
        """
        known = self.counts > 0
        if counts[known].sum() < counts.sum() / 2:
            return True
        total, own = counts[known].sum(), self.counts[known]
        shares = counts[known] / total
        shift = sums[known].sum(0) / total - (shares / own) @ self.sums[known]
        noise = 1 / total + (shares.square() / own).sum()
        by_chance = MOST_Z * noise * (2 * self.squared_variance).sqrt()
        return bool(shift @ shift - noise * self.variance > max(by_chance, MOST_SHIFT * self.variance))


def class_sums(features: Tensor, predicted: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Returns the sum of each class's unit features, and their count."""
    sums = torch.zeros(classes, features.shape[1], dtype=torch.float64)
    return sums.index_add(0, predicted, normalize(features.double())), predicted.bincount(minlength=classes).double()
