"""What FixMatch and its successors share. They differ in how much each pseudo-label counts."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from lowland.common.context import Context, Counts, shifted
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Objective, PseudoLabels, Terms, supervised

RAMP = 0.4


def ramp(step: int, counts: Counts) -> float:
    """Rises from 0 to 1 over the first 40% of the run."""
    return min(1.0, step / (RAMP * counts.steps))


def weak_logits(batch: Batch, clean: Pass, context: Context) -> Tensor:
    """Returns the weak views' logits [U, C], with the method's shift and no gradient."""
    return shifted(clean.constant[len(batch.labels) :], context.shifts.weak)


def log_confidence(confidence: Tensor, threshold: Tensor | float, context: Context) -> None:
    context.meter.add("pseudo_labels/confidence", confidence.mean())
    context.meter.add("pseudo_labels/threshold", threshold.mean() if isinstance(threshold, Tensor) else threshold)


def accept(confidence: Tensor, threshold: Tensor | float, context: Context) -> Tensor:
    """Returns 1 for each image whose confidence reaches its threshold, and 0 for the others. Both are logged."""
    log_confidence(confidence, threshold, context)
    return (confidence >= threshold).to(confidence.dtype)


def count_learned(probabilities: Tensor, threshold: float, rows: Tensor, context: Context) -> Tensor:
    """Counts the images whose last confident guess was each class, and then records this batch's guesses.

    The part's schedule gives `{"step": [step]}`.
    """
    counts = context.counts
    confidence, classes = probabilities.max(1)
    # For each image, when it was last learned and as which class, in one number. So if a batch holds an image
    # twice, the later one wins on every device.
    if "learned" not in context.memory:
        context.memory["learned"] = torch.full((counts.rows,), -1, device=rows.device)
    learned = context.memory["learned"]
    is_learned = (learned >= 0).to(confidence)
    by_class = confidence.new_zeros(counts.classes).index_add_(0, learned % counts.classes, is_learned)
    turns = context.scalars["step"] * len(rows) + torch.arange(len(rows), device=rows.device)
    learned.scatter_reduce_(0, rows, torch.where(confidence >= threshold, turns * counts.classes + classes, -1), "amax")
    return by_class


class PseudoLabeling(Objective):
    uses_unlabeled = True
    needs_strong_views = True
    takes_shifts = True

    weight: NonNegativeFloat = 1.0
    """The weight of the unlabeled loss."""

    def companions(self, batch: Batch) -> list[Tensor]:
        return batch.strong

    def guess(self, batch: Batch, clean: Pass, context: Context) -> Tensor:
        """Returns the probabilities [U, C] that pseudo-labels are taken from. Runs once a step, before `weigh`."""
        return weak_logits(batch, clean, context).softmax(1)

    def weigh(self, probabilities: Tensor, rows: Tensor, context: Context) -> Tensor:
        """Returns each pseudo-label's weight in the loss. Runs once a step, and may update `context.memory`.

        Args:
            probabilities: [U, C], the softmax on the weak views of all processes, with no gradient.
            rows: [U], each image's index in the data set.
            context: This part's memory and scalars.

        Returns:
            [U], from 0 (rejected) to 1. FixMatch returns `probabilities.amax(1) >= self.threshold`.
        """
        raise NotImplementedError

    def unlabeled_terms(self, logits: Tensor, guessed: PseudoLabels, context: Context) -> Terms:
        """Returns scalars by name, from the logits [U, C] of the strong views. It may run several times a step."""
        losses = cross_entropy(logits, guessed.classes, reduction="none")
        return {"unlabeled": self.weight * (guessed.weights * losses).mean()}

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        probabilities = self.guess(batch, clean, context)
        weights = self.weigh(probabilities, batch.unlabeled_rows, context).to(probabilities.dtype)
        guessed = PseudoLabels(probabilities.argmax(1), weights)

        def terms(logits: Tensor) -> Terms:
            strong = shifted(logits[len(batch.labels) :], context.shifts.strong)
            return supervised(logits, batch, context) | self.unlabeled_terms(strong, guessed, context)

        return Goal(batch.labeled + batch.strong, terms, guessed)
