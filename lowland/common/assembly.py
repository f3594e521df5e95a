"""Builds the step and the batches that a trainer's settings ask for."""

from typing import cast

import numpy as np
import torch
from torch import nn

from lowland.common.compilation import Compiled, repays
from lowland.common.data.batches import Batches
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.hardware import Precision
from lowland.common.models import ModelSettings, build_model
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
    spread = Spread(
        team,
        micro_batches=settings.micro_batches(team.size),
        local=settings.perturbation == "local",
        sync_batchnorm=bool(settings.sync_batchnorm) and team.size > 1,
    )

    def build(purpose: str, model: ModelSettings, channels: int) -> tuple[nn.Module, Preprocessing]:
        with seeded(seed_for(settings.seed, purpose)):
            built, wants = build_model(model, len(catalog.classes), channels, settings.data.image_size)
        return built.to(device), wants

    model, preprocessing = build("model", settings.model, catalog.channels)
    batches = trainer.batches(preprocessing, team)
    if settings.compile == "auto":
        shape = preprocessing.channels, preprocessing.size, preprocessing.size
        images = settings.steps * batches.images_per_step // team.size
        breaks_graph = spread.sync_batchnorm and not settings.model.freeze_batchnorm
        settings = settings.model_copy(update={"compile": not breaks_graph and repays(model, shape, images, device)})

    def network(model: nn.Module) -> Network:
        holds_two_passes = method.regularizer is not None and method.regularizer.subsample == 1
        compiled = Compiled(model, thrifty=holds_two_passes) if settings.compile else None
        return Network(model, cast(Precision, settings.precision), compiled, spread)

    refiner = None
    if sft := method.refiner:
        sam = method.rule if isinstance(method.rule, Sam) else Sam()
        own = settings.model.named(sft.model)
        optimizer = Optimizer(
            network(build("refiner", own, preprocessing.channels)[0]), settings.optimizer, settings.steps
        )
        domains = list(trainer.groups(trainer.split.labeled))
        refiner = Refiner(sft, sam.rho if sft.rho is None else sft.rho, optimizer, domains)

    counts = np.bincount(catalog.labels[trainer.split.labeled])
    watch = PseudoLabelWatch(torch.from_numpy(catalog.labels).to(device), catalog.classes, counts.max() / counts.sum())
    return Step(settings, method, network(model), refiner, watch), batches
