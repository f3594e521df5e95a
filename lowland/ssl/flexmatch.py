"""FlexMatch (Zhang et al., arXiv 2110.08263)."""

from typing import Annotated

import torch
from torch import Tensor

from lowland.common.context import Context, Counts
from lowland.common.part import Scheduled
from lowland.common.settings import Share, Uniform
from lowland.ssl.pseudo_labeling import PseudoLabeling


class FlexMatch(PseudoLabeling):
    """Like fixmatch, with a lower threshold for each class of which few images have been accepted."""

    static = True

    threshold: Annotated[Share, Uniform(0.7, 0.99)] = 0.95
    """The threshold of the best-learned class, and the confidence at which an image counts as learned."""

    def schedule(self, step: int, seed: int, counts: Counts) -> Scheduled:
        return {"step": [step]}, None

    def weigh(self, probabilities: Tensor, rows: Tensor, context: Context) -> Tensor:
        counts, (confidence, classes) = context.counts, probabilities.max(1)
        # For each image, when it was last learned and as which class, in one number. So if a batch holds an image
        # twice, the later one wins on every device.
        if "learned" not in context.memory:
            context.memory["learned"] = torch.full((counts.rows,), -1, device=rows.device)
        learned = context.memory["learned"]
        by_class = confidence.new_zeros(counts.classes).index_add_(
            0, learned % counts.classes, (learned >= 0).to(confidence)
        )
        progress = by_class / torch.maximum(by_class.max(), counts.unlabeled - by_class.sum())

        turns = context.scalars["step"] * len(rows) + torch.arange(len(rows), device=rows.device)
        news = torch.where(confidence >= self.threshold, turns * counts.classes + classes, -1)
        learned.scatter_reduce_(0, rows, news, "amax")
        return confidence >= self.threshold * (progress / (2 - progress))[classes]
