"""Variational gradient descent (arXiv 2506.12903)."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from lowland.common.context import Context, Counts, Memory
from lowland.common.methods.closure import LossClosure
from lowland.common.methods.kinds import Rule
from lowland.common.settings import Around


class Vgd(Rule):
    """Steps along the gradient at weights with random noise."""

    static = True

    sigma: Annotated[NonNegativeFloat, Around(3)] = 0.003
    """The scale σ of each weight's noise."""
    draws: PositiveInt = 1
    """How many gradients are averaged, each with its own noise."""
    degrees: Annotated[float, Field(gt=2)] | None = None
    """The degrees of freedom of Student-t noise. `null` is Gaussian."""

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        noises = (closure.forward.noise(context.seed_for(draw), self.degrees) for draw in range(self.draws))
        gradients = (closure.gradient(self.sigma * noise) for noise in noises)
        return sum(gradients, next(gradients)) / self.draws

    def noise_variance(self, counts: Counts, memory: Memory) -> float:
        tails = self.degrees / (self.degrees - 2) if self.degrees else 1
        return tails * self.sigma**2 / self.draws
