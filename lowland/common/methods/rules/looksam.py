"""LookSAM (Liu et al., arXiv 2203.02714).

Once in `every` steps it follows SAM's gradient, and keeps the part v of that which is orthogonal to g. The steps
between follow g + α ‖g‖ v / ‖v‖.
"""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.engine.network import norm, orthogonal, unit
from lowland.common.methods.closure import LossClosure
from lowland.common.methods.kinds import Rule
from lowland.common.settings import OneOf, Uniform


class LookSam(Rule):
    """Takes sam's step now and then, and in between reuses the part of it that was across the gradient."""

    static = True

    rho: Annotated[NonNegativeFloat, OneOf((0.01, 0.02, 0.03, 0.05, 0.1))] = 0.05
    """How far the weights move uphill before the gradient is taken."""
    every: Annotated[PositiveInt, OneOf((2, 3, 5, 7, 10))] = 5
    """One step in this many is sam's."""
    alpha: Annotated[Literal["auto"] | NonNegativeFloat, Uniform(0.1, 1)] = "auto"
    """The length of the reused part, as a multiple of the gradient's length. `auto` keeps the ratio of sam's last
    step."""

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {}, step % self.every == 0

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        if not context.phase:
            plain = closure.gradient()
            alpha = context.memory["ratio"] if self.alpha == "auto" else self.alpha
            return plain + alpha * norm(plain) * context.memory["direction"]
        ascent_grad = closure.ascent_grad()
        plain, uphill = closure.forward.all_reduce(ascent_grad), closure.gradient(self.rho * unit(ascent_grad))
        across = orthogonal(uphill - plain, plain)
        context.memory["direction"] = unit(across).nan_to_num(0)
        if self.alpha == "auto":
            context.memory["ratio"] = (norm(across) / norm(plain)).nan_to_num(0).clamp(max=1)
        return uphill
