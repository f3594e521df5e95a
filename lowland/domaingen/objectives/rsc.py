"""Representation self-challenging (Huang et al., arXiv 2007.02454), on pooled features."""

from typing import Annotated

import torch
from torch import Tensor

from lowland.common.context import Context
from lowland.common.data.batches import Batch
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Objective, Terms, classes_of, supervised
from lowland.common.part import Method
from lowland.common.run_settings import RunSettings
from lowland.common.settings import Share, Uniform


class Rsc(Objective):
    """Drops the features that speak most for an image's class, so that the model must learn others."""

    static = True
    needs_features = True
    needs_clean_features = True
    takes_shifts = True

    feature_share: Annotated[Share, Uniform(0, 0.5)] = 1 / 3
    """The share of the features that is dropped."""
    batch_share: Annotated[Share, Uniform(0, 0.5)] = 1 / 3
    """The share of the images that lose those features. They are the images whose confidence falls most."""

    def objection(self, method: Method, settings: RunSettings) -> str | None:
        if settings.perturbation == "local":
            return "rsc runs the head once for the whole batch. Set perturbation=shared."
        return None

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        classes, name = classes_of(batch.labels), f"{context.network.head}.weight"
        logits, features = (each[: len(classes)] for each in clean.logits_and_features(for_loss=True))
        head = context.network.weight_at(name, None).detach()
        dropped = _largest(head[classes], self.feature_share)  # a logit's gradient by the features is the head's row
        fall = logits.softmax(1) - (logits - (features * dropped) @ head.T).softmax(1)
        dropped *= _largest(fall.gather(1, classes[:, None])[:, 0], self.batch_share)[:, None]

        def terms(outputs: Tensor, head: Tensor) -> Terms:
            logits, features = outputs.tensor_split([context.counts.classes], dim=1)
            return supervised(logits - (features * dropped) @ head.T, batch, context)

        return Goal(batch.labeled, terms, weights=[name])


def _largest(values: Tensor, share: float) -> Tensor:
    """Marks the largest values along the last axis with 1: this share of them, rounded down."""
    return torch.zeros_like(values).scatter_(-1, values.topk(int(share * values.shape[-1] + 1e-9)).indices, 1)
