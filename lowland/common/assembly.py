"""Builds the step and the batches that a trainer's settings ask for."""

import math
from typing import cast

import numpy as np
import torch

from lowland.common.data.batches import Batches
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.hardware import Precision
from lowland.common.models import build_model
from lowland.common.network import Network, Spread
from lowland.common.optimizer import Optimizer
from lowland.common.pseudo_label_watch import PseudoLabelWatch
from lowland.common.randomness import seed_for, seeded
from lowland.common.refiner import Refiner
from lowland.common.rules.sam import Sam
from lowland.common.step import Step
from lowland.common.team import ALONE, Team
from lowland.common.trainer import Trainer


def assemble(trainer: Trainer, device: torch.device, team: Team = ALONE) -> tuple[Step, Batches]:
    settings, method, catalog = trainer.settings.resolved(device), trainer.method, trainer.catalog
    share = settings.batch_size // team.size
    spread = Spread(
        team,
        micro_batches=math.ceil(share / (settings.micro_batch or share)),
        local=settings.perturbation == "local",
        sync_batchnorm=bool(settings.sync_batchnorm) and team.size > 1,
    )

    def build(purpose: str) -> tuple[Network, Preprocessing]:
        with seeded(seed_for(settings.seed, purpose)):
            model, wants = build_model(settings.model, len(catalog.classes), catalog.channels, settings.data.image_size)
        return Network(model.to(device), cast(Precision, settings.precision), bool(settings.compile), spread), wants

    network, preprocessing = build("model")
    refiner = None
    if sft := method.refiner:
        sam = method.rule if isinstance(method.rule, Sam) else Sam()
        optimizer = Optimizer(build("refiner")[0], settings.optimizer, settings.steps)
        domains = list(trainer.groups(trainer.split.labeled))
        refiner = Refiner(sft, sam.rho if sft.rho is None else sft.rho, optimizer, domains)

    counts = np.bincount(catalog.labels[trainer.split.labeled])
    watch = PseudoLabelWatch(torch.from_numpy(catalog.labels).to(device), catalog.classes, counts.max() / counts.sum())
    return Step(settings, method, network, refiner, watch), trainer.batches(preprocessing, team)
