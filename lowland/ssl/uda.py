"""Unsupervised data augmentation (Xie et al., arXiv 1904.12848).

The guess is sharpened as in the paper, which USB skips.
"""

import math
from typing import Annotated, Literal

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from lowland.common.context import Context, Counts, Scheduled, shifted
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Objective, PseudoLabels, Terms, classes_of
from lowland.common.settings import Around, Share, Uniform
from lowland.ssl.pseudo_labeling import accept, weak_logits


class Uda(Objective):
    """Like fixmatch, with a sharpened prediction in place of a hard pseudo-label."""

    static = True
    uses_unlabeled = True
    needs_strong_views = True
    takes_shifts = True

    weight: Annotated[NonNegativeFloat, Around(3)] = 1.0
    """The weight of the unlabeled loss."""
    threshold: Annotated[Share, Uniform(0.7, 0.95)] = 0.8
    """The confidence, before sharpening, at which a prediction is accepted."""
    temperature: PositiveFloat = 0.4
    """What the weak view's logits are divided by."""
    tsa: Literal["linear", "exp"] | None = None
    """Training signal annealing drops the labeled images whose class is likelier than a bound. That rises from chance
    to 1, on a `linear` or an `exp` schedule."""

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        done = step / counts.steps
        rise = {None: 1, "linear": done, "exp": math.exp(5 * done - 5)}[self.tsa]
        return {"bound": 1 - (1 - rise) * (1 - 1 / counts.classes)}, None

    def companions(self, batch: Batch) -> list[Tensor]:
        return batch.strong

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        labeled, weak = len(batch.labels), weak_logits(batch, clean, context)
        confidence, classes = weak.softmax(1).max(1)
        targets = (weak / self.temperature).softmax(1)
        accepted = accept(confidence, self.threshold, context)
        fit = clean.constant[:labeled].softmax(1).gather(1, classes_of(batch.labels)[:, None])[:, 0]
        kept = fit <= context.scalars["bound"]

        def terms(logits: Tensor) -> Terms:
            own = cross_entropy(shifted(logits[:labeled], context.shifts.labeled), batch.labels, reduction="none")
            taught = cross_entropy(shifted(logits[labeled:], context.shifts.strong), targets, reduction="none")
            return {
                "labeled": (kept * own).sum() / kept.sum().clamp(min=1),
                "unlabeled": self.weight * (accepted * taught).mean(),
            }

        return Goal(batch.labeled + batch.strong, terms, PseudoLabels(classes, accepted))
