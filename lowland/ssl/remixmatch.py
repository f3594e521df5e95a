"""ReMixMatch (Berthelot et al., arXiv 1911.09785), with one strong view and without its two auxiliary losses."""

from typing import Annotated

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import log_softmax, normalize

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Objective, PseudoLabels, Terms, distributions
from lowland.common.settings import Around, Decay, OneOf, Share, Uniform
from lowland.ssl.mixmatch import blended


class ReMixMatch(Objective):
    """Teaches blends of strong views the guesses on weak views, which are aligned with the labels' class shares."""

    static = True
    uses_unlabeled = True
    needs_strong_views = True

    weight: Annotated[NonNegativeFloat, Around(3)] = 1.0
    """The weight of the unlabeled loss."""
    temperature: PositiveFloat = 0.5
    """A guess is raised to the power of 1 over this."""
    momentum: Annotated[Decay, OneOf((0.9, 0.98, 0.995))] = 0.98
    """The momentum of the running mean guess, by which guesses are divided."""
    mixup: Annotated[Share, Uniform(0, 0.5)] = 0.5
    """The largest share of another image in a blend. Each share is this times the square of a uniform draw."""

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {"prior": [count / counts.labeled for count in counts.by_class]}, None

    def clean_views(self, batch: Batch, context: Context) -> list[Tensor]:
        """Returns the blends, so that local inconsistency sees the batch statistics that the loss does."""
        return blended(batch.labeled + batch.strong, *self._partners_and_shares(batch, context), context)

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        labeled, predictions = len(batch.labels), context.forward(batch.weak).constant.softmax(1)
        prior = context.scalars["prior"]
        usual = context.memory.running_mean("prediction", predictions.mean(0), prior, self.momentum)
        aligned = normalize(predictions * prior / usual.clamp(min=1e-12), p=1)
        guesses = (aligned.log() / self.temperature).softmax(1)
        context.meter.add("pseudo_labels/confidence", aligned.amax(1).mean())

        # Each target carries its image's weight in the loss into every blend that holds the image.
        targets = torch.cat([distributions(batch.labels, context) / labeled, guesses * self.weight / len(guesses)])
        partners, shares = self._partners_and_shares(batch, context)
        targets = targets.lerp(targets[partners], shares[:, None])

        def terms(logits: Tensor) -> Terms:
            losses = -(targets * log_softmax(logits, 1)).sum(1)
            return {"labeled": losses[:labeled].sum(), "unlabeled": losses[labeled:].sum()}

        return Goal(clean.views, terms, PseudoLabels(guesses.argmax(1), torch.ones_like(guesses[:, 0])))

    def _partners_and_shares(self, batch: Batch, context: Context) -> tuple[Tensor, Tensor]:
        """Draws each image's partner, and that partner's share. Every call within a step draws the same."""
        count, network = len(batch.labels) + len(batch.unlabeled_rows), context.network
        with context.seeded("partners"):
            order, level = torch.rand(2, count, dtype=network.dtype, device=network.device)
        return order.argsort(), self.mixup * level.square()
