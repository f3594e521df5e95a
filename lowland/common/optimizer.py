"""The one place where a network's weights change."""

import math
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from lowland.common.network import Network, norm
from lowland.common.settings import Around, Decay, Settings
from lowland.common.stateful import Stateful


class OptimizerSettings(Settings):
    decays_kernels_only: ClassVar[bool] = True

    name: Literal["sgd", "adam", "adamw"] = "sgd"
    """`sgd` (with Nesterov momentum), `adam` or `adamw`."""
    lr: Annotated[PositiveFloat, Around(3)] = 0.03
    """The peak learning rate."""
    weight_decay: Annotated[NonNegativeFloat, Around(3)] = 5e-4
    """On kernels only: biases and normalization layers are left alone."""
    momentum: Decay = 0.9
    """SGD's momentum, or Adam's β1."""
    schedule: Literal["constant", "cosine", "fixmatch"] = "fixmatch"
    """`constant`, `cosine` (down to 0) or `fixmatch` (cos(7πk / 16K) at step k of K)."""
    warmup: NonNegativeInt = 0
    """Steps over which the rate rises linearly to its schedule."""
    clip: PositiveFloat | None = None
    """The largest gradient norm."""

    def rate(self, step: int, steps: int) -> float:
        """The learning rate of step `step`, counted from 0, out of `steps`."""
        angle = math.pi * step / steps
        factor = {"constant": 1.0, "cosine": (1 + math.cos(angle)) / 2, "fixmatch": math.cos(7 * angle / 16)}
        return self.lr * factor[self.schedule] * min(1, (step + 1) / (self.warmup + 1))


class Optimizer(Stateful):
    """Descends a gradient, and skips the update on the device when the loss or a gradient is not finite."""

    def __init__(self, network: Network, settings: OptimizerSettings, steps: int) -> None:
        self.network = network
        self.settings = settings
        self.steps = steps
        self._torch = _fused_optimizer(list(network.weights.values()), settings)

    def descend(self, gradient: Tensor, loss: Tensor, step: int) -> Tensor:
        """Takes one step, and returns the gradient's norm before clipping."""
        length = norm(gradient)
        if self.settings.clip:
            gradient *= (self.settings.clip / length).clamp(max=1)
        for weight, piece in zip(self.network.weights.values(), self.network.unflatten(gradient), strict=True):
            weight.grad = piece
        for group in self._torch.param_groups:
            group["lr"] = self.settings.rate(step, self.steps)
        # Fused optimizers read this flag on the device, which is how GradScaler talks to them.
        self._torch.found_inf = self.network.loss_scale.end_step(loss.detach()).float()  # type: ignore[attr-defined]
        self._torch.step()
        self._torch.zero_grad()
        self.network.pool_statistics()
        return length

    def holders(self) -> dict[str, Any]:
        return {"weights": self.network.model, "optimizer": self._torch, "loss_scale": self.network.loss_scale}


def _fused_optimizer(weights: list[torch.nn.Parameter], settings: OptimizerSettings) -> torch.optim.Optimizer:
    exempt_rank = 1 if settings.decays_kernels_only else -1
    groups = [
        {"params": [w for w in weights if w.ndim > exempt_rank], "weight_decay": settings.weight_decay},
        {"params": [w for w in weights if w.ndim <= exempt_rank], "weight_decay": 0.0},
    ]
    if settings.name != "sgd":
        adam = torch.optim.Adam if settings.name == "adam" else torch.optim.AdamW
        return adam(groups, settings.lr, betas=(settings.momentum, 0.999), fused=True)
    sgd = torch.optim.SGD(groups, settings.lr, momentum=settings.momentum, nesterov=settings.momentum > 0, fused=True)
    for weight in weights:
        # Fused SGD would leave these uninitialized if its first step were skipped.
        sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return sgd
