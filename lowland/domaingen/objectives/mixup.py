"""Mixup between domains (Yan et al., arXiv 2001.00677).

The domains form a random ring, and each is blended with the next. All pairs of a step share one proportion, where
DomainBed draws one for each.
"""

from random import Random
from typing import Annotated, Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Terms
from lowland.common.settings import Power
from lowland.domaingen.objectives import ByLength, DomainObjective, by_domain


class Mixup(DomainObjective):
    """Trains on blends of two domains' images, and of their labels."""

    static = True
    by_length = ByLength("alpha", short=0.02, published=0.2)

    alpha: Annotated[Literal["auto"] | PositiveFloat, Power(10, -1, 1)] = "auto"
    """In each step, the pairs of domains are blended in one proportion, drawn from Beta(α, α).
    `auto` grows with the run's length, from 0.02 to the published 0.2."""

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        random = Random(seed)
        ring = random.sample(range(counts.domains), counts.domains)
        # One proportion for all pairs, so that each domain weighs the same in every step. DomainBed draws one for each.
        share = random.betavariate(float(self.alpha), float(self.alpha))
        return {"pairs": ring + ring[1:] + ring[:1], "shares": [share] * len(ring) + [1 - share] * len(ring)}, None

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        pairs, shares = context.scalars["pairs"], context.scalars["shares"]
        images = torch.stack(batch.labeled).index_select(0, pairs) * shares.view(-1, 1, 1, 1, 1)
        labels = by_domain(batch.labels, batch).index_select(0, pairs)

        def terms(logits: Tensor) -> Terms:
            twice = by_domain(logits, batch).unbind() * 2
            each = [cross_entropy(own, truth) for own, truth in zip(twice, labels, strict=True)]
            return {"labeled": torch.add(*(shares * torch.stack(each)).chunk(2)).mean()}

        return Goal(torch.add(*images.chunk(2)).unbind(), terms)
