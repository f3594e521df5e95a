"""Invariant risk minimization (Arjovsky et al., arXiv 1907.02893).

The penalty is the product of the loss's derivatives by a scale on the logits, on a domain's even and odd images.
"""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat
from torch import Tensor

from lowland.common.data.batches import Batch
from lowland.common.settings import Power
from lowland.domaingen.objectives import AnnealedPenalty, ByLength, by_domain


class Irm(AnnealedPenalty):
    """Asks that no domain would gain from scaling the logits."""

    static = True
    fewest_images = 2
    by_length = ByLength("weight", short=0.1, published=100)

    weight: Annotated[Literal["auto"] | NonNegativeFloat, Power(10, -1, 5)] = "auto"
    """The weight of the penalty. `auto` grows with the run's length, from 0.1 to the published 100."""

    def penalty(self, logits: Tensor, batch: Batch) -> Tensor:
        # The loss's derivative by a scale on the logits, in closed form, so there is no second backward pass.
        labels = batch.labels
        true_logit = logits.gather(1, labels[:, None])[:, 0] if labels.ndim == 1 else (labels * logits).sum(1)
        slopes = by_domain((logits.softmax(1) * logits).sum(1) - true_logit, batch)
        return (slopes[:, ::2].mean(1) * slopes[:, 1::2].mean(1)).mean()
