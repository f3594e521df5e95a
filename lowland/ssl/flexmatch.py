"""FlexMatch (Zhang et al., arXiv 2110.08263).

A pseudo-label counts if its confidence reaches `threshold` × b / (2 - b). Count for each class the images last accepted
as that class at `threshold`, and also the images never accepted. b is the class's count over the largest of all those
counts, as they were before the batch.
"""

from typing import Annotated

import torch
from torch import Tensor

from lowland.common.context import Context, Counts, Scheduled
from lowland.common.settings import Share, Uniform
from lowland.ssl.pseudo_labeling import PseudoLabeling, accept, count_learned


class FlexMatch(PseudoLabeling):
    """Like fixmatch, with a lower threshold for each class of which few images have been accepted."""

    static = True

    threshold: Annotated[Share, Uniform(0.7, 0.99)] = 0.95
    """The threshold of the best-learned class, and the confidence at which an image counts as learned."""

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {"step": [step]}, None

    def weigh(self, probabilities: Tensor, rows: Tensor, context: Context) -> Tensor:
        by_class = count_learned(probabilities, self.threshold, rows, context)
        progress = by_class / torch.maximum(by_class.max(), context.counts.unlabeled - by_class.sum())
        confidence, classes = probabilities.max(1)
        return accept(confidence, self.threshold * (progress / (2 - progress))[classes], context)
