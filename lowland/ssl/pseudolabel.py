"""Pseudo-Label (Lee, ICML workshop 2013)."""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from lowland.common.context import Context, Counts, Scheduled, shifted
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Objective, PseudoLabels, Terms, supervised
from lowland.common.settings import Around, Share, Uniform
from lowland.ssl.pseudo_labeling import accept, ramp


class PseudoLabel(Objective):
    """Teaches a weak view the class that it is confident of already."""

    static = True
    uses_unlabeled = True
    needs_weak_views = True
    takes_shifts = True

    weight: Annotated[NonNegativeFloat, Around(3)] = 1.0
    """The weight of the unlabeled loss. The weight rises from 0 to this over the first 40% of the run."""
    threshold: Annotated[Share, Uniform(0.7, 0.95)] = 0.95
    """The confidence at which a pseudo-label is accepted."""

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {"weight": self.weight * ramp(step, counts)}, None

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        confidence, classes = shifted(context.forward(batch.weak).constant, context.shifts.weak).softmax(1).max(1)
        guessed = PseudoLabels(classes, accept(confidence, self.threshold, context))

        def unlabeled(logits: Tensor) -> Terms:
            losses = cross_entropy(shifted(logits, context.shifts.strong), classes, reduction="none")
            return {"unlabeled": context.scalars["weight"] * (guessed.weights * losses).mean()}

        apart = Goal(batch.weak, unlabeled)
        return Goal(batch.labeled, lambda logits: supervised(logits, batch, context), guessed, apart=apart)
