"""Builds the step and the batches that a trainer's settings ask for."""

from typing import cast

import numpy as np
import torch

from lowland.common.data.batches import Batches
from lowland.common.hardware import Precision
from lowland.common.models import build_model
from lowland.common.network import Network
from lowland.common.pseudo_label_watch import PseudoLabelWatch
from lowland.common.randomness import seed_for, seeded
from lowland.common.step import Step
from lowland.common.trainer import Trainer


def assemble(trainer: Trainer, device: torch.device) -> tuple[Step, Batches]:
    settings, catalog = trainer.settings.resolved(device), trainer.catalog
    with seeded(seed_for(settings.seed, "model")):
        model, preprocessing = build_model(
            settings.model, len(catalog.classes), catalog.channels, settings.data.image_size
        )
    network = Network(model.to(device), cast(Precision, settings.precision), bool(settings.compile))
    counts = np.bincount(catalog.labels[trainer.split.labeled])
    watch = PseudoLabelWatch(torch.from_numpy(catalog.labels).to(device), catalog.classes, counts.max() / counts.sum())
    return Step(settings, trainer.method, network, watch), trainer.batches(preprocessing)
