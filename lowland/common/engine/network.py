"""Runs a model at its weights, or at a perturbation from them, without ever writing to them.

Gradients and perturbations are flat vectors over all trainable weights, so that a rule reads like its formula.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from lowland.common.engine.compilation import Compiled
from lowland.common.engine.loss_scale import LossScale
from lowland.common.engine.synced_batchnorm import SyncedBatchNorm
from lowland.common.models.heads import passing_features
from lowland.common.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.common.utils.hardware import Precision

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def norm(vector: Tensor) -> Tensor:
    # On a CPU, `Tensor.norm` adds in one run and loses three digits over millions of weights; `sum` does not.
    return vector.square().sum(-1).sqrt()


def unit(vector: Tensor) -> Tensor:
    """The vector, or each row of a matrix, at length 1. It is zero where there is no direction."""
    length = norm(vector)[..., None]
    return vector * torch.where(length > 0, 1 / length, 0)


@dataclass(frozen=True)
class ParallelConfig:
    """How a batch is cut up, and what its pieces share."""

    distributed: DistributedContext = SINGLE_PROCESS
    micro_batches: int = 1
    """In each process."""
    local: bool = False
    """Whether each piece has a perturbation of its own."""
    sync_batchnorm: bool = False

    @property
    def pieces(self) -> int:
        return self.distributed.world_size * self.micro_batches


class ForwardOptions(NamedTuple):
    """How a pass runs."""

    in_fp32: bool = False
    """Whatever the network's precision."""
    features: bool = False
    """Whether each row of logits goes on with the features that the head took in."""
    recompute_activations: bool = False
    """Whether a compiled, unperturbed run keeps half the activations, for a slower backward pass."""


DEFAULT_OPTIONS = ForwardOptions()


class Network:
    """A model, with the precision that it runs at."""

    def __init__(
        self,
        model: nn.Module,
        precision: Precision = "fp32",
        compiled: bool = False,
        parallel: ParallelConfig | None = None,
        head: str = "",
    ) -> None:
        """`head` names the model's last layer, where its features are needed or another has taken its place."""
        self.head = head
        self.model = model
        self.parallel = parallel or ParallelConfig()
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if not self.weights:
            raise ValueError("The model has no trainable weights.")
        first = next(iter(self.weights.values()))
        self.device = first.device
        self.dtype = torch.promote_types(first.dtype, torch.float32)
        self.size = sum(weight.numel() for weight in self.weights.values())
        self.precision = precision
        self.keeps_statistics = any(
            getattr(module, "track_running_stats", False) and module.training for module in model.modules()
        )
        self.loss_scale = LossScale(dynamic=precision == "fp16").to(self.device)
        self._compiled = Compiled(model) if compiled else None

    def run(
        self, images: Tensor, perturbation: Tensor | None, update_statistics: bool, options: ForwardOptions
    ) -> Tensor:
        """Logits at the weights plus `perturbation`, in at least fp32."""
        tensors = {} if update_statistics else {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        if perturbation is not None:
            weights: list[Tensor] = list(self.weights.values())
            moved = torch._foreach_add(weights, self.unflatten(perturbation.to(weights[0].dtype)))
            tensors.update(zip(self.weights, moved, strict=True))
        if options.features:
            tensors |= passing_features(self.model.get_submodule(self.head), tensors, self.head)
        half = None if options.in_fp32 else AUTOCAST.get(self.precision)
        with (
            # A block for each pass, because autocast caches the weights that it has cast.
            torch.autocast(self.device.type, half) if half else nullcontext(),
            SyncedBatchNorm(self.parallel.distributed) if self.parallel.sync_batchnorm else nullcontext(),
        ):
            if self._compiled:
                return at_least_fp32(
                    self._compiled.run(tensors, images, options.recompute_activations and perturbation is None)
                )
            return at_least_fp32(functional_call(self.model, tensors, images))

    def gradient(self, loss: Tensor, pooled: bool = True) -> Tensor:
        """The flat gradient of `loss`, through all processes' images if `pooled`. It leaves every `.grad` alone."""
        pieces = torch.autograd.grad(loss * self.loss_scale.scale, list(self.weights.values()), materialize_grads=True)
        flat = self.flatten(pieces)
        if pooled:
            self.parallel.distributed.all_reduce(flat)
        gradient = self.loss_scale.unscale(flat)
        if pooled and self.parallel.local:  # all must skip the step if one's perturbation overflowed
            self.loss_scale.overflowed = self.parallel.distributed.all_reduce(self.loss_scale.overflowed.int()) > 0
        return gradient

    def pool_statistics(self) -> None:
        """Averages BatchNorm's running statistics, where each process has updated them from its own images."""
        distributed, buffers = (
            self.parallel.distributed,
            [buffer for buffer in self.model.buffers() if buffer.is_floating_point()],
        )
        if distributed.world_size > 1 and buffers and not self.parallel.sync_batchnorm:
            everyones = distributed.all_gather(torch.cat([buffer.flatten() for buffer in buffers]))
            mean = everyones[0] + (everyones - everyones[0]).mean(0)  # exact for frozen statistics and constants
            pieces = mean.split([buffer.numel() for buffer in buffers])
            torch._foreach_copy_(buffers, [p.view_as(b) for p, b in zip(pieces, buffers, strict=True)])

    @torch.no_grad()
    def flatten(self, pieces: Iterable[Tensor]) -> Tensor:
        """One vector from a tensor for each weight."""
        flat = torch.empty(self.size, dtype=self.dtype, device=self.device)
        torch._foreach_copy_(self.unflatten(flat), list(pieces))
        return flat

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        """Views of `vector`, laid out in memory as the weights are, which the fused kernels need."""
        pieces = vector.split([weight.numel() for weight in self.weights.values()])
        return [piece.as_strided(w.shape, w.stride()) for piece, w in zip(pieces, self.weights.values(), strict=True)]
