"""Maximum mean discrepancy between domains (Li et al., CVPR 2018).

The kernel is a sum of Gaussians of precision 0.001, 0.01, ... 1000.
"""

import torch
from torch import Tensor

from lowland.domaingen.objectives import FeatureMatching


class Mmd(FeatureMatching):
    """Matches the distributions of the domains' features under Gaussian kernels."""

    static = True

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        return _likeness(first, first) + _likeness(second, second) - 2 * _likeness(first, second)


def _likeness(first: Tensor, second: Tensor) -> Tensor:
    # By differences, because the narrowest kernel would magnify the rounding of |x|² + |y|² - 2xy.
    squared = (first[:, None] - second).square().sum(2, keepdim=True)
    precisions = torch.logspace(-3, 3, 7, dtype=first.dtype, device=first.device)
    return (-precisions * squared).exp().sum(2).mean()
