"""Fits a run's head to the features of its images, or makes it from the classes' names.

The head then already classifies when any fine-tuning starts (Kumar et al., arXiv 2202.10054).
"""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from lowland.common.data.images import UNKNOWN
from lowland.common.data.table import OTHER
from lowland.common.experiment import Experiment
from lowland.common.features.heads import logistic_head, propagated_head, validated_head
from lowland.common.models.backbone import Backbone
from lowland.common.runs.result import ChosenHead
from lowland.common.stages.auto_head import AutoHeadOfRun
from lowland.common.stages.embed import Embedded
from lowland.common.stages.names import head_of_names
from lowland.common.utils.console import note
from lowland.common.utils.distributed import DistributedContext

MANY_LABELS = 1000  # with fewer, the floor is a small part of the probe's penalty


def fit_head(
    experiment: Experiment, backbone: Backbone, embedded: Embedded | None, distributed: DistributedContext
) -> Experiment:
    """Fits the backbone's head, in place. One process does, so that all start from the same bits.

    Returns the experiment, with the class `other` added if the head has found images of no class.
    """
    auto = AutoHeadOfRun(experiment, backbone, embedded) if embedded and experiment.chooses_head else None

    def fitted() -> tuple[nn.Linear, ChosenHead | None]:
        if backbone.settings.fit_head == "text":
            return head_of_names(experiment, backbone), None
        assert embedded is not None
        return auto.on_all() if auto else (_fitted_head(experiment, embedded).cpu(), None)

    head, chosen = distributed.run_on_main(fitted)
    backbone.take_head(head)
    table = experiment.table
    if head.out_features > len(table.classes):
        table = replace(table, classes=[*table.classes, OTHER])
        if experiment.settings.steps:  # a run with no steps says so in its result
            note(
                "Many unlabeled images seem to be of no class, so the model gets the class `other` for similar images."
            )
    if experiment.settings.steps:
        return replace(experiment, table=table)
    return replace(experiment, table=table, head=chosen, head_without=auto.without if auto else None)


def _fitted_head(experiment: Experiment, embedded: Embedded) -> nn.Linear:
    split, features = experiment.split, embedded.features
    propagates = experiment.settings.model.fit_head == "propagate" and len(split.pool) > len(split.labeled)
    rows = experiment.head_pool if propagates else split.labeled
    labels = np.where(np.isin(rows, split.labeled), experiment.table.labels[rows], UNKNOWN)
    on_device = torch.from_numpy(labels).to(features.values.device)
    if propagates:
        return propagated_head(features[rows], embedded.smoothed[rows], on_device, len(experiment.table.classes))
    if experiment.settings.model.frozen and len(split.val) and len(rows) >= MANY_LABELS:
        val_labels = torch.from_numpy(experiment.table.labels[split.val])
        return validated_head(features[rows], on_device, len(experiment.table.classes), features[split.val], val_labels)
    return logistic_head(features[rows], on_device, len(experiment.table.classes))
