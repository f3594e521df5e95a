"""SFT's projection of a soft label onto those that favor the true class, and the cross-entropy against it."""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from lowland.common.utils.hardware import at_least_fp32


def project_logits(logits: Tensor, labels: Tensor, alpha: float | None) -> Tensor:
    """`project_labels` of softmax(logits), as a constant. Logs keep a tiny probability exact."""
    if alpha is None:
        alpha = 10.0 * max(logits.shape[1] - 1, 1)
    log_p = at_least_fp32(logits.detach()).log_softmax(1)
    true = labels[:, None].long()
    # The classes whose constraint binds are the j likeliest rivals, for the j that lifts the true class most.
    rivals = (log_p + math.log(alpha)).scatter(1, true, -math.inf).sort(1, descending=True).values[:, :-1]
    j = torch.arange(log_p.shape[1], dtype=log_p.dtype, device=log_p.device)
    top = ((alpha * log_p.gather(1, true) + pad(rivals.cumsum(1), (1, 0))) / (alpha + j)).amax(1, keepdim=True)
    return log_p.minimum(top - math.log(alpha)).scatter(1, true, top).softmax(1)


def project_labels(probabilities: Tensor, labels: Tensor, alpha: float | None = None) -> Tensor:
    """For each row p, the q with the least KL(q ‖ p) whose true class is at least `alpha` times any other.

    `probabilities` is [N, C], and `labels` holds N class indices. The result is [N, C], in at least fp32, and carries
    no gradient. By default `alpha` is 10 (C - 1), which leaves the true class at least 10/11.
    """
    _check(probabilities, labels, alpha)
    probabilities = at_least_fp32(probabilities)
    return project_logits(probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log(), labels, alpha)


def projection_cross_entropy(logits: Tensor, labels: Tensor, alpha: float | None = None) -> Tensor:
    """The mean cross-entropy of `logits` against the projection of their own softmax, which is held constant."""
    _check(logits, labels, alpha)
    return cross_entropy(at_least_fp32(logits), project_logits(logits, labels, alpha))


def _check(scores: Tensor, labels: Tensor, alpha: float | None) -> None:
    if alpha is not None and not 1 <= alpha < math.inf:
        raise ValueError(f"alpha must be at least 1 and finite, but is {alpha}.")
    if scores.ndim != 2 or labels.shape != scores.shape[:1] or labels.is_floating_point():
        raise ValueError(
            f"Expected scores of shape [N, C] and N class indices, but got shapes {list(scores.shape)} and "
            f"{list(labels.shape)}, with labels of {labels.dtype}."
        )
