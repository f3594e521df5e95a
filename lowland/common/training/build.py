"""Builds the step and the batches that a trainer's settings ask for."""

from typing import cast

import numpy as np
import torch
from torch import nn

from lowland.common.context import Counts
from lowland.common.data.batches import Batches
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.sources.base import UNKNOWN
from lowland.common.data.split import with_labels
from lowland.common.data.views.device import DeviceViewLoader
from lowland.common.engine.compilation import worth_compiling
from lowland.common.engine.network import Network, ParallelConfig
from lowland.common.methods.kinds import Refiner
from lowland.common.models.backbones import whole_patches
from lowland.common.models.heads import find_head
from lowland.common.models.settings import ModelSettings
from lowland.common.training.capture import why_eager
from lowland.common.training.frozen import HEAD, FeatureViewLoader, FrozenTrunk
from lowland.common.training.initial_model import head_needed_by, initial_model
from lowland.common.training.monitors.pseudo_labels import PseudoLabelMonitor
from lowland.common.training.step import Step
from lowland.common.training.trainer import Trainer
from lowland.common.utils.console import warn
from lowland.common.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.common.utils.hardware import Precision
from lowland.common.utils.randomness import seed_for, seeded


def build_step(
    trainer: Trainer,
    device: torch.device,
    distributed: DistributedContext = SINGLE_PROCESS,
    resuming: bool = False,
    trunk: FrozenTrunk | None = None,
) -> tuple[Step, Batches]:
    """A frozen model's `trunk` is given where the caller has it already."""
    settings, method, table, split = trainer.settings.resolved(device), trainer.method, trainer.table, trainer.split
    wanted = settings.model
    if resuming and not wanted.frozen:  # a checkpoint has all the weights, so the run that it started from may be gone
        wanted = wanted.model_copy(update={"start_from": None})
    if not trunk:
        model, head, preprocessing = _model_to_train(trainer, wanted, device)
        trunk = FrozenTrunk(model, head, table, preprocessing) if wanted.frozen else None
    if trunk:
        model, head, shape = _new_head(trainer, trunk, "head"), HEAD, trunk.shape
        batches = trainer.batches_from(FeatureViewLoader(trunk, distributed))
    else:
        shape = preprocessing.shape
        batches = trainer.batches(preprocessing, distributed, gpu=device.type == "cuda")

    if settings.data.views == "auto":
        views = "device" if isinstance(batches.view_loader, DeviceViewLoader) else "workers"
        settings = settings.model_copy(update={"data": settings.data.model_copy(update={"views": views})})
    parallel = ParallelConfig(
        distributed,
        micro_batches=settings.micro_batches(distributed.world_size, min(sampler.size for sampler in batches.labeled)),
        local=settings.perturbation == "local",
        sync_batchnorm=bool(settings.sync_batchnorm) and distributed.world_size > 1,
    )
    graphed = settings.cuda_graph is not False and not why_eager(settings, method, device)
    settings = settings.model_copy(update={"cuda_graph": graphed})
    if settings.compile == "auto":
        images = settings.steps * batches.images_per_step // distributed.world_size
        breaks_graph = parallel.sync_batchnorm and not settings.model.freeze_batchnorm
        # Outside a CUDA graph, the guards of compiled code cost a GPU's host more than its kernels save.
        pays = not breaks_graph and (graphed or device.type == "cpu")
        worth_it = pays and worth_compiling(model, shape, images, device)
        settings = settings.model_copy(update={"compile": worth_it})

    def network(model: nn.Module, head: str, origin: ModelSettings) -> Network:
        precision, compiled = cast(Precision, settings.precision), bool(settings.compile)
        return Network(model, precision, compiled, parallel, head, shape, origin.pretrained)

    def refiner_network(name: str | None) -> Network:
        if trunk:
            return network(_new_head(trainer, trunk, "refiner"), HEAD, wanted)
        origin = wanted.named(name)
        own, _ = initial_model(trainer, origin, "refiner", preprocessing.channels)
        own_head = find_head(own, preprocessing.shape, "model.fit_head", with_bias=True) if origin.fit_head else ""
        return network(own.to(device), own_head, origin)

    domains, refiner = list(trainer.groups(split.labeled)), method.one(Refiner)
    relabeler = refiner.start(refiner_network, method, settings, domains) if refiner else None

    by_class = np.bincount(table.labels[split.labeled], minlength=len(table.classes))
    monitor = _monitor(trainer, device)
    sizes = len(table.classes), len(split.labeled), len(trainer.pool), len(table.labels)
    rows = torch.from_numpy(np.sort(split.labeled)).to(device)
    counts = Counts(
        *sizes,
        domains=len(domains),
        steps=settings.steps,
        by_class=tuple(by_class.tolist()),
        logs_after=settings.logs_after,
        labeled_rows=rows,
        labels=torch.from_numpy(table.labels).to(device)[rows],
        targets=tuple(index for index, name in enumerate(trainer.groups(trainer.pool)) if name in trainer.targets),
    )
    return Step(settings, method, counts, network(model, head, wanted), relabeler, monitor), batches


def trunk_of(batches: Batches) -> FrozenTrunk | None:
    return batches.view_loader.trunk if isinstance(batches.view_loader, FeatureViewLoader) else None


def _model_to_train(
    trainer: Trainer, wanted: ModelSettings, device: torch.device
) -> tuple[nn.Module, str, Preprocessing]:
    """With the name of its head, where anything needs it."""
    settings, objective, head = trainer.settings, trainer.objective, ""
    model, preprocessing = initial_model(trainer, wanted)
    if (fitting := whole_patches(model, preprocessing.size)) != settings.data.size:
        written = fitting if isinstance(fitting, int) else list(fitting)
        if fitting == preprocessing.size:
            warn(f"Using data.image_size={written}, the nearest that the model's patches fill.")
        else:
            warn(f"The model's patches leave the edge of each image out. They fill data.image_size={written}.")
    if needed_by := head_needed_by(trainer):
        with_bias = trainer.fits_head or settings.calibrate or wanted.frozen or not objective.uses_labels
        head = find_head(model, preprocessing.shape, needed_by, with_bias)
    if not objective.uses_labels:
        with seeded(seed_for(settings.seed, "projector")):
            model.set_submodule(head, objective.projector(model.get_parameter(f"{head}.weight").shape[1]))
    return model.to(device), head, preprocessing


def _monitor(trainer: Trainer, device: torch.device) -> PseudoLabelMonitor:
    table, pool = trainer.table, trainer.pool
    known = with_labels(table, pool)
    shares = [np.bincount(table.labels[rows]).max() / len(rows) for rows in (trainer.split.labeled, known) if len(rows)]
    # The labeled images in the pool say nothing of the pseudo-labels of images that never had a label.
    blind = len(known) < len(pool) and np.isin(known, trainer.split.labeled).all()
    labels = np.full_like(table.labels, UNKNOWN) if blind else table.labels
    return PseudoLabelMonitor(torch.from_numpy(labels).to(device), table.classes, max(shares))


def _new_head(trainer: Trainer, trunk: FrozenTrunk, purpose: str) -> nn.Module:
    with seeded(seed_for(trainer.settings.seed, purpose)):
        return trunk.new_head(trainer.settings.model.dropout).to(trunk.features.device)
