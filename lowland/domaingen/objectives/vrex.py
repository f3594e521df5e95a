"""Variance risk extrapolation (Krueger et al., arXiv 2003.00688)."""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.data.batches import Batch
from lowland.common.settings import Power
from lowland.domaingen.objectives import AnnealedPenalty, domain_losses


class Vrex(AnnealedPenalty):
    """Penalizes the variance of the domains' losses."""

    static = True

    weight: Annotated[NonNegativeFloat, Power(10, -1, 5)] = 10.0
    """The weight of the penalty."""

    def penalty(self, logits: Tensor, batch: Batch) -> Tensor:
        return domain_losses(logits, batch).var(correction=0)
