"""AND-mask (Parascandolo et al., arXiv 2009.00329)."""

from typing import Annotated

import torch
from torch import Tensor

from lowland.common.context import Context
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, supervised
from lowland.common.settings import Share, Uniform
from lowland.domaingen.objectives import DomainObjective


class AndMask(DomainObjective):
    """Moves a weight only where the domains' gradients agree on its direction."""

    static = True
    combines_gradients = True

    agreement: Annotated[Share, Uniform(0.5, 1)] = 0.5
    """How large the mean of the domains' signs must be. With 1, as in DomainBed, all must agree. With two
    or three domains, 0.5 means the same, and with more it leaves more weights to train."""

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        def combine(gradients: Tensor) -> Tensor:
            mask = (gradients.sign().sum(0).abs() >= self.agreement * len(gradients)).to(gradients.dtype)
            for of_weight in context.network.unflatten(mask):  # so that a layer's step keeps its size
                of_weight /= of_weight.mean().clamp(min=torch.finfo(mask.dtype).eps)
            return mask * gradients.sum(0)

        return Goal(batch.labeled, lambda logits: supervised(logits, batch, context), combine=combine)
