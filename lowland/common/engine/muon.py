"""Muon (Jordan et al., 2024): a hidden kernel follows its momentum, made orthogonal. Adam trains the other weights."""

import math
from typing import Any

import torch
from torch import Tensor

from lowland.common.engine.network import Network
from lowland.common.engine.optimizer import (
    Optimizer,
    OptimizerSettings,
    ParameterGroup,
    Stability,
    TorchOptimizer,
    lr_factors,
    parameter_groups,
)
from lowland.common.utils import hardware

NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)]
NEWTON_SCHULZ_STEPS = 3  # they are a tenth of a small network's arithmetic, so no more than the supervised record takes
ADAM_LR_FACTOR, ADAM_BETA1 = 0.1, 0.9


def build_optimizer(
    network: Network, settings: OptimizerSettings, steps: int, groups: list[ParameterGroup] | None = None
) -> Optimizer:
    """Returns the optimizer that `settings` names."""
    groups = groups or parameter_groups(network, settings, lr_factors(network, settings))
    return (Muon if settings.name == "muon" else TorchOptimizer)(network, settings, steps, groups)


class Muon(Optimizer):
    """Hands timm's orthogonalized momentum to plain SGD, whose fused update can be skipped and captured."""

    def __init__(self, network: Network, settings: OptimizerSettings, steps: int, groups: list[ParameterGroup]) -> None:
        super().__init__(network, settings, steps)
        head = set(network.model.get_submodule(network.head).parameters()) if network.head else set()
        # A transformer's class token and position embedding have one row.
        hidden = {w for w in network.weights.values() if w.ndim > 1 and len(w) > 1 and w not in head}
        self._is_hidden = [weight in hidden for weight in network.weights.values()]
        self._momentum = _Momentum(network)

        of_sgd, of_adam = [], []
        for group in groups:
            if kernels := [weight for weight in group.weights if weight in hidden]:
                of_sgd.append(group._replace(weights=kernels))
            if others := [weight for weight in group.weights if weight not in hidden]:
                of_adam.append(ParameterGroup(others, group.lr_factor * ADAM_LR_FACTOR, 0.0, group.waits))
        self._inner = {
            name: TorchOptimizer(network, settings.model_copy(update={"name": name, "momentum": beta}), steps, own)
            for name, beta, own in (("sgd", 0.0, of_sgd), ("adam", ADAM_BETA1, of_adam))
            if own
        }

    def scheduled_lr(self, step: int) -> Tensor:
        for inner in self._inner.values():
            inner.scheduled_lr(step)  # which also says whether the trunk trains yet
        return super().scheduled_lr(step)

    def holders(self) -> dict[str, Any]:
        inner = {name: optimizer.holders()["optimizer"] for name, optimizer in self._inner.items()}
        return super().holders() | inner | {"momentum": self._momentum}

    def restart(self) -> None:
        self._momentum.mean.zero_()
        for inner in self._inner.values():
            inner.restart()

    def stability(self, step: int) -> Stability:
        raise NotImplementedError("Muon's step does not grow with the gradient, so it has no such threshold.")

    def _update(self, gradient: Tensor, lr: Tensor, skip: Tensor) -> None:
        mean, beta = self._momentum.mean, self.settings.momentum
        mean.copy_(torch.where(skip, mean, gradient.lerp(mean, beta)))
        direction = gradient.lerp(mean, beta) if self.settings.nesterov else mean.clone()
        for piece, is_hidden in zip(self.network.unflatten(direction), self._is_hidden, strict=True):
            if is_hidden:
                self._orthogonalize(piece)
        for name, inner in self._inner.items():
            inner._update(direction if name == "sgd" else gradient, lr, skip)

    def _orthogonalize(self, kernel: Tensor) -> None:
        """Moves a kernel's singular values towards 1, in place. It is read as a matrix with a row for each output."""
        from timm.optim.muon import zeropower_via_newtonschulz  # timm takes seconds to import

        inputs_last = kernel.movedim(1, -1)  # as it is stored, so that flattening copies nothing
        matrix = inputs_last.flatten(1)
        dtype = hardware.HALVES["bf16"] if self.network.precision == "bf16" else kernel.dtype
        orthogonal = zeropower_via_newtonschulz(matrix, NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ, dtype=dtype)
        outputs, inputs = matrix.shape
        inputs_last.copy_(orthogonal.reshape(inputs_last.shape))
        if outputs > inputs:
            kernel.mul_(math.sqrt(outputs / inputs))


class _Momentum(torch.nn.Module):
    """The running mean of the flat gradient."""

    mean: Tensor

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(network.size, dtype=network.dtype, device=network.device))
