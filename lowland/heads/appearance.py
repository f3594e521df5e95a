"""What a run's held-out images look like, by which it knows new images that they cannot vouch for."""

import math
from collections import Counter
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lowland.data.images import Mask, Rows
from lowland.heads.calibration import Floats

MOST_SHIFT = 0.03  # of the variance within a class
MOST_Z = 4
FEWEST_OF_A_DOMAIN, MOST_DOMAINS = 20, 10
REACH = 2  # times the largest shift between the run's own domains
FAMILIAR = 0.95  # the share of the held-out images that lie near enough to their class
SIGNIFICANCE = 0.01  # of the test that a class's new images have another mean than its held-out ones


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
    distances: Tensor = torch.zeros(0)
    """Each image's distance from the mean of the other images of its class."""
    classes: Tensor = torch.zeros(0, dtype=torch.long)
    """Each of those images' class."""
    dimensions: Tensor = torch.zeros(0)
    """[C], in how many directions each class varies, which is tr(Σ)² / tr(Σ²). It is 0 for too small a class."""

    @classmethod
    def of(cls, features: Tensor, predicted: Tensor, classes: int, domains: Tensor) -> Self | None:
        """Returns the images' appearance, or None where too few images share a class to show how a class varies."""
        sums, counts = class_sums(features, predicted, classes)
        units, sizes = normalize(features.double()), counts[predicted, None]
        has_others = sizes[:, 0] > 1
        residuals = ((units - sums[predicted] / sizes) * (sizes / (sizes - 1)).sqrt())[has_others]
        if len(residuals) < 4:
            return None
        products = residuals @ residuals.T
        pairs = ~torch.eye(len(products), dtype=torch.bool)
        distances = 1 - torch.cosine_similarity(units, sums[predicted] - units)
        groups = [(sums, counts)]
        for domain, count in Counter(domains.tolist()).most_common(MOST_DOMAINS):
            if FEWEST_OF_A_DOMAIN <= count < len(domains):
                groups.append(class_sums(features[domains == domain], predicted[domains == domain], classes))
        sums, counts = (torch.stack(each) for each in zip(*groups, strict=True))
        variances = products.diagonal().mean(), products[pairs].square().mean()
        dimensions = torch.zeros(classes, dtype=torch.float64)
        for label in torch.where(counts[0] > 2)[0]:
            dimensions[label] = _dimensions(units[predicted == label])
        return cls(sums, counts, *variances, distances[has_others], predicted[has_others], dimensions)

    def distances_of(self, features: Tensor, predicted: Tensor) -> Floats:
        """Returns each new image's distance from the mean of its predicted class, which is one less their cosine."""
        return (1 - torch.cosine_similarity(features.double(), self.sums[0][predicted])).numpy()

    def are_far(self, distances: Floats, predicted: Rows) -> Mask:
        """Returns a mask of the images that lie further from their class than nearly all held-out images do."""
        own, classes = self.distances.numpy(), self.classes.numpy()
        usual = np.full(self.counts.shape[1], np.inf)
        for label in np.unique(classes):
            usual[label] = max(1e-9, np.median(own[classes == label]))
        return distances / usual[predicted] > (np.quantile(own / usual[classes], FAMILIAR) if len(own) else np.inf)

    def has_many_far(self, distances: Floats, predicted: Rows) -> bool:
        """Whether more of the images are far from their class than chance would give among so few."""
        fewest = max(1, min(len(distances), len(self.distances)))
        return bool(self.are_far(distances, predicted).mean() > 1 - FAMILIAR + max(0.1, 1 / math.sqrt(fewest)))

    def mixed_classes(self, sums: Tensor, counts: Tensor) -> Rows:
        """Returns the classes whose new images, with these `class_sums`, lie elsewhere, as when a new kind hides there.

        This is the test of Dempster (1958): the squared shift of the mean, over what chance gives, has an F law.
        """
        from scipy.special import fdtrc  # it takes a second to import

        tested = torch.where(self.dimensions * (counts[: len(self.dimensions)] > 1) > 0)[0]
        sizes = torch.stack([self.counts[0], counts])[:, tested]
        means = torch.stack([self.sums[0], sums])[:, tested] / sizes[..., None]
        variances = (1 - means.square().sum(2)) * sizes / (sizes - 1)
        shift, by_chance = (means[0] - means[1]).square().sum(1), (variances / sizes).sum(0)
        dimensions = self.dimensions[tested].numpy()
        p = fdtrc(dimensions, dimensions * (sizes[0].numpy() - 1), (shift / by_chance).numpy())
        return tested.numpy()[(p < SIGNIFICANCE) & (shift - by_chance > MOST_SHIFT * variances[0]).numpy()]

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


def _dimensions(rows: Tensor) -> Tensor:
    """Estimates tr(Σ)² / tr(Σ²), with Bai and Saranadasa's unbiased tr(Σ²)."""
    deviations, n = rows - rows.mean(0), len(rows) - 1
    products = deviations @ deviations.T / n
    squared = n**2 / ((n + 2) * (n - 1)) * (products.square().sum() - products.trace() ** 2 / n)
    return (products.trace() ** 2 / squared.clamp(min=1e-24)).clamp(max=rows.shape[1])


def class_sums(features: Tensor, predicted: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Returns the sum of each class's unit features, and their count."""
    sums = torch.zeros(classes, features.shape[1], dtype=torch.float64)
    return sums.index_add(0, predicted, normalize(features.double())), predicted.bincount(minlength=classes).double()
