"""FineSSL (Gan and Wei, arXiv 2405.11756).

The margin is that of its authors' code, and both heads are linear.
"""

from typing import Annotated

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.data.batches import Batch
from lowland.common.engine.network import Network
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Objective, PseudoLabels, Terms, distributions
from lowland.common.settings import Around, Share, Uniform
from lowland.ssl.pseudo_labeling import accept, count_learned

FORGET_EVERY = 500


class FineSsl(Objective):
    """Asks a wider margin of the classes that lag, and weighs each pseudo-label by a second, smoothed head."""

    static = True
    uses_unlabeled = True
    needs_strong_views = True
    needs_second_views = True
    needs_features = True
    needs_clean_features = True

    weight: Annotated[NonNegativeFloat, Around(3)] = 3.0
    """The weight of the unlabeled loss."""
    threshold: Annotated[Share, Uniform(0.7, 0.95)] = 0.7
    """The confidence at which an image counts as learned, and teaches the second head."""
    margin: NonNegativeFloat = 8.0
    """The margin of a class that has no learned image."""
    smoothing: Share = 0.5
    """The share of the second head's targets that goes to the other classes."""

    def build(self, network: Network, counts: Counts) -> tuple[nn.Module, float]:
        return nn.Linear(network.features, counts.classes), 1.0

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {"step": [step]}, step > 0 and step % FORGET_EVERY == 0

    def companions(self, batch: Batch) -> list[Tensor]:
        return [*batch.strong, *batch.second_strong]

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        labeled, classes = len(batch.labels), context.counts.classes
        weak, features = (each[labeled:] for each in clean.logits_and_features())
        margins = self._margins(weak.softmax(1), batch.unlabeled_rows, context)
        confidence, guesses = weak.softmax(1).max(1)
        with torch.no_grad():
            guessed = PseudoLabels(guesses, context.module(features).softmax(1).amax(1))
        labels, taught = distributions(batch.labels, context), distributions(guesses.repeat(2), context)
        smoothed = (1 - self.smoothing) * taught + self.smoothing / (classes - 1) * (1 - taught)
        kept = accept(confidence, self.threshold, context).repeat(2)

        def terms(outputs: Tensor) -> Terms:
            losses = margin_losses(outputs[:, :classes], margins)
            second = context.module(outputs[:, classes:].detach())
            of_strong = kept * cross_entropy(second[labeled:], smoothed, reduction="none")
            return {
                "labeled": (labels * losses[:labeled]).sum(1).mean(),
                "unlabeled": self.weight * (guessed.weights.repeat(2) * (taught * losses[labeled:]).sum(1)).mean(),
                "second_head": cross_entropy(second[:labeled], labels) + of_strong.sum() / kept.sum().clamp(min=1),
            }

        return Goal([*batch.labeled, *batch.strong, *batch.second_strong], terms, guessed)

    def _margins(self, probabilities: Tensor, rows: Tensor, context: Context) -> Tensor:
        if context.phase:
            context.memory["learned"].fill_(-1)
        by_class = count_learned(probabilities, self.threshold, rows, context)
        pace = by_class / by_class.max().clamp(min=1)
        return self.margin * (pace.max() - pace.min()) * (1 - pace) / (1 + pace)


def margin_losses(logits: Tensor, margins: Tensor) -> Tensor:
    """[N, C]: the cross-entropy with each class as the target, once its margin is added to all other logits."""
    log_p = logits.log_softmax(1)
    return torch.log1p(margins.expm1() * -log_p.expm1()) - log_p
