"""Deep CORAL (Sun and Saenko, arXiv 1607.01719).

For each pair of domains, it takes the mean squared difference of their features' means and of their covariances.
"""

from torch import Tensor

from lowland.domaingen.objectives import FeatureMatching


class Coral(FeatureMatching):
    """Matches the means and covariances of the domains' features."""

    static = True
    fewest_images = 2

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        means = first.mean(0) - second.mean(0)
        return means.square().mean() + (_covariance(first) - _covariance(second)).square().mean()


def _covariance(features: Tensor) -> Tensor:
    centered = features - features.mean(0)  # `Tensor.cov` would wait for the device
    return centered.T @ centered / (len(features) - 1)
