"""Adaptive sharpness-aware minimization (Kwon et al., arXiv 2102.11600).

ε = ρ T² g / ‖T g‖, with T = |θ| + 0.01 for weights and 1 for biases, as in its authors' code.
"""

from typing import Annotated

import torch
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
    """How far the weights move uphill, in units of each weight's size."""

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        return closure.gradient(self.perturbation(closure.network, closure.ascent_grad()))

    def perturbation(self, network: Network, ascent_grad: Tensor) -> Tensor:
        scale = network.flatten(  # a bias or a token is not scaled, as in the authors' code
            each.abs() + 0.01 if "weight" in name else torch.ones_like(each) for name, each in network.weights.items()
        )
        return self.rho * scale * unit(scale * ascent_grad)
