"""The optimizers, which are the one place where a network's weights change."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from lowland.common.engine.network import Network, norm
from lowland.common.settings import Around, Decay
from lowland.models.layers import depths
from lowland.utils import hardware
from lowland.utils.settings import Settings

BETA2 = 0.999
LrSchedule = Literal["constant", "cosine", "fixmatch", "linear", "step"]
OptimizerName = Literal["sgd", "adam", "adamw", "muon"]
DecayOn = Literal["kernels", "all", "usb"]
NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)]
NEWTON_SCHULZ_STEPS = 3  # they are a tenth of a small network's arithmetic, so no more than the supervised record takes
ADAM_LR_FACTOR, ADAM_BETA1 = 0.1, 0.9


class Stateful(ABC):
    @abstractmethod
    def holders(self) -> dict[str, Any]:
        """By name, objects with `state_dict` and `load_state_dict`, or None for one that this run lacks."""

    def state_dict(self) -> dict[str, Any]:
        return {name: holder.state_dict() for name, holder in self.holders().items() if holder is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, holder in self.holders().items():
            if holder is not None:
                holder.load_state_dict(state[name])


class OptimizerSettings(Settings):
    name: OptimizerName = "sgd"
    """`sgd`, `adam`, `adamw` or `muon`. Muon trains the hidden kernels, and leaves the other weights to Adam at a tenth
    of the rate, with no decay."""
    lr: Annotated[PositiveFloat, Around(3)] = 0.03
    """The peak learning rate."""
    weight_decay: Annotated[NonNegativeFloat, Around(3)] = 5e-4
    """The L2 penalty or, under `adamw` and `muon`, the decoupled decay."""
    decay_on: DecayOn = "kernels"
    """Whether `all` weights decay, or only `kernels`, and no bias or normalization layer. `usb` is `kernels` without a
    transformer's position embedding and class token."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each block's learning rate is this factor times that of the block after it. The head has the whole rate."""
    momentum: Decay = 0.9
    """The momentum of SGD or Muon, or Adam's β1."""
    nesterov: bool = True
    """Whether the momentum of SGD or Muon is Nesterov's."""
    schedule: LrSchedule = "fixmatch"
    """`constant`, `cosine` or `linear` (both down to 0), `fixmatch` (cos(7πk / 16K) at step k of K) or `step` (down to
    a fifth at 30, 60 and 80% of the run)."""
    warmup: NonNegativeInt = 0
    """Steps over which the rate rises linearly to its schedule."""
    head_only: NonNegativeInt = 0
    """Steps at the start in which only the head's weights change."""
    clip: PositiveFloat | None = None
    """A gradient with a larger norm is scaled down to this norm. `null` does not clip."""

    def decay_of(self, weight: Tensor) -> float:
        is_vector, is_tokens = weight.ndim <= 1, weight.ndim == 3 and len(weight) == 1  # [1, tokens, width]
        spared = {"all": False, "kernels": is_vector, "usb": is_vector or is_tokens}
        return 0.0 if spared[self.decay_on] else self.weight_decay

    def lr_at(self, step: int, steps: int) -> float:
        """The learning rate of step `step`, counted from 0, out of `steps`."""
        angle = math.pi * step / steps
        factor = {"constant": 1.0, "cosine": (1 + math.cos(angle)) / 2, "fixmatch": math.cos(7 * angle / 16)}
        factor["linear"] = 1 - step / steps
        factor["step"] = 0.2 ** sum(10 * step >= tenths * steps for tenths in (3, 6, 8))
        return self.lr * factor[self.schedule] * min(1, (step + 1) / (self.warmup + 1))


class Stability(NamedTuple):
    """Descent is stable while the top eigenvalue of the Hessian, over any `preconditioner`, is below 2 / `lr`."""

    lr: float
    """The learning rate of the plain descent that has the same edge as this one with its momentum."""
    preconditioner: Tensor | None = None


class Optimizer(Stateful):
    """Descends a gradient, and skips the update on the device when the loss or a gradient is not finite."""

    def __init__(self, network: Network, settings: OptimizerSettings, steps: int) -> None:
        self.network = network
        self.settings = settings
        self.steps = steps
        self.lr_factor_at: Callable[[int], float] = lambda step: 1.0

    def lr_at(self, step: int) -> float:
        return self.settings.lr_at(step, self.steps) * self.lr_factor_at(step)

    def scheduled_lr(self, step: int) -> Tensor:
        return torch.full((), self.lr_at(step), dtype=self.network.dtype, device=self.network.device)

    def step(self, gradient: Tensor, loss: Tensor, lr: Tensor) -> Tensor:
        """Takes one step, and returns the gradient's norm before clipping."""
        length = norm(gradient)
        if self.settings.clip:
            gradient = gradient * (self.settings.clip / length).clamp(max=1)
        self._update(gradient, lr, self.network.loss_scale.end_step(loss.detach()))
        self.network.average_statistics()
        return length

    def holders(self) -> dict[str, Any]:
        return {"weights": self.network.model, "loss_scale": self.network.loss_scale}

    @abstractmethod
    def restart(self) -> None:
        """Forgets the gradients so far, in place."""

    @abstractmethod
    def stability(self, step: int) -> Stability: ...

    @abstractmethod
    def _update(self, gradient: Tensor, lr: Tensor, skip: Tensor) -> None: ...


