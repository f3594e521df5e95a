"""Embeds a run's images, and fits its head to their features.

The head then already classifies when any fine-tuning starts (Kumar et al., arXiv 2202.10054).
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import nn

from lowland.common.data.images import UNKNOWN, Rows
from lowland.common.evaluation.embedding import Features, embed
from lowland.common.experiment import Experiment
from lowland.common.features.graph import smoothed_features
from lowland.common.features.heads import logistic_head, propagated_head
from lowland.common.models.backbone import Backbone
from lowland.common.utils.console import note
from lowland.common.utils.distributed import DistributedContext


@dataclass(frozen=True)
class Embedded:
    """The features of a run's images."""

    features: Features
    pool: Rows
    classes: int

    @cached_property
    def smoothed(self) -> Features:
        """The pool's features, smoothed over their neighbor graph. That takes no label, so all folds share it."""
        order = self.pool.argsort()
        return Features(self.pool[order], smoothed_features(self.features[self.pool], self.classes)[order])


def rows_to_embed(experiment: Experiment) -> Rows:
    model, split = experiment.settings.model, experiment.split
    if model.frozen:
        return split.rows if experiment.settings.steps else np.concatenate([experiment.head_pool, split.scored])
    if not experiment.fits_head:
        return split.labeled[:0]
    return experiment.head_pool if model.fit_head == "propagate" else split.labeled


def embed_images(
    experiment: Experiment, backbone: Backbone, distributed: DistributedContext, resuming: bool = False
) -> Embedded | None:
    """Embeds all images of a frozen model, and otherwise those that the head is still to be fitted to, if any."""
    settings, rows = experiment.settings, rows_to_embed(experiment)
    if not len(rows) or (resuming and not settings.model.frozen):
        return None
    sample = experiment.head_pool
    if len(sample) < len(experiment.split.pool) and settings.model.fit_head == "propagate":
        note(f"Fitting the head to a sample of {len(sample):,} of the training images, with all that have a label.")
    features = embed(backbone, experiment.table, rows, int(settings.workers), distributed)
    return Embedded(features, sample, len(experiment.table.classes))


def fit_head(experiment: Experiment, backbone: Backbone, embedded: Embedded, distributed: DistributedContext) -> None:
    """Fits the backbone's head, in place. One process does, so that all start from the same bits."""
    head = distributed.run_on_main(partial(_fitted_head, experiment, embedded))
    backbone.linear.load_state_dict(head.state_dict())


def _fitted_head(experiment: Experiment, embedded: Embedded) -> nn.Linear:
    split, features = experiment.split, embedded.features
    propagates = experiment.settings.model.fit_head == "propagate" and len(split.pool) > len(split.labeled)
    rows = experiment.head_pool if propagates else split.labeled
    labels = np.where(np.isin(rows, split.labeled), experiment.table.labels[rows], UNKNOWN)
    on_device = torch.from_numpy(labels).to(features.values.device)
    if propagates:
        return propagated_head(features[rows], embedded.smoothed[rows], on_device, embedded.classes)
    return logistic_head(features[rows], on_device, embedded.classes)
