"""Sharpness-aware gradient matching (Wang et al., arXiv 2303.10353)."""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.context import Context
from lowland.common.engine.network import unit
from lowland.common.methods.kinds import Rule, Surface
from lowland.common.settings import Around, OneOf


class Sagm(Rule):
    """Averages the gradient with one taken uphill, and so lowers the loss and its sharpness together."""

    rho: Annotated[NonNegativeFloat, OneOf((0.01, 0.02, 0.03, 0.05, 0.1))] = 0.05
    """How far uphill."""
    alpha: Annotated[NonNegativeFloat, Around(3)] = 0.001
    """How far back down, for each unit of gradient."""

    def gradient(self, surface: Surface, context: Context) -> Tensor:
        slope = surface.slope()
        return (surface.forward.pooled(slope) + surface.gradient(self.rho * unit(slope) - self.alpha * slope)) / 2
