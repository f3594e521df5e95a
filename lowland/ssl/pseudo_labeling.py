"""What FixMatch and its successors share. They differ in how much each pseudo-label counts."""

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from lowland.common.context import Context, shifted
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Objective, PseudoLabels, Terms


class PseudoLabeling(Objective):
    uses_unlabeled = True
    needs_strong_views = True
    takes_shifts = True

    weight: NonNegativeFloat = 1.0
    """The weight of the unlabeled loss."""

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
        labeled, shifts = len(batch.labels), context.shifts
        probabilities = shifted(clean.constant[labeled:], shifts.weak).softmax(1)
        weights = self.weigh(probabilities, batch.unlabeled_rows, context).to(probabilities.dtype)
        guessed = PseudoLabels(probabilities.argmax(1), weights)

        def terms(logits: Tensor) -> Terms:
            supervised = {"labeled": cross_entropy(shifted(logits[:labeled], shifts.labeled), batch.labels)}
            return supervised | self.unlabeled_terms(shifted(logits[labeled:], shifts.strong), guessed, context)

        return Goal(batch.labeled + batch.strong, terms, guessed)
