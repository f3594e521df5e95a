"""Fisher SAM (Kim et al., arXiv 2206.04920).

ε = γ h g / sqrt(gᵀ h g), with h = 1 / (1 + η g²).
"""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.context import Context
from lowland.common.engine.network import unit
from lowland.common.methods.closure import LossClosure
from lowland.common.methods.kinds import Rule
from lowland.common.settings import Around


class FisherSam(Rule):
    """Like sam, but moves less along the weights whose gradient is large."""

    static = True

    gamma: Annotated[NonNegativeFloat, Around(3)] = 0.1
    """How far the weights move uphill before the gradient is taken."""
    eta: Annotated[NonNegativeFloat, Around(10)] = 1.0
    """The weight η of the Fisher estimate in h = 1 / (1 + η g²). At 0 this is sam."""

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        ascent_grad = closure.ascent_grad()
        root_of_h = (1 + self.eta * ascent_grad.square()).rsqrt()
        return closure.gradient(self.gamma * root_of_h * unit(root_of_h * ascent_grad))
