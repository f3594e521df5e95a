"""Empirical quantile risk minimization (Eastwood et al., arXiv 2207.09944).

The quantile is that of a Gaussian kernel density, and has its true gradient. DomainBed differentiates through its
bisection, which gives another.
"""

import math
from typing import Annotated, Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.special import ndtr

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Terms
from lowland.common.part import LatePart
from lowland.common.settings import Fraction, Power, Uniform
from lowland.domaingen.objectives import ByLength, DomainObjective, domain_losses

BISECTIONS, LEAST_VARIANCE = 25, 1e-12


class Eqrm(DomainObjective, LatePart):
    """Lowers a high quantile of the domains' losses, once the model has been trained on their mean."""

    static = True
    published_step = 2500
    share_of_run = 0.5
    by_length = ByLength("lr_factor", short=0.5, published=0.02)

    alpha: Annotated[Fraction, Uniform(0.5, 0.99)] = 0.75
    """The quantile."""
    from_step: Annotated[Literal["auto"] | NonNegativeInt, Power(10, 2.5, 3.5)] = "auto"
    """The step at which the quantile takes over, and the optimizer starts afresh.
    `auto` is 2,500, or half of the run if that is sooner."""
    lr_factor: Annotated[Literal["auto"] | PositiveFloat, Power(10, -2.7, -0.7)] = "auto"
    """What the learning rate is multiplied by from then on. `auto` falls with the run's length, from 0.5 to the
    published 0.02, which takes DomainBed's 5e-5 to 1e-6."""

    def lr_factor_at(self, step: int) -> float:
        return float(self.lr_factor) if step >= self.first_step else 1.0

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {}, "before" if step < self.first_step else "first" if step == self.first_step else "after"

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        def terms(logits: Tensor) -> Terms:
            losses = domain_losses(logits, batch)
            return {"labeled": losses.mean() if context.phase == "before" else smoothed_quantile(losses, self.alpha)}

        return Goal(batch.labeled, terms, restarts_optimizer=context.phase == "first")


def smoothed_quantile(losses: Tensor, alpha: float) -> Tensor:
    """Returns the quantile of a Gaussian kernel density with Silverman's bandwidth."""
    bandwidth = 1.06 * len(losses) ** -0.2 * losses.var().clamp(min=LEAST_VARIANCE).sqrt()
    centers = (losses - losses.mean()) / bandwidth
    with torch.no_grad():
        low, high = centers.min() - 6, centers.max() + 6
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            below = ndtr(middle - centers).mean() < alpha
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        density = (-(low - centers).square() / 2).exp().mean() / math.sqrt(2 * math.pi)
    # A Newton step from the root leaves its value alone, and has the root's gradient.
    return losses.mean() + bandwidth * (low - (ndtr(low - centers).mean() - alpha) / density)
