"""A model's loss on fixed images, around its present weights."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from lowland.common.data.images import Rows
from lowland.common.data.preprocessing import Preprocessing
from lowland.common.data.table import ImageTable
from lowland.common.engine.network import Network, ParallelConfig
from lowland.common.engine.passes import Pass
from lowland.common.evaluation.outputs import EvalLoader, Inputs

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
    def of(cls, model: nn.Module, table: ImageTable, preprocessing: Preprocessing, rows: Rows) -> Self:
        return cls.of_inputs(model, table, EvalLoader(table.images, preprocessing), rows)

    @classmethod
    def of_inputs(cls, model: nn.Module, table: ImageTable, inputs: Inputs, rows: Rows) -> Self:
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
        return float(
            self.loss(self.forward.at(perturbation), self.labels) - self.loss(self.forward.constant, self.labels)
        )

    def image_gradients(self, pulls: Callable[[Tensor, Tensor], Tensor]) -> Iterator[Tensor]:
        """Each image's Jacobian times each row of `pulls` of its probabilities and label, one after the other."""
        weights = list(self.network.weights.values())
        for image, label in zip(self.images, self.labels, strict=True):
            with torch.enable_grad():
                logits = self.model(image[None])[0]
            for pull in pulls(logits.detach().softmax(0), label):
                pieces = torch.autograd.grad(logits, weights, pull, retain_graph=True, materialize_grads=True)
                yield self.network.flatten(pieces)
