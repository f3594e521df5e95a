"""A model's loss on fixed images, around its present weights and over a plane through them."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lowland.common.engine.network import Network, ParallelConfig
from lowland.common.engine.passes import Pass
from lowland.common.engine.recomputation import without_checkpointing
from lowland.data.images import Rows
from lowland.data.table import ImageTable
from lowland.models.scoring import Inputs

VALUES_AT_ONCE = 2**19  # of the images
Surfaces = dict[str, dict[str, NDArray[np.float64]]]
"""By kind of label and by domain, the loss on a square grid."""


class Estimate(NamedTuple):
    value: float
    stderr: float | None = None
    """From the random draws, for the images at hand. None where nothing was drawn."""

    @classmethod
    def mean_of(cls, draws: list[float]) -> Self:
        values = torch.tensor(draws, dtype=torch.float64)
        return cls(values.mean().item(), values.std().item() / math.sqrt(len(draws)))


def sample(rows: Rows, count: int, table: ImageTable) -> Rows:
    """The first of `rows` in one fixed shuffle of the table, so that runs on the same data get the same ones."""
    places = np.random.default_rng(0).permutation(len(table.labels))
    return rows[places[rows].argsort()[:count]]


@dataclass(frozen=True)
class Landscape:
    """The model must be in evaluation mode. Vectors are laid out as `Network` lays them out."""

    model: nn.Module
    images: Tensor
    labels: Tensor
    loss: nn.Module = field(default_factory=nn.CrossEntropyLoss)

    @classmethod
    def of(cls, model: nn.Module, table: ImageTable, inputs: Inputs, rows: Rows) -> Self:
        device = next(model.parameters()).device
        images = torch.cat(list(inputs.load(rows, device, workers=0)))
        return cls(model, images, torch.from_numpy(table.labels[rows]).to(device))

    @cached_property
    def network(self) -> Network:
        pieces = min(len(self.images), math.ceil(self.images.numel() / VALUES_AT_ONCE))
        return Network(self.model, parallel=ParallelConfig(micro_batches=pieces))

    @property
    def chunks(self) -> list[tuple[Tensor, Tensor]]:
        count = self.network.parallel.micro_batches
        return list(zip(self.images.tensor_split(count), self.labels.tensor_split(count), strict=True))

    @cached_property
    def forward(self) -> Pass:
        return Pass(self.network, [self.images], seed=0, update_statistics=False)

    @cached_property
    def gradient(self) -> Tensor:
        return self.forward.ascent_grad(lambda logits: self.loss(logits, self.labels))

    @property
    def weights(self) -> Tensor:
        return self.network.flatten(self.network.weights.values())

    @torch.no_grad()
    def rise(self, perturbation: Tensor) -> float:
        """How much higher the loss is at the weights plus `perturbation`."""
        perturbed = self.loss(self.forward.at(perturbation), self.labels)
        return float(perturbed - self.loss(self.forward.constant, self.labels))

    def image_gradients(self, pulls: Callable[[Tensor, Tensor], Tensor]) -> Iterator[Tensor]:
        """Each image's Jacobian times each row of `pulls` of its probabilities and label, one after the other."""
        weights = list(self.network.weights.values())
        for image, label in zip(self.images, self.labels, strict=True):
            with torch.enable_grad(), without_checkpointing():  # one image, and many backward passes
                logits = self.model(image[None])[0]
            for pull in pulls(logits.detach().softmax(0), label):
                pieces = torch.autograd.grad(logits, weights, pull, retain_graph=True, materialize_grads=True)
                yield self.network.flatten(pieces)


class Unmeasurable(Exception):
    """A measure cannot be taken. The message says why."""


@contextmanager
def measuring() -> Iterator[None]:
    """Raises `Unmeasurable` when the model turns out to lack a second derivative, or to be too large."""
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 would round small perturbations away
            yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise Unmeasurable("it does not fit in memory") from error
    except RuntimeError as error:
        raise Unmeasurable(f"torch cannot work it out for this model ({str(error).splitlines()[0]:.150})") from error


def require_memory(needed: int) -> None:
    """Refuses a measure that needs too much memory, since the system would end the process without a word."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if needed > memory / 2:
        raise Unmeasurable(f"it needs {needed / 1e9:.1f} GB, over half of this machine's {memory / 1e9:.1f} GB")


def random_plane(network: Network) -> Tensor:
    """Two directions, in which each filter is as long as the model's own (Li et al., arXiv 1712.09913)."""
    generator = torch.Generator().manual_seed(0)

    def direction(weight: Tensor) -> Tensor:
        if weight.ndim <= 1:
            return torch.zeros_like(weight)
        noise = torch.randn(weight.flatten(1).shape, generator=generator).to(weight)
        return (noise * (weight.flatten(1).norm(dim=1) / noise.norm(dim=1))[:, None]).view(weight.shape)

    return torch.stack([network.flatten(map(direction, network.weights.values())) for _ in range(2)])


@torch.no_grad()
def losses_over(landscape: Landscape, plane: Tensor, ticks: Tensor, labels: list[Tensor]) -> NDArray[np.float64]:
    """Returns the loss on a grid around the weights, shaped [labels, y, x]."""
    logits = (landscape.forward.at(x * plane[0] + y * plane[1]) for y in ticks.tolist() for x in ticks.tolist())
    losses = [[cross_entropy(each, targets).item() for targets in labels] for each in logits]
    return np.transpose(losses).reshape(len(labels), len(ticks), len(ticks))


def surface_figure(surfaces: Surfaces, ticks: Tensor, title: str) -> Figure:
    """A row for each kind of label. All panels show the rise over their own center, on one scale."""
    center = len(ticks) // 2
    rises = {
        (row, column): (kind, domain, grid - grid[center, center], grid[center, center])
        for row, (kind, by_domain) in enumerate(surfaces.items())
        for column, (domain, grid) in enumerate(by_domain.items())
    }
    every = np.stack([rise for _, _, rise, _ in rises.values()])
    levels = MaxNLocator(14).tick_values(every.min(), np.quantile(every, 0.97))
    rows, columns = (1 + last for last in max(rises))
    figure = Figure(figsize=(max(5, 2.2 * columns + 1.4), 2.4 * rows + 0.6), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False, sharex=True, sharey=True)
    for place, (kind, domain, rise, loss) in rises.items():
        filled = panels[place].contourf(ticks, ticks, rise, levels, cmap="viridis", extend="max")
        panels[place].plot(0, 0, "w+")
        panels[place].set_title(f"{domain}\nloss {loss:.2f}".strip(), size=9, parse_math=False)
        panels[place].set(aspect="equal", ylabel="" if place[1] else kind)
    figure.colorbar(filled, ax=panels, label="rise of the loss", shrink=0.85)
    figure.suptitle(title, size=10, parse_math=False)
    return figure
