"""FixMatch (Sohn et al., arXiv 2001.07685)."""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from lowland.common.data.batches import Batch
from lowland.common.objective import Goal, Objective, PseudoLabels, Terms
from lowland.common.passes import Pass
from lowland.common.settings import Share, Uniform


class FixMatch(Objective):
    """Teaches a strong view the class that its weak view is confident of."""

    uses_unlabeled = True
    needs_strong_views = True

    threshold: Annotated[Share, Uniform(0.7, 0.99)] = 0.95
    """The confidence at which a pseudo-label is accepted."""
    weight: NonNegativeFloat = 1.0
    """The weight of the unlabeled loss."""
    mean_over: Literal["all", "accepted"] = "all"
    """Divide the unlabeled loss by `all` unlabeled images, as FixMatch does, or by the `accepted` ones, as IAM's
    authors do."""

    def goal(self, batch: Batch, clean: Pass) -> Goal:
        labeled = len(batch.labels)
        confidence, classes = clean.constant[labeled:].softmax(1).max(1)
        accepted = (confidence >= self.threshold).to(confidence.dtype)
        count = len(accepted) if self.mean_over == "all" else accepted.sum().clamp(min=1)

        def terms(logits: Tensor) -> Terms:
            losses = cross_entropy(logits[labeled:], classes, reduction="none")
            return {
                "labeled": cross_entropy(logits[:labeled], batch.labels),
                "unlabeled": self.weight * (accepted * losses).sum() / count,
            }

        return Goal(batch.labeled + batch.strong, terms, PseudoLabels(classes, accepted))
