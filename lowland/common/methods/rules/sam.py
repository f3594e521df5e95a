"""Sharpness-aware minimization (Foret et al., arXiv 2010.01412)."""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.context import Context
from lowland.common.engine.network import unit
from lowland.common.methods.closure import LossClosure
from lowland.common.methods.kinds import Rule
from lowland.common.settings import OneOf


class Sam(Rule):
    """Steps along the gradient a little way uphill."""

    static = True

    rho: Annotated[NonNegativeFloat, OneOf((0.01, 0.02, 0.03, 0.05, 0.1))] = 0.05
    """How far the weights move uphill before the gradient is taken."""

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        return closure.gradient(self.rho * unit(closure.ascent_grad()))
