"""A part within a run: its memory, its module, and the context that it gets at each step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from lowland.common.context import Context, Counts, Memory
from lowland.common.data.batches import Batch
from lowland.common.data.operations import to_device
from lowland.common.engine.network import Network
from lowland.common.engine.optimizer import Optimizer, build_optimizer, parameter_groups
from lowland.common.engine.passes import Pass
from lowland.common.objective import Goal, Loss, Terms
from lowland.common.part import Method, Part, is_static
from lowland.common.run_settings import RunSettings
from lowland.models.layers import FEATURES
from lowland.utils.messages import InputError, warn_once
from lowland.utils.meter import Meter
from lowland.utils.randomness import seed_for, seeded, step_seed

NO_VIEWS = (
    "{} has no images to work on. Weak views need uses_unlabeled = True and some unlabeled images, which data.labels "
    "can make, and strong ones need needs_strong_views = True."
)


class PartRunner:
    def __init__(
        self, name: str, method: Method, network: Network, settings: RunSettings, counts: Counts, meter: Meter
    ) -> None:
        self.name = name
        self.part = part = method.parts[name]
        self.network = network
        self.settings = settings
        self.memory = Memory(network.device)
        self.counts = counts
        self._warned: set[str] = set()
        self.optimizer = None
        self._shared: dict[str, Any] = {"meter": meter, "network": network, "static": is_static(part)}
        self._shared["peak_lr"] = settings.optimizer.lr
        self._shared["objective_uses_unlabeled"] = method.objective.uses_unlabeled
        with seeded(seed_for(settings.seed, "parts", name), network.device):
            if built := part.build(network, counts):
                self.optimizer = self._optimizer(built)
                self._shared["module"] = self.optimizer.network.model

    def holders(self) -> dict[str, Any]:
        return {f"parts/{self.name}/memory": self.memory, f"parts/{self.name}/module": self.optimizer}

    def context(self, step: int, lr: Tensor) -> Context:
        seed = self.settings.seed
        return context_of(self.part, self.name, seed, step, self.counts, memory=self.memory, lr=lr, **self._shared)

    def goal(self, batch: Batch, clean: Pass, context: Context) -> Goal:
        goal = cast(Loss, self.part).goal(batch, clean, context)
        if goal.combine and not getattr(self.part, "combines_gradients", False):
            raise InputError(f"For a goal with `combine`, {self.name} must be an Objective that combines_gradients.")
        if not goal.views:
            warn_once(self._warned, "views", NO_VIEWS.format(self.name))
        return self._completed(goal, context)

    def _completed(self, goal: Goal, context: Context) -> Goal:
        if goal.apart:
            goal = replace(goal, apart=self._completed(goal.apart, context))
        if self.part.needs_features:
            goal = replace(goal, terms=partial(_with_features, goal.terms), layers=(FEATURES, *goal.layers))
        if self.optimizer:
            goal = replace(goal, terms=_repeatable(goal.terms, context))
        return goal

    def _optimizer(self, built: Any) -> Optimizer:
        match built:
            case (nn.Module() as module, float() | int() as factor) if any(
                w.requires_grad for w in module.parameters()
            ):
                if self.part.kind not in ("objective", "auxiliary"):
                    raise InputError(f"{self.name} builds a module, which only an objective or an auxiliary loss can.")
                own, settings = Network(module.to(self.network.device)), self.settings.optimizer
                groups = parameter_groups(own, settings, [factor] * len(own.weights))
                return build_optimizer(own, settings, self.settings.steps, groups)
        raise InputError(f"The build of {self.name} must return (a module with trainable weights, its lr factor).")


def context_of(
    part: Part, name: str, run_seed: int, step: int, counts: Counts, network: Network, **rest: Any
) -> Context:
    """Seeds and schedules a part for a step. The `rest` are its memory, and further attributes of the context."""
    seed = seed_for(step_seed(run_seed, "step", step), "parts", name)
    scheduled = part.schedule(step, int(seed), counts)
    if not isinstance(scheduled, tuple):
        raise InputError(f"The schedule of {name} must return a pair, as in `return {{'weight': 0.5}}, None`.")
    numbers, phase = scheduled
    scalars = {key: on_device(value, network) for key, value in numbers.items()}
    return Context(step, seed, counts=counts, scalars=scalars, phase=phase, network=network, **rest)


def on_device(value: float | Sequence[float], network: Network) -> Tensor:
    """Makes a tensor without waiting for the device. A list of whole numbers stays one, so that it can index."""
    if not np.ndim(value):
        return torch.full((), cast(float, value), dtype=network.dtype, device=network.device)
    tensor = to_device(np.asarray(value), network.device)
    return tensor.to(network.dtype) if tensor.is_floating_point() else tensor


def _with_features(terms: Callable[..., Terms], logits: Tensor, features: Tensor, *layers: Tensor) -> Terms:
    return terms(torch.cat([logits, features], dim=1), *layers)


def _repeatable(terms: Callable[..., Terms], context: Context) -> Callable[..., Terms]:
    """Returns terms whose module draws the same masks, and moves its statistics once, however often they run."""
    before = {name: buffer.clone() for name, buffer in context.module.named_buffers()}

    def repeated(*outputs: Tensor) -> Terms:
        for name, value in before.items():
            context.module.get_buffer(name).copy_(value)
        with context.seeded("terms"):
            return terms(*outputs)

    return repeated
