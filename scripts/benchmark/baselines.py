"""Each method as one would first write it in PyTorch: fp32, the default layout and optimizers, a pass for each use."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy, kl_div

from lowland import project_labels
from lowland.common.data.batches import Batch

Update = Callable[[Batch], None]


def fixmatch(model: nn.Module) -> Update:
    """One pass over all three views, as in USB."""

    def loss(batch: Batch) -> Tensor:
        views = batch.labeled + batch.weak + batch.strong
        labeled, weak, strong = model(torch.cat(views)).split([len(view) for view in views])
        return cross_entropy(labeled, batch.labels) + _unlabeled_loss(weak.detach(), strong)

    return _sgd_with_average(model, loss)


def fixmatch_iam(model: nn.Module, rho: float = 0.1, noise: float = 3.0) -> Update:
    """The six forward passes that IAM's authors make."""
    weights = dict(model.named_parameters())
    deviation = noise / sum(weight.numel() for weight in weights.values()) ** 0.5

    def divergence(images: Tensor, clean: Tensor, offset: Sequence[Tensor]) -> Tensor:
        moved = {name: weight + delta for (name, weight), delta in zip(weights.items(), offset, strict=True)}
        perturbed = functional_call(model, moved, images).log_softmax(1)
        return kl_div(perturbed, clean, log_target=True, reduction="batchmean")

    def loss(batch: Batch) -> Tensor:
        with torch.no_grad():
            weak = model(batch.weak[0])
        total = _unlabeled_loss(weak, model(batch.strong[0])) + cross_entropy(model(batch.labeled[0]), batch.labels)
        images = torch.cat(batch.labeled + batch.weak)
        clean = model(images).log_softmax(1)
        start = [(deviation * torch.randn_like(weight)).requires_grad_() for weight in weights.values()]
        uphill = torch.autograd.grad(divergence(images, clean.detach(), start), start)
        return total + divergence(images, clean, _scaled(uphill, rho))

    return _sgd_with_average(model, loss)


def erm(model: nn.Module) -> Update:
    optimizer = torch.optim.Adam(model.parameters(), 5e-5)
    return lambda batch: _descend(optimizer, cross_entropy(model(torch.cat(batch.labeled)), batch.labels))


def sam(model: nn.Module) -> Update:
    optimizer = torch.optim.Adam(model.parameters(), 5e-5)

    def update(batch: Batch) -> None:
        images = torch.cat(batch.labeled)
        with _uphill(model, cross_entropy(model(images), batch.labels)):
            cross_entropy(model(images), batch.labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return update


def sft(model: nn.Module) -> Update:
    """The paper's steps one after the other, on projected labels and all domains."""
    refiner, step_model = deepcopy(model), sam(model)
    optimizer = torch.optim.Adam(refiner.parameters(), 5e-5)

    def sharpness(images: Tensor, soft: Tensor) -> Tensor:
        clean = model(images)
        with _uphill(model, cross_entropy(clean, soft.detach())), torch.no_grad():
            perturbed = model(images)
        return cross_entropy(perturbed, soft) - cross_entropy(clean.detach(), soft)

    def update(batch: Batch) -> None:
        images = torch.cat(batch.labeled)
        with torch.no_grad():
            targets = project_labels(refiner(images).softmax(1), batch.labels)
        step_model(batch._replace(labels=targets))
        logits = refiner(images)
        soft, pair = logits.softmax(1).chunk(len(batch.labeled)), random.sample(range(len(batch.labeled)), 2)
        first, second = (sharpness(batch.labeled[domain], soft[domain]) for domain in pair)
        _descend(optimizer, cross_entropy(logits, targets) + 0.5 * first + 0.5 * abs(first - second))

    return update


def _unlabeled_loss(weak: Tensor, strong: Tensor) -> Tensor:
    confidence, classes = weak.softmax(1).max(1)
    return (cross_entropy(strong, classes, reduction="none") * (confidence >= 0.95)).mean()


def _sgd_with_average(model: nn.Module, loss: Callable[[Batch], Tensor]) -> Update:
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, nesterov=True, weight_decay=5e-4)
    average = [weight.detach().clone() for weight in model.parameters()]

    def update(batch: Batch) -> None:
        _descend(optimizer, loss(batch))
        for mean, weight in zip(average, model.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.001)

    return update


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _scaled(pieces: Sequence[Tensor], length: float) -> list[Tensor]:
    scale = length / (torch.stack([piece.norm() for piece in pieces]).norm() + 1e-12)
    return [scale * piece for piece in pieces]


@contextmanager
def _uphill(model: nn.Module, loss: Tensor, rho: float = 0.05) -> Iterator[None]:
    weights = list(model.parameters())
    offset = _scaled(torch.autograd.grad(loss, weights), rho)
    for weight, piece in zip(weights, offset, strict=True):
        weight.data.add_(piece)
    yield
    for weight, piece in zip(weights, offset, strict=True):
        weight.data.sub_(piece)
