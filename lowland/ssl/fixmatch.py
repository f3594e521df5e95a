"""FixMatch (Sohn et al., arXiv 2001.07685)."""

from typing import Annotated, Literal

from torch import Tensor

from lowland.common.context import Context, shifted
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, PseudoLabels, Terms, supervised
from lowland.common.settings import Share, Uniform
from lowland.ssl.pseudo_labeling import PseudoLabeling, accept


class FixMatch(PseudoLabeling):
    """Teaches a strong view the class that its weak view is confident of."""

    static = True

    threshold: Annotated[Share, Uniform(0.7, 0.99)] = 0.95
    """The confidence at which a pseudo-label is accepted."""
    mean_over: Literal["all", "accepted"] = "all"
    """Divide the unlabeled loss by `all` unlabeled images, as FixMatch does, or by the `accepted` ones, as IAM's
    authors do."""
    passes: Literal["one", "separate"] = "one"
    """The labeled, weak and strong views go through the network in `one` pass, as in FixMatch, or in three `separate`
    ones, as in the code of IAM's authors."""

    def companions(self, batch: Batch) -> list[Tensor]:
        return super().companions(batch) if self.passes == "one" else []

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        if self.passes == "one":
            return super().goal(batch, clean, context)
        probabilities = shifted(context.forward(batch.weak).constant, context.shifts.weak).softmax(1)
        guessed = PseudoLabels(probabilities.argmax(1), self.weigh(probabilities, batch.unlabeled_rows, context))

        def unlabeled(logits: Tensor) -> Terms:
            return self.unlabeled_terms(shifted(logits, context.shifts.strong), guessed, context)

        apart = Goal(batch.strong, unlabeled)
        return Goal(batch.labeled, lambda logits: supervised(logits, batch, context), guessed, apart=apart)

    def weigh(self, probabilities: Tensor, rows: Tensor, context: Context) -> Tensor:
        return accept(probabilities.amax(1), self.threshold, context)

    def unlabeled_terms(self, logits: Tensor, guessed: PseudoLabels, context: Context) -> Terms:
        if self.mean_over == "accepted":
            guessed = guessed._replace(weights=guessed.weights * len(logits) / guessed.weights.sum().clamp(min=1))
        return super().unlabeled_terms(logits, guessed, context)