class ParameterGroup(NamedTuple):
    weights: list[Tensor]
    lr_factor: float
    weight_decay: float
    waits: bool = False
    """Whether it stands still in the `head_only` steps."""


def lr_factors(network: Network, settings: OptimizerSettings) -> list[float]:
    """For each trainable weight."""
    below_head = depths(network.model) if settings.layer_decay < 1 else {}
    return [settings.layer_decay ** below_head.get(name, 0) for name in network.weights]


def parameter_groups(network: Network, settings: OptimizerSettings, factors: list[float]) -> list[ParameterGroup]:
    """One for each weight decay and factor on the learning rate. Checkpoints rely on their order."""
    head = f"{network.head}." if settings.head_only and network.head else ""
    kinds = {
        weight: (factor, settings.decay_of(weight), not name.startswith(head))
        for (name, weight), factor in zip(network.weights.items(), factors, strict=True)
    }
    return [ParameterGroup([w for w in kinds if kinds[w] == kind], *kind) for kind in sorted(set(kinds.values()))]


class TorchOptimizer(Optimizer):
    def __init__(self, network: Network, settings: OptimizerSettings, steps: int, groups: list[ParameterGroup]) -> None:
        super().__init__(network, settings, steps)
        self.groups = groups
        self._torch = _fused_optimizer(self.groups, settings)
        self._trunk_trains = torch.ones((), device=network.device)  # on the device, where a CUDA graph reads it

    def scheduled_lr(self, step: int) -> Tensor:
        if self.settings.head_only:
            self._trunk_trains.fill_(step >= self.settings.head_only)
        return super().scheduled_lr(step)

    def holders(self) -> dict[str, Any]:
        return super().holders() | {"optimizer": self._torch}

    def restart(self) -> None:
        for state in self._torch.state.values():
            torch._foreach_zero_(list(state.values()))

    def stability(self, step: int) -> Stability:
        beta = self.settings.momentum
        factors = {weight: group.lr_factor for group in self.groups for weight in group.weights}
        slowing = 1 / self.network.flatten(torch.full_like(w, factors[w]) for w in self.network.weights.values())
        if self.settings.name == "sgd":
            rate = self.lr_at(step) * (1 + 2 * beta * self.settings.nesterov) / (1 + beta)
            return Stability(rate, None if self.settings.layer_decay == 1 else slowing)
        states = [self._torch.state[weight] for weight in self.network.weights.values()]
        squares = self.network.flatten(state["exp_avg_sq"] for state in states) / (1 - BETA2 ** states[0]["step"])
        preconditioner = slowing * (squares.sqrt() + self._torch.defaults["eps"])
        return Stability(self.lr_at(step) * (1 - beta) / (1 + beta), preconditioner)

    def _update(self, gradient: Tensor, lr: Tensor, skip: Tensor) -> None:
        pieces: dict[Tensor, Tensor] = dict(
            zip(self.network.weights.values(), self.network.unflatten(gradient), strict=True)
        )
        for group, ours in zip(self._torch.param_groups, self.groups, strict=True):
            for weight in ours.weights:
                weight.grad = pieces[weight]
            group["lr"] = lr if ours.lr_factor == 1 else lr * ours.lr_factor
            if ours.waits:
                group["lr"] = group["lr"] * self._trunk_trains
            # Fused kernels can always be captured, but Adam insists on the flag in a capture, and warns of it outside.
            group["capturable"] = gradient.is_cuda and torch.cuda.is_current_stream_capturing()
        # Fused optimizers read this flag on the device, which is how GradScaler talks to them.
        self._torch.found_inf = skip.float()  # type: ignore[attr-defined]
        self._torch.step()
        self._torch.zero_grad()
        for group in self._torch.param_groups:  # as they are saved
            group.update(lr=self.settings.lr, capturable=False)


def _fused_optimizer(ours: list[ParameterGroup], settings: OptimizerSettings) -> torch.optim.Optimizer:
    groups = [{"params": group.weights, "weight_decay": group.weight_decay} for group in ours]
    if settings.name != "sgd":
        adam = torch.optim.Adam if settings.name == "adam" else torch.optim.AdamW
        return adam(groups, settings.lr, betas=(settings.momentum, BETA2), fused=True)
    nesterov = settings.nesterov and settings.momentum > 0
    sgd = torch.optim.SGD(groups, settings.lr, momentum=settings.momentum, nesterov=nesterov, fused=True)
    for weight in (weight for group in ours for weight in group.weights if settings.momentum):
        # Fused SGD would leave these uninitialized if its first step were skipped.
        sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return sgd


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
