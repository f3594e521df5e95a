"""Builds the step and the batches that a trainer's settings ask for."""

from typing import cast

import numpy as np
import torch
from torch import nn

from lowland.common.context import Counts
from lowland.common.data.batches import Batches
from lowland.common.engine.compilation import worth_compiling
from lowland.common.engine.network import Network, ParallelConfig
from lowland.common.engine.optimizer import TorchOptimizer
from lowland.common.methods.rules.sam import Sam
from lowland.common.methods.sft import Refiner
from lowland.common.models.heads import find_head
from lowland.common.objective import SelfSupervised
from lowland.common.training.initial_model import initial_model
from lowland.common.training.monitors.pseudo_labels import PseudoLabelMonitor
from lowland.common.training.step import Step
from lowland.common.training.trainer import Trainer
from lowland.common.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.common.utils.hardware import Precision
from lowland.common.utils.randomness import seed_for, seeded


def build_step(
    trainer: Trainer, device: torch.device, distributed: DistributedContext = SINGLE_PROCESS, resuming: bool = False
) -> tuple[Step, Batches]:
    settings, method, catalog, split = trainer.settings.resolved(device), trainer.method, trainer.catalog, trainer.split
    # A checkpoint has all the weights, so the run that this one started from may be gone.
    wanted = settings.model.model_copy(update={"start_from": None}) if resuming else settings.model
    model, preprocessing = initial_model(trainer, wanted)
    head, objective = "", method.objective
    if objective.needs_features or isinstance(objective, SelfSupervised):
        head = find_head(model, preprocessing.shape, f"method={settings.method}", isinstance(objective, SelfSupervised))
    if trainer.fits_head:
        head = find_head(model, preprocessing.shape, "model.fit_head", with_bias=True)
    if isinstance(objective, SelfSupervised):
        with seeded(seed_for(settings.seed, "projector")):
            model.set_submodule(head, objective.projector(model.get_parameter(f"{head}.weight").shape[1]))
    model.to(device)

    batches = trainer.batches(preprocessing, distributed)
    parallel = ParallelConfig(
        distributed,
        micro_batches=settings.micro_batches(distributed.world_size, min(sampler.size for sampler in batches.labeled)),
        local=settings.perturbation == "local",
        sync_batchnorm=bool(settings.sync_batchnorm) and distributed.world_size > 1,
    )
    if settings.compile == "auto":
        images = settings.steps * batches.images_per_step // distributed.world_size
        breaks_graph = parallel.sync_batchnorm and not settings.model.freeze_batchnorm
        worth_it = not breaks_graph and worth_compiling(model, preprocessing.shape, images, device)
        settings = settings.model_copy(update={"compile": worth_it})

    def network(model: nn.Module, head: str) -> Network:
        return Network(model, cast(Precision, settings.precision), bool(settings.compile), parallel, head)

    refiner = None
    if sft := method.refiner:
        sam = method.rule if isinstance(method.rule, Sam) else Sam()
        of_refiner = wanted.named(sft.model)
        own, _ = initial_model(trainer, of_refiner, "refiner", preprocessing.channels)
        own_head = find_head(own, preprocessing.shape, "model.fit_head", with_bias=True) if of_refiner.fit_head else ""
        optimizer = TorchOptimizer(network(own.to(device), own_head), settings.optimizer, settings.steps)
        refiner = Refiner(sft, sam.rho if sft.rho is None else sft.rho, optimizer, list(trainer.groups(split.labeled)))

    by_class = np.bincount(catalog.labels[split.labeled])
    hidden_labels = torch.from_numpy(catalog.labels).to(device)
    monitor = PseudoLabelMonitor(hidden_labels, catalog.classes, by_class.max() / by_class.sum())
    counts = Counts(len(catalog.classes), len(split.labeled), len(split.unlabeled), len(catalog.labels))
    return Step(settings, method, counts, network(model, head), refiner, monitor), batches
