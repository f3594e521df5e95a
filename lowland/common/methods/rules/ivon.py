"""The improved variational online Newton method (Shen et al., arXiv 2402.17641).

ε is Gaussian, with variance σ² = 1 / (λ (h + d)) for the weight decay d. With ĝ the gradient at the draw and ĥ = ĝ ε /
σ², h becomes β2 h + (1 - β2) ĥ + (1 - β2)² (h - ĥ)² / (2 (h + d)). The step is lr (h₀ + d) (m + d θ) / (h + d), where m
is the debiased running mean of ĝ and h₀ is `hessian`. So it starts like SGD without the tenfold gain of momentum 0.9.

The paper's λ is the number of labeled images. With few labels the noise would then be as large as the weights, so ours
is at least ten times the number of weights.
"""

from typing import Annotated, Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor

from lowland.common.context import Context, Counts, Memory
from lowland.common.engine.network import Network
from lowland.common.engine.optimizer import Optimizer, OptimizerSettings, Stability
from lowland.common.methods.closure import LossClosure
from lowland.common.methods.kinds import Rule
from lowland.common.part import Method
from lowland.common.run_settings import RunSettings
from lowland.common.settings import Around, Decay
from lowland.utils.settings import Role

LEAST_RATE = 0.3


class Ivon(Rule):
    """Trains a Gaussian over the weights, whose precision is a running estimate of the Hessian's diagonal."""

    static = True

    hessian: Annotated[PositiveFloat, Around(3)] = 1.0
    """The first value of the Hessian's estimate h."""
    sample_size: Annotated[Literal["auto"] | PositiveFloat | None, Role.SETTLED] = "auto"
    """The effective sample size λ. A larger λ means less noise. `null` is the number of labeled images. `auto` is at
    least ten times the number of trained weights, so that the first noise has a norm of at most 0.3."""
    rate: Annotated[Literal["auto"] | PositiveFloat | None, Role.SETTLED] = "auto"
    """The peak learning rate. `null` is `optimizer.lr`, and `auto` raises one that is meant for Adam to 0.3."""
    beta2: Decay = 0.99999
    """The momentum of h. The gradient's momentum is `optimizer.momentum`."""

    def objection(self, method: Method, settings: RunSettings) -> str | None:
        if settings.perturbation == "local":
            return "ivon learns from one draw for the whole batch. Set perturbation=shared."
        if settings.optimizer.layer_decay < 1:
            return "ivon finds a rate for each weight by itself. Set optimizer.layer_decay=1."
        if settings.optimizer.head_only:
            return "ivon finds a rate for each weight by itself. Set optimizer.head_only=0."
        return None

    def gradient(self, closure: LossClosure, context: Context) -> Tensor:
        deviation = self.noise_variance(context.counts, context.memory).sqrt()
        noise = closure.forward.noise(context.seed_for())
        gradient = closure.gradient(deviation * noise)
        context.memory["estimate"] = gradient * noise / deviation
        return gradient

    def optimizer(self, network: Network, settings: RunSettings, memory: Memory) -> Optimizer:
        own = settings.optimizer
        lr = max(own.lr, 0 if own.name == "sgd" else LEAST_RATE) if self.rate == "auto" else self.rate or own.lr
        return IvonOptimizer(network, own, settings.steps, self, memory, lr / own.lr)

    def noise_variance(self, counts: Counts, memory: Memory) -> Tensor:
        size = max(counts.labeled, 10 * len(memory["precision"])) if self.sample_size == "auto" else self.sample_size
        return 1 / ((size or counts.labeled) * memory["precision"])


class IvonOptimizer(Optimizer):
    def __init__(
        self, network: Network, settings: OptimizerSettings, steps: int, rule: Ivon, memory: Memory, lr_factor: float
    ) -> None:
        super().__init__(network, settings, steps)
        self.rule = rule
        self.lr_factor = lr_factor
        self.memory = memory
        self.decay = network.flatten(torch.full_like(w, settings.decay_of(w)) for w in network.weights.values())
        memory["precision"] = rule.hessian + self.decay  # the paper's h + δ
        self.restart()

    def restart(self) -> None:
        self.memory.update(momentum=torch.zeros_like(self.decay), mass=self.decay.new_zeros(()))

    def stability(self, step: int) -> Stability:
        beta = self.settings.momentum
        return Stability(self.lr_factor * self.lr_at(step) * (1 - beta) / (1 + beta), self._preconditioner())

    @torch.no_grad()
    def _update(self, gradient: Tensor, lr: Tensor, skip: Tensor) -> None:
        memory, network, beta1 = self.memory, self.network, self.settings.momentum
        change = (1 - self.rule.beta2) * (memory.pop("estimate") + self.decay - memory["precision"])
        moved = {
            "precision": memory["precision"] + change + change.square() / (2 * memory["precision"]),
            "momentum": beta1 * memory["momentum"] + (1 - beta1) * gradient,
            "mass": beta1 * memory["mass"] + (1 - beta1),
        }
        memory.update({name: torch.where(skip, memory[name], value) for name, value in moved.items()})
        weights: list[Tensor] = list(network.weights.values())
        pull = memory["momentum"] / memory["mass"] + self.decay * network.flatten(weights)
        change = torch.where(skip, 0, self.lr_factor * lr * pull / self._preconditioner())
        torch._foreach_sub_(weights, network.unflatten(change))

    def _preconditioner(self) -> Tensor:
        """Relative to its start, so that the learning rate means the same for every `hessian`."""
        return self.memory["precision"] / (self.rule.hessian + self.decay)
