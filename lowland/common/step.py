"""One training step, for every trainer and every combination of parts."""

from operator import is_
from typing import Any

import torch
from torch import Tensor

from lowland.common.average import Average
from lowland.common.data.batches import Batch
from lowland.common.inconsistency import Probe, WorstOffset
from lowland.common.meter import Meter
from lowland.common.method import Method
from lowland.common.network import Network
from lowland.common.objective import Goal
from lowland.common.optimizer import Optimizer
from lowland.common.passes import Pass
from lowland.common.pseudo_label_watch import PseudoLabelWatch
from lowland.common.randomness import seed_for
from lowland.common.refiner import Refiner
from lowland.common.rules import Surface
from lowland.common.run_settings import RunSettings
from lowland.common.stateful import Stateful


class Step(Stateful):
    """Holds all that training changes. It reads nothing back from the device."""

    def __init__(
        self, settings: RunSettings, method: Method, network: Network, refiner: Refiner | None, watch: PseudoLabelWatch
    ) -> None:
        self.settings = settings
        self.method = method
        self.network = network
        self.refiner = refiner
        self.watch = watch
        self.optimizer = Optimizer(network, settings.optimizer, settings.steps)
        self.average = Average(network.model, settings.ema) if settings.ema else None
        self.meter = Meter(network.device)

    def __call__(self, batch: Batch, step: int) -> None:
        if self.refiner:
            draft = self.refiner.draft(batch, seed_for(self.settings.seed, "refiner", step))
            batch = self.refiner.relabel(draft)
        loss, goal = self.loss(batch, step)
        self.meter.add("optimizer/gradient_norm", self.optimizer.descend(loss, step))
        if self.refiner:
            self.refiner.optimizer.descend(self.refiner.loss(draft, goal.pseudo_labels, self.network, self.meter), step)
        if self.average:
            self.average.update(step)
        if goal.pseudo_labels:
            self.watch.observe(goal.pseudo_labels, batch.unlabeled_rows, self.meter)

    def loss(self, batch: Batch, step: int) -> tuple[Tensor, Goal]:
        """L(θ + ε) + β S(θ), whose gradient the step follows."""
        objective, rule, regularizer = self.method.objective, self.method.rule, self.method.regularizer
        seed = seed_for(self.settings.seed, "step", step)
        # The gradient of S is the difference of two nearly equal gradients, which bf16 blurs. And a pretrained
        # network can overflow fp16 under the probe's noise.
        clean = Pass(self.network, batch.labeled + batch.weak, seed_for(seed, "clean"), in_fp32=self.method.probes)
        probe = Probe(clean, seed_for(seed, "probe"))

        # The penalty comes first, so that the pseudo-labels can reuse its clean pass.
        terms = {}
        if regularizer:
            inconsistency = probe.inconsistency(regularizer)
            terms["iam"] = regularizer.beta * inconsistency
            self.meter.add("inconsistency/S", inconsistency)
        elif isinstance(rule, WorstOffset) and self.settings.logs_after(step + 1):
            with torch.no_grad():
                self.meter.add("inconsistency/S", probe.inconsistency(rule))

        goal = objective.goal(batch, clean)
        same_images = len(goal.views) == len(clean.views) and all(map(is_, goal.views, clean.views))
        surface = Surface(clean if same_images else Pass(self.network, goal.views, seed_for(seed, "loss")), goal.terms)
        terms |= surface.at(rule.offset(surface, probe) if rule else None)

        total = torch.stack(list(terms.values())).sum()
        for name, term in (terms | {"total": total}).items():
            self.meter.add(f"loss/{name}", term)
        return total, goal

    def diverged(self) -> bool:
        """Whether any loss so far was not finite. This does read the device."""
        networks = [self.network, self.refiner.optimizer.network] if self.refiner else [self.network]
        return any(network.loss_scale.diverged for network in networks)

    def holders(self) -> dict[str, Any]:
        return {
            "model": self.optimizer,
            "average": self.average and self.average.model,
            "refiner": self.refiner and self.refiner.optimizer,
            "meter": self.meter,
        }
