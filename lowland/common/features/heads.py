"""Linear heads on features: from the labels alone, also from how unlabeled images cluster, or from texts."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, one_hot

from lowland.common.data.images import UNKNOWN
from lowland.common.features.graph import SHRINKAGE

VALUES_AT_ONCE = 2**23
FLOORS = 3e-4, 3e-5, 3e-6
"""The floors of the probe's penalty. The first suits up to some thousands of labels."""


@torch.enable_grad()
def logistic_head(features: Tensor, labels: Tensor, classes: int, floor: float = FLOORS[0]) -> nn.Linear:
    """Fits a logistic regression to features [N, D], centered and scaled to unit length on average.

    The penalty on ‖W‖² / 2 has a `floor` for many labels. Classes count equally: a few labels say little of their
    shares, and a fold is short of the classes that it is tested on. The head takes the features as they were given.
    """
    mean, length = features.double().mean(0), features.double().var(0, correction=0).sum().sqrt()
    length = length.where(length > 0, torch.inf)
    inputs, penalty = (features - mean) / length, 0.1 / len(labels) + floor
    shares = 1 / labels.bincount(minlength=classes).double()[labels]
    shares /= shares.sum()

    # The best weights lie in the span of the rows, which for few labels has far fewer dimensions.
    axes = torch.linalg.qr(inputs.T).Q if 2 * len(inputs) < len(mean) else None
    inputs = inputs if axes is None else inputs @ axes

    weight = inputs.new_zeros(classes, inputs.shape[1]).requires_grad_()
    bias = inputs.new_zeros(classes).requires_grad_()
    # With thousands of classes, neither all logits nor a long history would fit in memory.
    history, rows = min(20, max(2, VALUES_AT_ONCE // weight.numel())), max(1, VALUES_AT_ONCE // 4 // classes)
    solver = torch.optim.LBFGS([weight, bias], max_iter=300, history_size=history, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        total = penalty * weight.square().sum() / 2
        total.backward()
        for own, targets, share in zip(inputs.split(rows), labels.split(rows), shares.split(rows), strict=True):
            part = share @ cross_entropy(own @ weight.T + bias, targets, reduction="none")
            part.backward()
            total = total.detach() + part.detach()
        return total

    solver.step(loss)
    scaled = (weight if axes is None else weight @ axes.T) / length
    return linear(scaled, bias - scaled @ mean)


def validated_head(features: Tensor, labels: Tensor, classes: int, val: Tensor, val_labels: Tensor) -> nn.Linear:
    """Fits logistic regressions with ever less penalty, for as long as they get more validation images right."""

    def right(head: nn.Linear) -> int:
        return int((head(val).argmax(1).cpu() == val_labels).sum())

    best = logistic_head(features, labels, classes)
    for floor in FLOORS[1:]:
        head = logistic_head(features, labels, classes, floor)
        if right(head) <= right(best):
            break
        best = head
    return best


@torch.no_grad()
def propagated_head(features: Tensor, points: Tensor, labels: Tensor, classes: int) -> nn.Linear:
    """Fits a head to all rows. `points` are their smoothed features, and `labels` is UNKNOWN for the unlabeled ones.

    It is the mean of `pool_head` and the probe of the labels alone, which weighs as much as the labeled rows' share.
    """
    known, guessed = labels != UNKNOWN, pool_head(features, points, labels, classes)
    head, share = logistic_head(features[known], labels[known], classes), known.float().mean().item()
    spreads = [spread_of(each, features) for each in (head, guessed)]
    for own, other in zip(head.parameters(), guessed.parameters(), strict=True):
        own.lerp_(other * spreads[0] / spreads[1], 1 - share)
    return head


@torch.no_grad()
def pool_head(features: Tensor, points: Tensor, labels: Tensor, classes: int) -> nn.Linear:
    """Labels all rows by a probe of the `points`, and fits a discriminant to those labels."""
    known = labels != UNKNOWN
    probabilities = logistic_head(points[known], labels[known], classes)(points).softmax(1)
    certainty = (1 - torch.special.entr(probabilities).sum(1) / math.log(classes)).clamp(min=0)
    return discriminant(features, labels.where(known, probabilities.argmax(1)), certainty.where(~known, 1), classes)


def regressed(features: Tensor, targets: Tensor, weights: Tensor, shrinkage: float) -> nn.Linear:
    """Fits a weighted ridge regression, whose penalty is `shrinkage` times the mean variance of a feature."""
    shares = weights / weights.sum()
    mean, mean_target = shares @ features, shares @ targets
    deviations = (features - mean) * shares.sqrt()[:, None]
    covariance = deviations.T @ deviations
    covariance.diagonal().add_(shrinkage * covariance.diagonal().mean() + 1e-12)
    products = deviations.T @ ((targets - mean_target) * shares.sqrt()[:, None])
    weight = _solved(covariance, products).T
    return linear(weight, mean_target - weight @ mean)


def discriminant(features: Tensor, labels: Tensor, weights: Tensor, classes: int) -> nn.Linear:
    """Fits Fisher's discriminant. Its priors are equal, so that a class that is rare in the pool is not lost."""
    members = one_hot(labels, classes) * weights[:, None]
    means = members.T @ features / members.sum(0).clamp(min=1e-12)[:, None]
    deviations = (features - means[labels]) * (weights / weights.sum()).sqrt()[:, None]
    covariance, (rows, width) = deviations.T @ deviations, features.shape
    shrinkage = SHRINKAGE + (1 - SHRINKAGE) * width / (width + rows)  # few rows say little of a covariance
    sphere = (covariance.diagonal().mean() + 1e-12) * torch.eye(width, device=features.device)
    center = means.mean(0)
    weight = _solved(covariance.lerp(sphere, shrinkage), (means - center).T).T
    return linear(weight, -((means + center) / 2 * weight).sum(1))


def _solved(covariance: Tensor, values: Tensor) -> Tensor:
    """Returns covariance⁻¹ values. Shrinkage has made the covariance well conditioned, so fp32 is enough."""
    return torch.cholesky_solve(values, torch.linalg.cholesky(covariance))


def constant_head(width: int, classes: int) -> nn.Linear:
    """Returns a head to which all classes are equally likely."""
    return linear(torch.zeros(classes, width), torch.zeros(classes))


def text_head(texts: Tensor, length: float) -> nn.Linear:
    """Makes the zero-shot head from the features [C, T, D] of each class's texts (Radford et al., arXiv 2103.00020).

    CLIP divides each image's features by their own length. A linear head cannot, so it divides by a typical `length`.
    That changes no predicted class.
    """
    weight = normalize(texts.mean(1)) * texts.norm(dim=2).mean() / length
    return linear(weight, torch.zeros(len(weight)))


def spread_of(head: nn.Linear, features: Tensor) -> float:
    """Returns the typical standard deviation of an image's logits."""
    return max(1e-12, head(features).var(1).mean().sqrt().item())


def linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    head = nn.Linear(weight.shape[1], len(weight), device="meta")
    head.weight, head.bias = (
        nn.Parameter(each.detach().to(torch.float32, copy=True).contiguous())
        for each in (weight, bias.to(weight.device))
    )
    return head
