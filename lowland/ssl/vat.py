"""Virtual adversarial training (Miyato et al., arXiv 1704.03976).

The search starts from a change of 1e-2, since the published 1e-6 is below fp32's resolution.
"""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import kl_div

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.data.batches import Batch
from lowland.common.engine.network import unit
from lowland.common.engine.passes import Pass
from lowland.common.objective import AuxiliaryLoss, Goal, Terms
from lowland.common.settings import Around
from lowland.ssl.pseudo_labeling import ramp

XI = 1e-2  # the paper's 1e-6, spread over an image, is below fp32's resolution


class Vat(AuxiliaryLoss):
    """Keeps the prediction as it is under the small change of an image that would alter it most."""

    static = True
    uses_unlabeled = True
    needs_weak_views = True

    weight: Annotated[NonNegativeFloat, Around(3)] = 1.0
    """The weight of the divergence. The weight rises from 0 to this over the first 40% of the run."""
    epsilon: Annotated[NonNegativeFloat, Around(3)] = 6.0
    """The length of the change, in normalized pixels. The default suits 32 × 32 color images."""
    entropy: NonNegativeFloat = 0.06
    """The weight of the predictions' entropy."""

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {"weight": self.weight * ramp(step, counts)}, None

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        targets = context.forward(batch.weak, in_fp32=True).constant.log_softmax(1)

        def divergence(logits: Tensor) -> Tensor:
            return kl_div(logits.log_softmax(1), targets, reduction="batchmean", log_target=True)

        def entropy(logits: Tensor) -> Terms:
            return {"entropy": -self.entropy * (logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()}

        nearby = [_moved(view, context.randn_like(view, str(index)), XI) for index, view in enumerate(batch.weak)]
        slopes = context.forward(nearby, in_fp32=True).input_gradient(divergence)
        return Goal(
            [_moved(view, slope, self.epsilon) for view, slope in zip(batch.weak, slopes, strict=True)],
            lambda logits: {"adversarial": context.scalars["weight"] * divergence(logits)},
            apart=Goal(batch.weak, entropy) if self.entropy else None,
        )


def _moved(images: Tensor, directions: Tensor, length: float) -> Tensor:
    return images + length * unit(directions.flatten(1)).view(images.shape)
