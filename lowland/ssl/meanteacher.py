"""Mean Teacher (Tarvainen and Valpola, arXiv 1703.01780).

USB has the teacher on both sides of the difference, which gives no gradient. We follow the paper.
"""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import mse_loss

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Objective, Terms, supervised
from lowland.common.settings import Around
from lowland.ssl.pseudo_labeling import ramp


class MeanTeacher(Objective):
    """Draws the prediction on a weak view towards that of the `ema` weights on another."""

    static = True
    uses_unlabeled = True
    needs_weak_views = True
    needs_second_views = True
    needs_weights = ("ema",)

    weight: Annotated[NonNegativeFloat, Around(3)] = 50.0
    """The weight of the unlabeled loss. The weight rises from 0 to this over the first 40% of the run."""

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {"weight": self.weight * ramp(step, counts)}, None

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        targets = context.forward(batch.second_weak, "ema").constant.softmax(1)

        def unlabeled(logits: Tensor) -> Terms:
            return {"unlabeled": context.scalars["weight"] * mse_loss(logits.softmax(1), targets)}

        return Goal(batch.labeled, lambda logits: supervised(logits, batch, context), apart=Goal(batch.weak, unlabeled))
