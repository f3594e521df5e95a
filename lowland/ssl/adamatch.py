"""AdaMatch (Berthelot et al., arXiv 2106.04732).

Like USB, and unlike the paper, we blend no logits.
"""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import normalize

from lowland.common.context import Context
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.settings import Around, Decay, OneOf, Share, Uniform
from lowland.ssl.pseudo_labeling import PseudoLabeling, accept


class AdaMatch(PseudoLabeling):
    """Like fixmatch, with pseudo-labels and a threshold that follow the predictions on the labeled images."""

    static = True

    weight: Annotated[NonNegativeFloat, Around(3)] = 1.0
    """The weight of the unlabeled loss."""
    threshold: Annotated[Share, Uniform(0.7, 0.95)] = 0.95
    """The confidence at which a pseudo-label is accepted, over the mean confidence on the labeled images."""
    momentum: Annotated[Decay, OneOf((0.9, 0.99, 0.999))] = 0.999
    """The momentum of the running means. A short run needs a lower one."""

    def guess(self, batch: Batch, clean: Pass, context: Context) -> Tensor:
        labeled, weak = clean.constant[: len(batch.labels)].softmax(1), super().guess(batch, clean, context)
        wanted = context.memory.running_mean("labeled", labeled.mean(0), 1 / context.counts.classes, self.momentum)
        found = context.memory.running_mean("weak", weak.mean(0), weak.mean(0), self.momentum)
        context.memory["confidence"] = labeled.amax(1).mean()
        return normalize(weak * wanted / found.clamp(min=1e-12), p=1)

    def weigh(self, probabilities: Tensor, rows: Tensor, context: Context) -> Tensor:
        return accept(probabilities.amax(1), self.threshold * context.memory["confidence"], context)
