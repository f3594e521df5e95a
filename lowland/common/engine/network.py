"""Runs a model at its weights, or at a perturbation from them, without ever writing to them.

Gradients and perturbations are flat vectors over all trainable weights, so that a rule reads like its formula.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowland.common.engine.compilation import Compiled
from lowland.common.engine.recomputation import copies, recomputing_with, substituted
from lowland.common.engine.synced_batchnorm import SyncedBatchNorm
from lowland.models.layers import FEATURES, capturing, evaluating
from lowland.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.utils.hardware import Precision, at_least_fp32, autocast
from lowland.utils.messages import InputError

FP16_SCALE = 2.0**16
GROWTH_INTERVAL = 2000
Outputs = list[Tensor]
"""The logits, and then the output of each layer that was asked for, in at least fp32."""


class LossScale(nn.Module):
    """Scales every backward pass of a step without reading the device, which `torch.amp.GradScaler` cannot."""

    scale: Tensor
    calm_steps: Tensor
    overflowed: Tensor
    diverged: Tensor

    def __init__(self, dynamic: bool) -> None:
        super().__init__()
        self.ceiling = 2.0**24 if dynamic else 1.0
        self.register_buffer("scale", torch.tensor(FP16_SCALE if dynamic else 1.0))
        self.register_buffer("calm_steps", torch.tensor(0))
        self.register_buffer("overflowed", torch.tensor(False))
        self.register_buffer("diverged", torch.tensor(False), persistent=False)

    def unscale(self, gradient: Tensor) -> Tensor:
        """The true gradient. After an fp16 overflow it is zero, so that it spoils no perturbed pass."""
        finite = self._note(gradient)
        return torch.where(finite, gradient / self.scale, 0) if self.ceiling > 1 else gradient

    def mark(self, gradient: Tensor) -> Tensor:
        """Makes a gradient's sum over the processes NaN if this one has overflowed, so that all skip the step."""
        gradient[:1].masked_fill_(self.overflowed, torch.nan)
        return gradient

    def check(self, gradient: Tensor) -> Tensor:
        """Notes an overflow in a gradient that has its true size already, and under fp16 then returns zeros."""
        finite = self._note(gradient)
        return torch.where(finite, gradient, 0) if self.ceiling > 1 else gradient

    def end_step(self, loss: Tensor) -> Tensor:
        """Adapts the scale, and returns whether the step's update must be skipped."""
        bad_loss = ~loss.isfinite()
        skip = self.overflowed | bad_loss
        # An overflow is the scale's fault only while there is a scale left to lower.
        self.diverged |= bad_loss | (self.overflowed & (self.scale <= 1))
        self.calm_steps.add_(1).masked_fill_(skip, 0)
        grown = torch.where(self.calm_steps % GROWTH_INTERVAL == 0, self.scale * 2, self.scale)
        torch.clamp(torch.where(skip, self.scale / 2, grown), 1, self.ceiling, out=self.scale)
        self.overflowed.zero_()
        return skip

    def _note(self, gradient: Tensor) -> Tensor:
        finite = gradient.sum().isfinite()
        self.overflowed |= ~finite
        return finite


def norm(vector: Tensor) -> Tensor:
    # On a CPU, `Tensor.norm` adds in one run and loses three digits over millions of weights; `sum` does not.
    return vector.square().sum(-1).sqrt()


def unit(vector: Tensor) -> Tensor:
    """The vector, or each row of a matrix, at length 1. It is zero where there is no direction."""
    length = norm(vector)[..., None]
    return vector * torch.where(length > 0, 1 / length, 0)


def orthogonal(vector: Tensor, other: Tensor) -> Tensor:
    """The part of `vector` that is at right angles to `other`."""
    direction = unit(other)
    return vector - (vector * direction).sum() * direction


@dataclass(frozen=True)
class ParallelConfig:
    """How a batch is cut up, and what its pieces share."""

    distributed: DistributedContext = SINGLE_PROCESS
    micro_batches: int = 1
    """How many pieces each process cuts its images into."""
    local: bool = False
    """Whether each piece has a perturbation of its own."""
    sync_batchnorm: bool = False

    @property
    def pieces(self) -> int:
        return self.distributed.world_size * self.micro_batches


