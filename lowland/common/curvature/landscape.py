"""A model's loss on fixed images, around its present weights, and what can keep it from being measured."""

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
from torch import Tensor, nn

from lowland.common.data.images import Rows
from lowland.common.data.table import ImageTable
from lowland.common.engine.network import Network, ParallelConfig
from lowland.common.engine.passes import Pass
from lowland.common.engine.recomputation import without_checkpointing
from lowland.common.evaluation.outputs import Inputs

VALUES_AT_ONCE = 2**19  # of the images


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
