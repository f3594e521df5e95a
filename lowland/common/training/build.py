"""Builds the batches, the networks and the step that a settled experiment asks for."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import nn

from lowland.common.context import Counts
from lowland.common.data.batches import Batches
from lowland.common.data.images import UNKNOWN
from lowland.common.data.samplers import FullBatchSampler, InfiniteSampler, oversample
from lowland.common.data.split import with_labels
from lowland.common.data.views.loader import ViewLoader
from lowland.common.engine.network import Network, ParallelConfig
from lowland.common.evaluation.scores import largest_class
from lowland.common.experiment import Experiment
from lowland.common.methods.kinds import Refiner
from lowland.common.training.flops import CountedStep
from lowland.common.training.monitors.pseudo_labels import PseudoLabelMonitor
from lowland.common.utils.distributed import DistributedContext
from lowland.common.utils.hardware import Precision
from lowland.common.utils.randomness import seed_for


def labeled_samplers(experiment: Experiment) -> list[InfiniteSampler]:
    """Returns a sampler for each source domain."""
    settings, samplers = experiment.settings, list[InfiniteSampler]()
    for name, rows in experiment.by_domain(experiment.split.labeled).items():
        seed = seed_for(settings.seed, "labeled", name)
        if settings.data.balanced:
            rows = oversample(rows, experiment.table.labels)
        if experiment.method.declaring("takes_all_labeled"):
            samplers.append(FullBatchSampler(rows, seed))
        else:
            samplers.append(InfiniteSampler(rows, settings.batch_size, seed))
    return samplers


def unlabeled_samplers(experiment: Experiment) -> list[InfiniteSampler]:
    """Returns a sampler for each domain of the unlabeled images, or none where the method does not use them."""
    settings = experiment.settings
    domains = experiment.by_domain(experiment.unlabeled) if experiment.loads_unlabeled else {}
    size = settings.batch_size * settings.data.unlabeled_ratio
    return [InfiniteSampler(rows, size, seed_for(settings.seed, "unlabeled", name)) for name, rows in domains.items()]


def batches_of(experiment: Experiment, loader: ViewLoader) -> Batches:
    strong, twice = (bool(experiment.method.declaring(need)) for need in ("needs_strong_views", "needs_second_views"))
    samplers = labeled_samplers(experiment), unlabeled_samplers(experiment)
    batches = Batches(loader, *samplers, strong, twice, experiment.settings.data.strong_labeled)
    if experiment.settings.data.augment is not None:
        batches[0]  # a pipeline that cannot work says so before anything is written
    return batches


def network_of(
    experiment: Experiment,
    model: nn.Module,
    head: str,
    shape: tuple[int, int, int],
    pretrained: bool,
    distributed: DistributedContext,
) -> Network:
    settings, processes = experiment.settings, distributed.world_size
    parallel = ParallelConfig(
        distributed,
        micro_batches=settings.micro_batches(processes, min(each.size for each in labeled_samplers(experiment))),
        local=settings.perturbation == "local",
        sync_batchnorm=bool(settings.sync_batchnorm) and processes > 1,
    )
    precision = cast(Precision, settings.precision)
    return Network(model, precision, bool(settings.compile), parallel, head, shape, pretrained)


def step_of(experiment: Experiment, network: Network, refiner_network: Callable[[str | None], Network]) -> CountedStep:
    settings, method = experiment.settings, experiment.method
    table, labeled = experiment.table, experiment.split.labeled
    domains, refiner = list(experiment.by_domain(labeled)), method.one(Refiner)
    relabeler = refiner.start(refiner_network, method, settings, domains) if refiner else None
    rows, unlabeled_domains = np.sort(labeled), experiment.by_domain(experiment.unlabeled)
    counts = Counts(
        classes=len(table.classes),
        labeled=len(labeled),
        unlabeled=len(experiment.unlabeled),
        rows=len(table.labels),
        domains=len(domains),
        steps=settings.steps,
        by_class=tuple(np.bincount(table.labels[labeled], minlength=len(table.classes)).tolist()),
        logs_after=settings.logs_after,
        labeled_rows=torch.from_numpy(rows).to(network.device),
        labels=torch.from_numpy(table.labels[rows]).to(network.device),
        targets=tuple(index for index, name in enumerate(unlabeled_domains) if name in experiment.targets),
        taught=None if table.taught is None else torch.tensor(table.taught, device=network.device),
    )
    return CountedStep(settings, method, counts, network, relabeler, _monitor(experiment, network.device))


def _monitor(experiment: Experiment, device: torch.device) -> PseudoLabelMonitor:
    table, labeled, unlabeled = experiment.table, experiment.split.labeled, experiment.unlabeled
    known = with_labels(table, unlabeled)
    held_out = (with_labels(table, rows) for rows in (experiment.split.val, experiment.split.test))
    shares = [largest_class(table.labels[rows]) for rows in (labeled, known, *held_out) if len(rows)]
    # The labeled images in the pool say nothing of the pseudo-labels of images that never had a label.
    blind = len(known) < len(unlabeled) and np.isin(known, labeled).all()
    labels = np.full_like(table.labels, UNKNOWN) if blind else table.labels
    return PseudoLabelMonitor(torch.from_numpy(labels).to(device), table.classes, max(shares))
