"""MixMatch (Berthelot et al., arXiv 1905.02249).

The defaults are USB's, where the paper has α 0.75 and weight 75. All blends share one pass. USB passes them in pieces
of 64, of which only the first updates BatchNorm's statistics.
"""

from random import Random
from typing import Annotated

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Objective, Terms, distributions
from lowland.common.settings import Around
from lowland.ssl.pseudo_labeling import ramp


class MixMatch(Objective):
    """Guesses a label from two weak views, and trains on blends of labeled and unlabeled images."""

    static = True
    uses_unlabeled = True
    needs_weak_views = True
    needs_second_views = True

    weight: Annotated[NonNegativeFloat, Around(3)] = 100.0
    """The weight of the unlabeled loss. The weight rises from 0 to this over the first 40% of the run."""
    temperature: PositiveFloat = 0.5
    """A guess is raised to the power of 1 over this."""
    alpha: Annotated[PositiveFloat, Around(3)] = 0.5
    """A step's blends are in a proportion drawn from Beta(α, α). Each image keeps the larger share."""

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        share = Random(seed).betavariate(self.alpha, self.alpha)
        return {"weight": self.weight * ramp(step, counts), "other": min(share, 1 - share)}, None

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        unlabeled, labeled = [*batch.weak, *batch.second_weak], len(batch.labels)
        mean = context.forward(unlabeled).constant.softmax(1).unflatten(0, (2, -1)).mean(0)
        guesses = (mean.log() / self.temperature).softmax(1)
        targets = torch.cat([distributions(batch.labels, context), guesses, guesses])
        with context.seeded("partners"):
            partners = torch.rand(len(targets), device=targets.device).argsort()
        shares = context.scalars["other"].expand(len(targets))
        targets = targets.lerp(targets[partners], shares[:, None])

        def terms(logits: Tensor) -> Terms:
            return {
                "labeled": cross_entropy(logits[:labeled], targets[:labeled]),
                "unlabeled": context.scalars["weight"] * mse_loss(logits[labeled:].softmax(1), targets[labeled:]),
            }

        return Goal(blended(batch.labeled + unlabeled, partners, shares, context), terms)


def blended(views: list[Tensor], partners: Tensor, shares: Tensor, context: Context) -> list[Tensor]:
    """Blends each of this process's images with a share of its partner among those of all processes."""
    distributed = context.network.parallel.distributed
    everyones = [distributed.all_gather(view).flatten(0, 1) for view in views]
    pool, sizes = torch.cat(everyones), [len(each) for each in everyones]

    def own(values: Tensor) -> list[Tensor]:
        return [each.chunk(distributed.world_size)[distributed.rank] for each in values.split(sizes)]

    pieces = zip(views, own(partners), own(shares), strict=True)
    return [view.lerp(pool[rows], share.view(-1, 1, 1, 1)) for view, rows, share in pieces]
