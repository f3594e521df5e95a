"""SoftMatch (Chen et al., arXiv 2301.10921).

A pseudo-label of confidence c weighs exp(-min(0, c - μ)² / (v / 2)). μ and v are the running mean and variance of c,
which start at 1/C and 1. For c, the prediction is first divided by its running mean and normalized. That mean starts
uniform, where USB starts it at the first batch.
"""

from functools import partial
from typing import Annotated

from torch import Tensor

from lowland.common.context import Context
from lowland.common.settings import Decay, OneOf
from lowland.ssl.pseudo_labeling import PseudoLabeling, log_confidence


class SoftMatch(PseudoLabeling):
    """Like fixmatch, but a pseudo-label's weight falls off smoothly below the usual confidence."""

    static = True

    momentum: Annotated[Decay, OneOf((0.9, 0.99, 0.999))] = 0.999
    """The momentum of the running means. A short run needs a lower one."""

    def weigh(self, probabilities: Tensor, rows: Tensor, context: Context) -> Tensor:
        running, chance = partial(context.memory.running_mean, momentum=self.momentum), 1 / context.counts.classes
        aligned = probabilities / running("prediction", probabilities.mean(0), chance).clamp(min=1e-12)
        confidence = aligned.amax(1) / aligned.sum(1)
        mean = running("confidence", confidence.mean(), chance)
        variance = running("variance", confidence.var(correction=int(len(confidence) > 1)), 1.0)
        log_confidence(confidence, mean, context)
        return (-(confidence - mean).clamp(max=0).square() / (2 * variance.clamp(min=1e-12) / 4)).exp()
