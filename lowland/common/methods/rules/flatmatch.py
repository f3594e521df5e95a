"""FlatMatch (Huang et al., arXiv 2310.16412).

It follows the labeled gradient, plus that of the whole loss at SAM's ε for the labeled loss alone.
"""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.context import Context
from lowland.common.engine.network import unit
from lowland.common.methods.closure import LossClosure
from lowland.common.methods.kinds import Rule
from lowland.common.settings import Around


class FlatMatch(Rule):
    """Adds to the labeled gradient that of the whole loss, taken uphill of the labeled loss alone."""

    static = True
    implies = "freematch"
    uses_labels = True

    rho: Annotated[NonNegativeFloat, Around(3)] = 0.05
    """How far the weights move uphill before the gradient is taken."""

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        labeled = closure.ascent_grad(terms=["labeled"])
        return closure.forward.all_reduce(labeled) + closure.gradient(self.rho * unit(labeled))
