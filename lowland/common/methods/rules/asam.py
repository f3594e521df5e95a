"""Adaptive sharpness-aware minimization (Kwon et al., arXiv 2102.11600)."""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.context import Context
from lowland.common.engine.network import Network, unit
from lowland.common.methods.closure import LossClosure
from lowland.common.methods.kinds import Rule
from lowland.common.settings import OneOf


class Asam(Rule):
    """Like sam, but moves each weight in proportion to its size."""

    static = True

    rho: Annotated[NonNegativeFloat, OneOf((0.1, 0.2, 0.5, 1.0, 2.0))] = 0.5
    """How far uphill, in units of each weight's size."""

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        return closure.gradient(self.perturbation(closure.network, closure.ascent_grad()))

    def perturbation(self, network: Network, ascent_grad: Tensor) -> Tensor:
        scale = network.flatten(network.weights.values()).abs() + 0.01
        return self.rho * scale * unit(scale * ascent_grad)