class ForwardOptions(NamedTuple):
    """How a pass runs."""

    in_fp32: bool = False
    """Whether it runs in fp32, whatever the network's precision."""
    recompute_activations: bool = False
    """Whether a compiled, unperturbed run keeps half the activations, for a slower backward pass."""
    layers: tuple[str, ...] = ()
    """The modules whose outputs follow the logits. FEATURES is the head's input."""
    weights: str = "current"
    """`current`, or a name in `Network.other_weights`."""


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
        image_shape: tuple[int, ...] = (),
        pretrained: bool = False,
    ) -> None:
        """`head` names the model's last layer, where its features are needed or another has taken its place."""
        self.head = head
        self.image_shape = image_shape
        self.pretrained = pretrained
        self.model = model
        self.parallel = parallel or ParallelConfig()
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if not self.weights:
            raise ValueError("The model has no trainable weights.")
        self.other_weights: dict[str, Mapping[str, Tensor]] = {}
        """Sets of trainable weights that can stand in for the model's own."""
        first = next(iter(self.weights.values()))
        self.device = first.device
        self.dtype = torch.promote_types(first.dtype, torch.float32)
        self.size = sum(weight.numel() for weight in self.weights.values())
        self.precision = precision
        training = [module for module in model.modules() if module.training]
        self.keeps_statistics = any(getattr(module, "track_running_stats", False) for module in training)
        self.normalizes_batches = any(hasattr(module, "track_running_stats") for module in training)
        self.loss_scale = LossScale(dynamic=precision == "fp16").to(self.device)
        self._compiled = Compiled(model) if compiled else None

    @property
    def features(self) -> int:
        """The width of the head's input."""
        return self.shape_of(FEATURES)[0]

    def shape_of(self, layer: str) -> torch.Size:
        """Returns the shape of the layer's output for one image."""
        images = torch.zeros(2, *self.image_shape, dtype=self.dtype, device=self.device)
        with evaluating([self.model]), capturing(self.model, [layer], self.head, len(images)) as outputs:
            self.model(images)
        return outputs[layer].shape[1:]

    def run(
        self, images: Tensor, perturbation: Tensor | None, update_statistics: bool, options: ForwardOptions
    ) -> Outputs:
        """Runs the model at its weights plus `perturbation`."""
        weights = partial(self._substitutes, options.weights, perturbation)
        tensors = weights() | ({} if update_statistics else copies(dict(self.model.named_buffers())))
        batchnorm = SyncedBatchNorm(self.parallel.distributed) if self.parallel.sync_batchnorm else nullcontext()
        with (
            # A block for each pass, because autocast caches the weights that it has cast.
            autocast(self.device, "fp32" if options.in_fp32 else self.precision),
            batchnorm,
            recomputing_with(self.model, weights, batchnorm),
            capturing(self.model, options.layers, self.head, len(images)) as outputs,
        ):
            if self._compiled:
                recompute = options.recompute_activations and perturbation is None
                logits = self._compiled.run(tensors, images, recompute, options.layers)
            else:
                with substituted(self.model, tensors):
                    logits = self.model(images)
        return [at_least_fp32(output) for output in (logits, *(outputs[layer] for layer in options.layers))]

    def weight_at(self, name: str, perturbation: Tensor | None) -> Tensor:
        weight = self.model.get_parameter(name)
        if perturbation is None or name not in self.weights:
            return weight
        return weight + self.unflatten(perturbation)[list(self.weights).index(name)]

    def gradient(self, loss: Tensor, all_reduce: bool = True) -> Tensor:
        """Returns the flat gradient of `loss`, or this process's share of it. It leaves every `.grad` alone."""
        pieces = torch.autograd.grad(self._share_of(loss), list(self.weights.values()), materialize_grads=True)
        share = self.loss_scale.unscale(self.flatten(pieces))
        return self.all_reduce(share) if all_reduce else share

    def all_reduce(self, share: Tensor) -> Tensor:
        """Adds up the processes' shares of a gradient, in place."""
        if not self.parallel.distributed.launched:
            return share
        return self.loss_scale.check(self.parallel.distributed.all_reduce(self.loss_scale.mark(share)))

    def input_gradient(self, loss: Tensor, images: Sequence[Tensor]) -> list[Tensor]:
        pieces = torch.autograd.grad(self._share_of(loss), images, materialize_grads=True)
        return [self.loss_scale.unscale(piece) for piece in pieces]

    def average_statistics(self) -> None:
        """Averages BatchNorm's running statistics, where each process has updated them from its own images."""
        distributed = self.parallel.distributed
        buffers = [buffer for buffer in self.model.buffers() if buffer.is_floating_point()]
        if distributed.world_size > 1 and buffers and not self.parallel.sync_batchnorm:
            everyones = distributed.all_gather(torch.cat([buffer.flatten() for buffer in buffers]))
            mean = everyones[0] + (everyones - everyones[0]).mean(0)  # exact for frozen statistics and constants
            pieces = mean.split([buffer.numel() for buffer in buffers])
            torch._foreach_copy_(buffers, [p.view_as(b) for p, b in zip(pieces, buffers, strict=True)])

    @torch.no_grad()
    def flatten(self, pieces: Iterable[Tensor]) -> Tensor:
        """Joins a tensor for each weight into one vector."""
        flat = torch.empty(self.size, dtype=self.dtype, device=self.device)
        torch._foreach_copy_(self.unflatten(flat), list(pieces))
        return flat

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        """Views of `vector`, laid out in memory as the weights are, which the fused kernels need."""
        pieces = vector.split([weight.numel() for weight in self.weights.values()])
        return [piece.as_strided(w.shape, w.stride()) for piece, w in zip(pieces, self.weights.values(), strict=True)]

    def _share_of(self, loss: Tensor) -> Tensor:
        """Scales the loss and divides it among the processes, each of which holds all of it.

        A pass undoes the division for its images. So the gradients add up, also for a term that reads the weights.
        """
        scaled, processes = loss * self.loss_scale.scale, self.parallel.distributed.world_size
        return scaled / processes if processes > 1 else scaled

    def _substitutes(self, name: str, perturbation: Tensor | None) -> dict[str, Tensor]:
        """Returns the weights that take the place of the model's own in a pass, if any do."""
        if name != "current" and name not in self.other_weights:
            raise InputError(f"A part runs the weights {name!r}, and must declare them in needs_weights.")
        weights = self.other_weights.get(name, self.weights)
        if perturbation is None:
            return {} if weights is self.weights else dict(weights)
        own = list(weights.values())
        moved = torch._foreach_add(own, self.unflatten(perturbation.to(own[0].dtype)))
        return dict(zip(weights, map(_with_strides_of, own, moved), strict=True))


def _with_strides_of(weight: Tensor, moved: Tensor) -> Tensor:
    """Restores the strides of an axis of length 1. They decide the layer's layout, and with it any dropout mask."""
    return moved if moved.stride() == weight.stride() else moved.as_strided(weight.shape, weight.stride())
