"""Feeds batches to the plain steps of `scripts/twins.py`, with torch's default optimizers."""

import random
from collections.abc import Callable
from copy import deepcopy

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lowland.common.data.batches import Batch
from scripts import twins

Update = Callable[[Batch], None]


def fixmatch(model: nn.Module, iam: bool = False) -> Update:
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, nesterov=True, weight_decay=5e-4)
    average = deepcopy(model)

    def update(batch: Batch) -> None:
        inputs = batch.labeled[0], batch.labels, batch.weak[0], batch.strong[0]
        if iam:
            twins.fixmatch_iam(model, optimizer, *inputs, [torch.randn_like(weight) for weight in model.parameters()])
        else:
            twins.fixmatch(model, optimizer, *inputs)
        twins.update_average(average, model, 0.999)

    return update


def remixmatch(model: nn.Module) -> Update:
    """As in `ssl/cifar10-fast`, with timm's Muon."""
    from timm.optim import Muon

    kernels, others = ([w for w in model.parameters() if (w.ndim == 4) == kind] for kind in (True, False))
    groups = [{"params": kernels, "weight_decay": 0.1}, {"params": others, "use_fallback": True}]
    optimizer = Muon(groups, 0.05, momentum=0.8, nesterov=True, ns_steps=3, fallback_lr_scale=0.1)
    average, usual = deepcopy(model), others[-1].new_full((10,), 0.1)

    def update(batch: Batch) -> None:
        order, level = torch.rand(2, len(batch.labels) + len(batch.strong[0]), device=usual.device)
        inputs = batch.labeled[0], batch.labels, batch.weak[0], batch.strong[0]
        twins.remixmatch(model, optimizer, *inputs, usual, order.argsort(), level**2 / 2)
        twins.update_average(average, model, 0.98)

    return update


def erm(model: nn.Module) -> Update:
    optimizer = _adam(model)
    return lambda batch: twins.descend(optimizer, cross_entropy(model(torch.cat(batch.labeled)), batch.labels))


def sam(model: nn.Module) -> Update:
    optimizer = _adam(model)
    return lambda batch: twins.sam(model, optimizer, torch.cat(batch.labeled), batch.labels)


def sft(model: nn.Module) -> Update:
    refiner = deepcopy(model)
    learners = model, _adam(model), refiner, _adam(refiner)

    def update(batch: Batch) -> None:
        domains = len(batch.labeled)
        twins.sft(*learners, batch.labeled, batch.labels.chunk(domains), random.sample(range(domains), 2), alpha=90)

    return update


def _adam(model: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), 5e-5)
