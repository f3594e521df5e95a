"""SGD's stochastic differential equation, in discrete steps (Wang and Mao, arXiv 2211.10691).

Each step takes all n labeled images of a domain, and weighs image i by 1/n + sqrt((n - b) / (b n (n - 1))) (ξ_i - mean
ξ), with ξ standard normal. That gives the gradient the covariance of SGD at the batch size b. With b ≥ n it is
full-batch descent.
"""

import math

import torch
from torch import Tensor

from lowland.common.context import Context
from lowland.common.methods.closure import LossClosure
from lowland.common.methods.kinds import Rule
from lowland.common.objective import AuxiliaryLoss, Objective
from lowland.common.part import Method
from lowland.common.run_settings import RunSettings
from lowland.utils.randomness import seeded


class Sde(Rule):
    """Descends on all labeled images, with Gaussian noise that has the covariance of SGD at `batch_size`."""

    static = True
    takes_all_labeled = True

    def objection(self, method: Method, settings: RunSettings) -> str | None:
        if method.of(AuxiliaryLoss) or not all(each.loss_per_image for each in method.of(Objective).values()):
            return "sde needs a loss for each image, which only erm has. Drop the other losses, or choose another rule."
        return None

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        network, logits = closure.network, closure.forward.logits
        sizes = closure.forward.rows
        with seeded(context.seed_for(), network.device):
            noise = torch.randn(len(logits), dtype=logits.dtype, device=network.device)
        shares = torch.cat([weights(each, closure.batch_size) for each in noise.split(sizes)]) / len(sizes)
        # The loss is a mean over rows, so scaling a row's gradient weighs its image.
        scaled = logits.detach() + (len(logits) * shares)[:, None] * (logits - logits.detach())
        return network.gradient(closure.loss({closure.forward: [scaled]}))


def weights(noise: Tensor, batch_size: int) -> Tensor:
    """Weighs one domain's images, with the mean and covariance of the weights that a random batch gives them."""
    count = len(noise)
    spread = math.sqrt((count - batch_size) / (batch_size * count * (count - 1))) if count > batch_size else 0
    return 1 / count + spread * (noise - noise.mean())
