"""What FixMatch and its successors share. They differ in how much each pseudo-label counts."""

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from lowland.common.context import Context
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Objective, PseudoLabels, Terms


class PseudoLabeling(Objective):
    uses_unlabeled = True
    needs_strong_views = True

    weight: NonNegativeFloat = 1.0
    """The weight of the unlabeled loss."""

    def weigh(self, probabilities: Tensor, rows: Tensor, context: Context) -> Tensor:
        """From 0 to 1 for each unlabeled image, given the prediction on its weak view. Called once a step."""
        raise NotImplementedError

    def unlabeled_terms(self, logits: Tensor, guessed: PseudoLabels, context: Context) -> Terms:
        """Given the logits of the strong views."""
        losses = cross_entropy(logits, guessed.classes, reduction="none")
        return {"unlabeled": self.weight * (guessed.weights * losses).mean()}

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        labeled = len(batch.labels)
        probabilities = clean.constant[labeled:].softmax(1)
        weights = self.weigh(probabilities, batch.unlabeled_rows, context).to(probabilities.dtype)
        guessed = PseudoLabels(probabilities.argmax(1), weights)

        def terms(logits: Tensor) -> Terms:
            supervised = {"labeled": cross_entropy(logits[:labeled], batch.labels)}
            return supervised | self.unlabeled_terms(logits[labeled:], guessed, context)

        return Goal(batch.labeled + batch.strong, terms, guessed)
