"""FixMatch (Sohn et al., arXiv 2001.07685)."""

from typing import Annotated, Literal

from torch import Tensor

from lowland.common.context import Context
from lowland.common.objective import PseudoLabels, Terms
from lowland.common.settings import Share, Uniform
from lowland.ssl.pseudo_labeling import PseudoLabeling


class FixMatch(PseudoLabeling):
    """Teaches a strong view the class that its weak view is confident of."""

    static = True

    threshold: Annotated[Share, Uniform(0.7, 0.99)] = 0.95
    """The confidence at which a pseudo-label is accepted."""
    mean_over: Literal["all", "accepted"] = "all"
    """Divide the unlabeled loss by `all` unlabeled images, as FixMatch does, or by the `accepted` ones, as IAM's
    authors do."""

    def weigh(self, probabilities: Tensor, rows: Tensor, context: Context) -> Tensor:
        return probabilities.amax(1) >= self.threshold

    def unlabeled_terms(self, logits: Tensor, guessed: PseudoLabels, context: Context) -> Terms:
        if self.mean_over == "accepted":
            guessed = guessed._replace(weights=guessed.weights * len(logits) / guessed.weights.sum().clamp(min=1))
        return super().unlabeled_terms(logits, guessed, context)
