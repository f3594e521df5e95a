"""SimMatch (Zheng et al., arXiv 2203.06915).

It has one projector, where USB's classic configuration has an ensemble of them.
"""

from typing import Annotated, Literal, cast

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from lowland.common.context import Context, Counts, Scheduled, shifted
from lowland.common.data.batches import Batch
from lowland.common.engine.network import Network
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Objective, PseudoLabels, Terms, supervised
from lowland.common.part import LatePart
from lowland.common.settings import Around, Share, Uniform
from lowland.ssl.pseudo_labeling import accept, weak_logits

EMBEDDING, TEMPERATURE, BANK_MOMENTUM = 128, 0.1, 0.7


class SimMatch(Objective, LatePart):
    """Teaches a strong view both the class of its weak view and which labeled images that resembles."""

    static = True
    published_step = 1024
    share_of_run = 0.2
    uses_unlabeled = True
    needs_strong_views = True
    needs_features = True
    needs_clean_features = True
    takes_shifts = True

    weight: Annotated[NonNegativeFloat, Around(3)] = 1.0
    """The weight of the class term."""
    instance_weight: Annotated[NonNegativeFloat, Around(3)] = 1.0
    """The weight of the resemblance term."""
    threshold: Annotated[Share, Uniform(0.7, 0.95)] = 0.95
    """The confidence at which a class target is accepted."""
    alpha: Share = 0.9
    """The prediction's share in a class target. The rest is the vote of the labeled images."""
    align_over: NonNegativeInt = 32
    """Predictions are divided by their mean over this many steps. 0 leaves them as they are."""
    from_step: Literal["auto"] | NonNegativeInt = "auto"
    """The step from which the labeled images' embeddings are used.
    `auto` is 1,024, or a fifth of the run if that is sooner."""

    def build(self, network: Network, counts: Counts) -> tuple[nn.Module, float]:
        width = network.features
        return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, EMBEDDING)), 1.0

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {"begun": float(step >= self.first_step)}, None

    def companions(self, batch: Batch) -> list[Tensor]:
        return batch.strong

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        labeled, counts, begun = len(batch.labels), context.counts, context.scalars["begun"]
        with torch.no_grad():
            embeddings = normalize(context.module(clean.logits_and_features()[1]))
        bank = _renew_bank(embeddings[:labeled], cast(Tensor, batch.labeled_rows), context)
        guesses = self._aligned(weak_logits(batch, clean, context).softmax(1), context)
        likeness = (embeddings[labeled:] @ bank.T / TEMPERATURE).softmax(1)
        instances = normalize(likeness * guesses[:, counts.labels], p=1)
        votes = torch.zeros_like(guesses).index_add_(1, counts.labels, likeness)
        targets = guesses.lerp(votes, begun * (1 - self.alpha))
        confidence, classes = targets.max(1)
        accepted = accept(confidence, self.threshold, context)

        def terms(outputs: Tensor) -> Terms:
            logits, features = outputs.tensor_split([counts.classes], dim=1)
            taught = cross_entropy(shifted(logits[labeled:], context.shifts.strong), targets, reduction="none")
            resemblance = normalize(context.module(features[labeled:])) @ bank.T / TEMPERATURE
            return supervised(logits, batch, context) | {
                "unlabeled": self.weight * (accepted * taught).mean(),
                "instance": begun * self.instance_weight * cross_entropy(resemblance, instances),
            }

        return Goal(batch.labeled + batch.strong, terms, PseudoLabels(classes, accepted))

    def _aligned(self, probabilities: Tensor, context: Context) -> Tensor:
        if not self.align_over:
            return probabilities
        recent = context.memory.get("recent", probabilities.new_zeros(self.align_over, context.counts.classes))
        recent = context.memory["recent"] = torch.cat([recent[1:], probabilities.mean(0, keepdim=True)])
        return normalize(probabilities / recent.sum(0).clamp(min=1e-12), p=1)


def _renew_bank(embeddings: Tensor, rows: Tensor, context: Context) -> Tensor:
    """Takes in the embeddings of these labeled images, and returns the bank as it was."""
    if "bank" not in context.memory:
        with context.seeded("bank"):
            context.memory["bank"] = normalize(embeddings.new_empty(context.counts.labeled, EMBEDDING).normal_())
    bank, places = context.memory["bank"], torch.searchsorted(context.counts.labeled_rows, rows)
    same = (rows[:, None] == rows).to(embeddings.dtype)  # an image that is in the batch twice gets the mean
    moved = normalize((normalize(same, p=1) @ embeddings).lerp(bank[places], BANK_MOMENTUM))
    context.memory["bank"] = bank.index_copy(0, places, moved)
    return bank
