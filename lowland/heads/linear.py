"""Linear heads on features: from the labels alone, or also from how the unlabeled images cluster."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from lowland.data.images import UNKNOWN, Rows
from lowland.heads.graph import Pool
from lowland.heads.parameters import DEFAULTS, HeadParameters

VALUES_AT_ONCE = 2**23


@torch.enable_grad()
def logistic_head(
    features: Tensor, labels: Tensor, classes: int, params: HeadParameters = DEFAULTS, floor: float | None = None
) -> nn.Linear:
    """Fits a logistic regression to features [N, D], centered and scaled to unit length on average.

    The penalty on ‖W‖² / 2 has a `floor` for many labels. Classes count equally: a few labels say little of their
    shares, and a fold is short of the classes that it is tested on. The head takes the features as they were given.
    """
    mean, length = features.double().mean(0), features.double().var(0, correction=0).sum().sqrt()
    length = length.where(length > 0, torch.inf)
    inputs, penalty = (features - mean) / length, params.penalty / len(labels) + (floor or params.penalty_floors[0])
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


def validated_head(
    features: Tensor, labels: Tensor, classes: int, val: Tensor, val_labels: Rows, params: HeadParameters = DEFAULTS
) -> nn.Linear:
    """Fits logistic regressions with ever less penalty, for as long as they get more validation images right."""

    def right(head: nn.Linear) -> int:
        return int((head(val).argmax(1).cpu().numpy() == val_labels).sum())

    best = logistic_head(features, labels, classes, params)
    for floor in params.penalty_floors[1:]:
        head = logistic_head(features, labels, classes, params, floor)
        if right(head) <= right(best):
            break
        best = head
    return best


@torch.no_grad()
def propagated_head(
    features: Tensor, pool: Pool, labels: Tensor, classes: int, params: HeadParameters = DEFAULTS
) -> nn.Linear:
    """Fits a head to all rows, of which the unlabeled ones have the label UNKNOWN.

    It is the mean of a `pool_head` and the probe of the labels alone, which weighs as much as the labeled rows' share.
    """
    known = labels != UNKNOWN
    logits = logistic_head(pool.points[known], labels[known], classes, params)(pool.points)
    guessed = pool_head(pool, logits.softmax(1), labels, params)
    head, share = logistic_head(features[known], labels[known], classes, params), known.float().mean().item()
    return summed([head, guessed], [share, (1 - share) * spread_of(head, features) / spread_of(guessed, features)])


def pool_head(pool: Pool, probabilities: Tensor, labels: Tensor, params: HeadParameters) -> nn.Linear:
    """Fits a discriminant to the labels and, in the unlabeled rows, to the likeliest class. Sure rows count more."""
    known, (confidence, guesses) = labels != UNKNOWN, probabilities.max(1)
    guesses, weights = labels.where(known, guesses), confidence.square().where(~known, 1)
    head = discriminant(pool.components, guesses, weights, probabilities.shape[1], params.shrinkage)
    return linear(head.weight @ pool.axes.T, head.bias)


def regressed(features: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> nn.Linear:
    """Fits a ridge regression. It minimizes the weighted mean squared error plus `penalty` ‖W‖² times the variance."""
    shares = weights / weights.sum()
    mean, mean_target = shares @ features, shares @ targets
    inputs, outputs = (features - mean) * shares.sqrt()[:, None], (targets - mean_target) * shares.sqrt()[:, None]
    is_wide = len(inputs) < len(mean)  # then the same solution takes a smaller matrix
    gram = inputs @ inputs.T if is_wide else inputs.T @ inputs
    gram.diagonal().add_(penalty * gram.trace() + 1e-12)
    weight = (inputs.T @ _solved(gram, outputs) if is_wide else _solved(gram, inputs.T @ outputs)).T
    return linear(weight, mean_target - weight @ mean)


def discriminant(features: Tensor, labels: Tensor, weights: Tensor, classes: int, shrinkage: float) -> nn.Linear:
    """Fits Fisher's discriminant. Its priors are equal, so that a class that is rare in the pool is not lost."""
    members = one_hot(labels, classes) * weights[:, None]
    means = members.T @ features / members.sum(0).clamp(min=1e-12)[:, None]
    deviations = (features - means[labels]) * (weights / weights.sum()).sqrt()[:, None]
    covariance, (rows, width) = deviations.T @ deviations, features.shape
    shrinkage += (1 - shrinkage) * width / (width + rows)  # few rows say little of a covariance
    sphere = (covariance.diagonal().mean() + 1e-12) * torch.eye(width, device=features.device)
    center = means.mean(0)
    weight = _solved(covariance.lerp(sphere, shrinkage), (means - center).T).T
    return linear(weight, -((means + center) / 2 * weight).sum(1))


def _solved(covariance: Tensor, values: Tensor) -> Tensor:
    """Returns covariance⁻¹ values. Shrinkage has made the covariance well conditioned, so fp32 is enough."""
    return torch.cholesky_solve(values, torch.linalg.cholesky(covariance))


def spread_of(head: nn.Linear, features: Tensor) -> float:
    """Returns the typical standard deviation of an image's logits."""
    return max(1e-12, head(features).var(1).mean().sqrt().item())


def summed(heads: Sequence[nn.Linear], factors: Sequence[float]) -> nn.Linear:
    """Returns the head whose logits are the sum of these heads' logits, each times its factor."""
    weight = torch.stack([factor * head.weight for head, factor in zip(heads, factors, strict=True)]).sum(0)
    return linear(weight, torch.stack([factor * head.bias for head, factor in zip(heads, factors, strict=True)]).sum(0))


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    head = nn.Linear(weight.shape[1], len(weight), device="meta")
    head.weight, head.bias = (
        nn.Parameter(each.detach().to(torch.float32, copy=True).contiguous())
        for each in (weight, bias.to(weight.device))
    )
    return head
