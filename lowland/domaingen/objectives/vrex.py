"""Variance risk extrapolation (Krueger et al., arXiv 2003.00688)."""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.data.batches import Batch
from lowland.common.settings import Power
from lowland.domaingen.objectives import AnnealedPenalty, ByLength, domain_losses


class Vrex(AnnealedPenalty):
    """Penalizes the variance of the domains' losses."""

    static = True
    by_length = ByLength("weight", short=1, published=10)

    weight: Annotated[Literal["auto"] | NonNegativeFloat, Power(10, -1, 5)] = "auto"
    """The weight of the penalty. `auto` grows with the run's length, from 1 to the published 10."""

    def penalty(self, logits: Tensor, batch: Batch) -> Tensor:
        return domain_losses(logits, batch).var(correction=0)
