"""Mixup between domains (Yan et al., arXiv 2001.00677)."""

from random import Random
from typing import Annotated

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from lowland.common.context import Context
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Terms
from lowland.common.settings import Power
from lowland.domaingen.objectives import DomainObjective, by_domain


class Mixup(DomainObjective):
    """Trains on blends of two domains' images, and of their labels."""

    alpha: Annotated[PositiveFloat, Power(10, -1, 1)] = 0.2
    """Each pair of domains is blended in a proportion drawn from Beta(α, α)."""

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        random, images, labels = Random(context.seed), batch.labeled, by_domain(batch.labels, batch)
        ring = random.sample(range(len(images)), len(images))
        pairs = [
            (a, b, random.betavariate(self.alpha, self.alpha)) for a, b in zip(ring, ring[1:] + ring[:1], strict=True)
        ]

        def terms(logits: Tensor) -> Terms:
            losses = [
                share * cross_entropy(own, labels[a]) + (1 - share) * cross_entropy(own, labels[b])
                for own, (a, b, share) in zip(by_domain(logits, batch), pairs, strict=True)
            ]
            return {"labeled": torch.stack(losses).mean()}

        return Goal([share * images[a] + (1 - share) * images[b] for a, b, share in pairs], terms)
