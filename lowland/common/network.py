"""Runs a model at its weights, or at an offset from them, without ever writing to them.

Gradients and offsets are flat vectors over all trainable weights, so that a rule reads like its formula.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.func import functional_call

from lowland.common.hardware import Precision
from lowland.common.loss_scale import LossScale
from lowland.common.randomness import seeded

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def norm(vector: Tensor) -> Tensor:
    # On a CPU, `Tensor.norm` adds in one run and loses three digits over millions of weights; `sum` does not.
    return vector.square().sum().sqrt()


def unit(vector: Tensor) -> Tensor:
    """The vector at length 1, or zero if it has no direction."""
    length = norm(vector)
    return torch.where(length > 0, vector / length, 0)


class Network:
    """A model, with the precision that it runs at."""

    def __init__(self, model: nn.Module, precision: Precision = "fp32", compiled: bool = False) -> None:
        self.model = model
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if not self.weights:
            raise ValueError("The model has no trainable weights.")
        first = next(iter(self.weights.values()))
        self.device = first.device
        self.dtype = torch.promote_types(first.dtype, torch.float32)
        self.size = sum(weight.numel() for weight in self.weights.values())
        self.autocast = AUTOCAST.get(precision)
        self.loss_scale = LossScale(dynamic=precision == "fp16").to(self.device)
        self._call = torch.compile(self._functional, dynamic=False) if compiled else self._functional

    def run(self, images: Tensor, offset: Tensor | None, update_statistics: bool) -> Tensor:
        """Logits at the weights plus `offset`, in at least fp32."""
        tensors = {} if update_statistics else {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        if offset is not None:
            weights: list[Tensor] = list(self.weights.values())
            moved = torch._foreach_add(weights, self.unflatten(offset.to(weights[0].dtype)))
            tensors.update(zip(self.weights, moved, strict=True))
        # A block for each pass, because autocast caches the weights that it has cast.
        with torch.autocast(self.device.type, self.autocast) if self.autocast else nullcontext():
            return at_least_fp32(self._call(tensors, images))

    def gradient(self, loss: Tensor) -> Tensor:
        """The flat gradient of `loss`. It leaves every `.grad` alone."""
        pieces = torch.autograd.grad(loss * self.loss_scale.scale, list(self.weights.values()), materialize_grads=True)
        flat = torch.empty(self.size, dtype=self.dtype, device=self.device)
        torch._foreach_copy_(self.unflatten(flat), pieces)
        return self.loss_scale.unscale(flat)

    def noise(self, seed: int) -> Tensor:
        """A standard normal vector over the weights."""
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.randn(self.size, generator=generator, dtype=self.dtype, device=self.device)

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        """Views of `vector`, laid out in memory as the weights are, which the fused kernels need."""
        pieces = vector.split([weight.numel() for weight in self.weights.values()])
        return [piece.as_strided(w.shape, w.stride()) for piece, w in zip(pieces, self.weights.values(), strict=True)]

    def _functional(self, tensors: dict[str, Tensor], images: Tensor) -> Tensor:
        return functional_call(self.model, tensors, images)


class Pass:
    """A network on fixed images. However often it runs, it sees the same rows and the same dropout masks.

    Only its first unperturbed run updates BatchNorm's statistics.
    """

    def __init__(self, network: Network, views: Sequence[Tensor], seed: int, update_statistics: bool = True) -> None:
        self.network = network
        self.views = views
        self.seed = seed
        self._statistics_due = update_statistics

    def at(self, offset: Tensor | None) -> Tensor:
        """A fresh run at the weights plus `offset`. The rows of all views are in one batch."""
        update_statistics = self._statistics_due and offset is None
        self._statistics_due &= not update_statistics
        with seeded(self.seed, self.network.device):
            return self.network.run(torch.cat(list(self.views)), offset, update_statistics)

    @cached_property
    def logits(self) -> Tensor:
        """The unperturbed logits with their graph, which all terms of the step's final loss share."""
        return self.at(None)

    @cached_property
    def constant(self) -> Tensor:
        """The unperturbed logits with no graph. They cost nothing after `logits`."""
        if "logits" in vars(self):
            return self.logits.detach()
        with torch.no_grad():
            return self.at(None)
