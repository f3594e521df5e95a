"""Embeds the images that a run needs the features of."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lowland.common.data.images import Rows
from lowland.common.data.table import other_in
from lowland.common.evaluation.embedding import Features, embed
from lowland.common.experiment import Experiment
from lowland.common.features.graph import smoothed_features
from lowland.common.models.backbone import Backbone
from lowland.common.utils.console import note
from lowland.common.utils.distributed import DistributedContext


@dataclass(frozen=True)
class Embedded:
    """The features of a run's images."""

    features: Features
    pool: Rows
    classes: int
    """Not counting `other`."""
    blocks: list[slice]
    """Each backbone's features."""

    @cached_property
    def scales(self) -> Tensor:
        """For each feature, the factor that gives every backbone the same spread over the pool."""
        own = self.features[self.pool]
        spreads = [own[:, block].var(0, correction=0).sum().sqrt().clamp(min=1e-6) for block in self.blocks]
        widths = [block.stop - block.start for block in self.blocks]
        return torch.cat([(spreads[0] / each).expand(width) for each, width in zip(spreads, widths, strict=True)])

    @cached_property
    def smoothed(self) -> Features:
        """The pool's features, smoothed over their neighbor graph. That takes no label, so all folds share it."""
        order = self.pool.argsort()
        points = smoothed_features(self.features[self.pool] * self.scales, self.classes)
        return Features(self.pool[order], points[order])


def rows_to_embed(experiment: Experiment) -> Rows:
    settings, split = experiment.settings, experiment.split
    if settings.model.frozen and settings.steps:
        return np.concatenate([split.rows, experiment.table.compared])
    uses_images = experiment.fits_head and (settings.model.fit_head != "text" or experiment.cross_validates)
    fitted_to = experiment.head_pool if uses_images else split.labeled[:0]
    return np.concatenate([fitted_to, split.scored, experiment.table.compared]) if settings.model.frozen else fitted_to


def embed_images(
    experiment: Experiment, backbone: Backbone, distributed: DistributedContext, resuming: bool = False
) -> Embedded | None:
    """Embeds the images that the head is still to be fitted to. For a frozen model, it embeds the scored ones too."""
    settings, rows = experiment.settings, rows_to_embed(experiment)
    if not len(rows) or (resuming and not settings.model.frozen):
        return None
    sample = experiment.head_pool
    if len(sample) < len(experiment.split.pool) and settings.model.head_uses_pool:
        note(f"Fitting the head to a sample of {len(sample):,} of the training images, with all that have a label.")
    features = embed(backbone, experiment.table, rows, int(settings.workers), distributed)
    classes = experiment.table.classes
    return Embedded(features, sample, len(classes) - (other_in(classes) is not None), backbone.blocks)
