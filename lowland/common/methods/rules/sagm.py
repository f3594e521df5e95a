"""Sharpness-aware gradient matching (Wang et al., arXiv 2303.10353).

It averages g with the gradient at ε = ρ g / ‖g‖ - α g. We have not checked the default α against the paper.
"""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.context import Context
from lowland.common.engine.network import unit
from lowland.common.methods.closure import LossClosure
from lowland.common.methods.kinds import Rule
from lowland.common.settings import Around, OneOf


class Sagm(Rule):
    """Averages the gradient with one taken uphill, and so lowers the loss and its sharpness together."""

    static = True

    rho: Annotated[NonNegativeFloat, OneOf((0.01, 0.02, 0.03, 0.05, 0.1))] = 0.05
    """How far the weights move uphill before the gradient is taken."""
    alpha: Annotated[NonNegativeFloat, Around(3)] = 0.001
    """How far the weights then move back downhill, for each unit of gradient."""

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        ascent_grad = closure.ascent_grad()
        uphill = closure.gradient(self.rho * unit(ascent_grad) - self.alpha * ascent_grad)
        return (closure.forward.all_reduce(ascent_grad) + uphill) / 2
