"""Embeds a run's images, and fits its head to their features or makes it from the classes' names.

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
from lowland.common.features.heads import logistic_head, propagated_head, text_head, validated_head
from lowland.common.models.backbone import Backbone
from lowland.common.utils.console import note
from lowland.common.utils.distributed import DistributedContext

MANY_LABELS = 1000  # with fewer, the floor is a small part of the probe's penalty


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
    settings, split = experiment.settings, experiment.split
    if settings.model.frozen and settings.steps:
        return split.rows
    uses_images = experiment.fits_head and (settings.model.fit_head != "text" or experiment.cross_validates)
    fitted_to = experiment.head_pool if uses_images else split.labeled[:0]
    return np.concatenate([fitted_to, split.scored]) if settings.model.frozen else fitted_to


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


def fit_head(
    experiment: Experiment, backbone: Backbone, embedded: Embedded | None, distributed: DistributedContext
) -> None:
    """Fits the backbone's head, in place. One process does, so that all start from the same bits."""
    if backbone.settings.fit_head == "text":
        head = distributed.run_on_main(partial(head_of_names, backbone, experiment.table.classes))
    else:
        assert embedded is not None
        head = distributed.run_on_main(partial(_fitted_head, experiment, embedded))
    backbone.linear.load_state_dict(head.state_dict())


def head_of_names(backbone: Backbone, classes: list[str]) -> nn.Linear:
    assert backbone.encode_texts is not None
    names = [name.replace("_", " ") for name in classes]
    texts = [template.replace("{}", name) for name in names for template in backbone.settings.templates]
    features = backbone.encode_texts(texts).unflatten(0, (len(names), -1))
    return text_head(features, length=float(np.linalg.norm(backbone.probe())))


def _fitted_head(experiment: Experiment, embedded: Embedded) -> nn.Linear:
    split, features = experiment.split, embedded.features
    propagates = experiment.settings.model.fit_head == "propagate" and len(split.pool) > len(split.labeled)
    rows = experiment.head_pool if propagates else split.labeled
    labels = np.where(np.isin(rows, split.labeled), experiment.table.labels[rows], UNKNOWN)
    on_device = torch.from_numpy(labels).to(features.values.device)
    if propagates:
        return propagated_head(features[rows], embedded.smoothed[rows], on_device, embedded.classes)
    if experiment.settings.model.frozen and len(split.val) and len(rows) >= MANY_LABELS:
        val_labels = torch.from_numpy(experiment.table.labels[split.val])
        return validated_head(features[rows], on_device, embedded.classes, features[split.val], val_labels)
    return logistic_head(features[rows], on_device, embedded.classes)
