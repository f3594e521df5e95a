"""Finds the rows of a pool that are of no class, and adds the class `other` to a head.

A row's closeness is its largest cosine with a labeled row, on the smoothed features, less a share of the logarithm of
its distance from the nearest one.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from lowland.heads.linear import linear, regressed

MOST_ANCHORS, ROWS_AT_ONCE = 2000, 8192
DISTANCE_WEIGHT = 0.4  # of the logarithm of a distance, against a cosine
MARGIN, PENALTY = 2.0, 3e-4  # of the logit of `other`


def nearest_cosine(points: Tensor, anchors: Tensor) -> Tensor:
    """Returns each row's largest cosine with any other row among the `anchors`, which are indices."""
    units, anchors, best = normalize(points), anchors[:: max(1, len(anchors) // MOST_ANCHORS)], []
    for rows in torch.arange(len(points), device=points.device).split(ROWS_AT_ONCE):
        best.append((units[rows] @ units[anchors].T).masked_fill(rows[:, None] == anchors, -1).amax(1))
    return torch.cat(best)


def closeness(features: Tensor, points: Tensor, labeled: Tensor) -> Tensor:
    """Returns how close each row lies to the `labeled` ones, which are indices. It is up to about 1, and junk has 0.

    The smoothed `points` show which clusters no label has reached. A class can have such a cluster too, but that
    lies no further from the labeled rows than those lie from each other.
    """
    distances = (1 - nearest_cosine(features, labeled)).clamp(min=1e-4)
    return nearest_cosine(points, labeled) - DISTANCE_WEIGHT * (distances / distances[labeled].median()).log()


def with_other(head: nn.Linear, features: Tensor, is_other: Tensor) -> nn.Linear:
    """Adds a last logit, which is fitted to lie above the best class's where `is_other`, and below it elsewhere."""
    targets = head(features).amax(1) + MARGIN * (2 * is_other - 1)
    shares = 1 / is_other.long().bincount(minlength=2)[is_other.long()]
    other = regressed(features, targets[:, None], shares, PENALTY)
    return linear(torch.cat([head.weight, other.weight]), torch.cat([head.bias, other.bias]))
