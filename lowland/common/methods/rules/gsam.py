"""Surrogate gap guided sharpness-aware minimization (Zhuang et al., arXiv 2203.08065).

It follows SAM's gradient, less α times the part of g that is orthogonal to that.
"""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.context import Context
from lowland.common.engine.network import orthogonal, unit
from lowland.common.methods.closure import LossClosure
from lowland.common.methods.kinds import Rule
from lowland.common.settings import OneOf, Power


class Gsam(Rule):
    """Like sam, and also climbs the plain loss where that leaves the perturbed one as it is."""

    static = True

    rho: Annotated[NonNegativeFloat, OneOf((0.01, 0.02, 0.03, 0.05, 0.1))] = 0.05
    """How far the weights move uphill, at the peak learning rate."""
    rho_min: NonNegativeFloat | None = None
    """What ρ falls to in step with the learning rate. `null` keeps it constant."""
    alpha: Annotated[NonNegativeFloat, Power(10, -2, -0.4)] = 0.1
    """The weight of the climb. At 0 this is sam."""

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        rho: float | Tensor = self.rho
        if self.rho_min is not None:
            rho = self.rho_min + (self.rho - self.rho_min) * context.lr / context.peak_lr
        ascent_grad = closure.ascent_grad()
        uphill = closure.gradient(rho * unit(ascent_grad))
        # The difference has the same orthogonal part as the gradient, and less to cancel.
        return uphill - self.alpha * orthogonal(closure.forward.all_reduce(ascent_grad) - uphill, uphill)
