"""Gradient norm aware minimization (Zhang et al., arXiv 2303.03108), in its form without Hessian products.

As in its authors' code, it follows a = α g₁ + (1 - α) g₃, less γ times the part of b = g + (1 - β) g₂ that is
orthogonal to a. With u(x) = x / ‖x‖, g₁ is taken at r u(g), g₂ at ρ u(g₁ - g), and g₃ another r u(g₂) on.
"""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.context import Context
from lowland.common.engine.network import orthogonal, unit
from lowland.common.methods.closure import LossClosure
from lowland.common.methods.kinds import Rule
from lowland.common.settings import Around, Share, Uniform


class Gam(Rule):
    """Lowers the largest gradient norm near the weights. It takes four gradients a step."""

    static = True

    rho: Annotated[NonNegativeFloat, Around(3)] = 0.2
    """The distance from the weights to the second point, which lies where the gradient's norm is larger."""
    r: Annotated[NonNegativeFloat, Around(3)] = 0.03
    """How far the weights move uphill from each of the two points."""
    alpha: Annotated[Share, Uniform(0, 1)] = 0.1
    """The first point's share in the uphill gradient."""
    beta: Annotated[Share, Uniform(0, 1)] = 0.1
    """The plain gradient is that of the first point, plus 1 - β times that of the second."""
    gamma: Annotated[NonNegativeFloat, Around(3)] = 0.05
    """The weight of the climb along the plain gradient, as `gsam.alpha`."""

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        g, g1, g2, g3 = four_gradients(closure, self.rho, self.r)
        uphill = closure.forward.all_reduce(g3.lerp(g1, self.alpha))
        plain = closure.forward.all_reduce(g + (1 - self.beta) * g2)
        return uphill - self.gamma * orthogonal(plain - uphill, uphill)


def four_gradients(closure: LossClosure, rho: float, r: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients at the weights, uphill from them, at a steeper point, and uphill from that."""
    g = closure.ascent_grad()
    g1 = closure.ascent_grad(r * unit(g))
    steeper = rho * unit(g1 - g)
    g2 = closure.ascent_grad(steeper)
    return g, g1, g2, closure.ascent_grad(steeper + r * unit(g2))
