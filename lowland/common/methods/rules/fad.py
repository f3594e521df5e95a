"""Flatness-aware minimization for domain generalization (Zhang et al., arXiv 2307.11108).

It follows g + β (α (g₁ - g) + (1 - α) (g₃ - g₂)), with the gradients of `gam.py` at r = ρ. We could check this against
neither the paper nor official code.
"""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.context import Context
from lowland.common.methods.closure import LossClosure
from lowland.common.methods.kinds import Rule
from lowland.common.methods.rules.gam import four_gradients
from lowland.common.settings import OneOf, Power, Share, Uniform


class Fad(Rule):
    """Adds a blend of what sam and gam add to the gradient. It takes four gradients a step."""

    static = True

    rho: Annotated[NonNegativeFloat, OneOf((0.02, 0.05, 0.1, 0.2, 0.5))] = 0.05
    """The length of each of the rule's three moves."""
    alpha: Annotated[Share, Uniform(0, 1)] = 0.5
    """The share of sam's term in the blend."""
    beta: Annotated[NonNegativeFloat, Power(10, -2, 0)] = 1.0
    """The weight of the blend."""

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        g, g1, g2, g3 = four_gradients(closure, self.rho, self.rho)
        return closure.forward.all_reduce(g + self.beta * (g3 - g2).lerp(g1 - g, self.alpha))
