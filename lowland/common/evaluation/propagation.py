"""`model.fit_head=propagate`: a linear head from a few labels, and from how the unlabeled images cluster.

The constants were chosen on validation images of CIFAR-10 and Fashion-MNIST, with even and with skewed classes.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, normalize, one_hot

from lowland.common.data.sources.base import UNKNOWN
from lowland.common.evaluation.linear_probe import logistic_head
from lowland.common.evaluation.neighbors import nearest, neighbor_graph, smoothed

NEIGHBORS = 10
ALPHA = 0.9
SHRINKAGE = 0.3  # of both covariances, toward a sphere


def smoothed_features(features: Tensor, classes: int) -> Tensor:
    """Unit vectors in which the images of a class lie closer together. It needs no label."""
    count = max(1, min(NEIGHBORS, round(len(features) / classes / 4)))  # more would reach into other classes
    points = normalize(features - features.mean(0))
    # Neighbors are mostly of one class, so the directions in which they differ say little, and are scaled down.
    differences = points - embedding_bag(nearest(points, count)[1], points, mode="mean")
    variances, axes = torch.linalg.eigh((differences.T @ differences).double())
    points = normalize(points @ (axes * (variances + SHRINKAGE * variances.mean() + 1e-12).rsqrt()).float())
    return normalize(smoothed(neighbor_graph(points, count), points, ALPHA))


@torch.no_grad()
def propagated_head(features: Tensor, labels: Tensor, classes: int) -> nn.Linear:
    """`labels` is UNKNOWN for the unlabeled rows.

    A probe of the smoothed features labels them, and a discriminant is fitted to those labels. The head is its mean
    with the probe of the labels alone, which weighs as much as the labeled rows' share.
    """
    known, points = labels != UNKNOWN, smoothed_features(features, classes)
    probe = logistic_head(points[known], labels[known], classes)
    probabilities = probe.to(points.device)(points).softmax(1)
    certainty = (1 - torch.special.entr(probabilities).sum(1) / math.log(classes)).clamp(min=0)
    guessed = discriminant(features, labels.where(known, probabilities.argmax(1)), certainty.where(~known, 1), classes)
    head, share = logistic_head(features[known], labels[known], classes), known.float().mean().item()
    spreads = [each(features.cpu()).var(1).mean().sqrt().clamp(min=1e-12) for each in (head, guessed)]
    for own, other in zip(head.parameters(), guessed.parameters(), strict=True):
        own.lerp_(other * spreads[0] / spreads[1], 1 - share)
    return head


def discriminant(features: Tensor, labels: Tensor, weights: Tensor, classes: int) -> nn.Linear:
    """Fisher's, with equal priors, so that a class that is rare among the unlabeled images is not lost."""
    members = one_hot(labels, classes) * weights[:, None]
    means = members.T @ features / members.sum(0).clamp(min=1e-12)[:, None]
    deviations = (features - means[labels]) * (weights / weights.sum()).sqrt()[:, None]
    covariance, (rows, width) = (deviations.T @ deviations).double(), features.shape
    shrinkage = SHRINKAGE + (1 - SHRINKAGE) * width / (width + rows)  # few rows say little of a covariance
    sphere = (covariance.diagonal().mean() + 1e-12) * torch.eye(width, device=features.device)
    center = means.mean(0)
    weight = torch.linalg.solve(covariance.lerp(sphere.double(), shrinkage), (means - center).double().T).T
    head = nn.utils.skip_init(nn.Linear, width, classes)
    head.load_state_dict({"weight": weight, "bias": -((means + center) / 2 * weight).sum(1)})
    return head
