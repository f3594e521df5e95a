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
from lowland.common.rules import Surface, total
from lowland.common.run_settings import RunSettings
from lowland.common.stateful import Memory, Stateful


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
        self.memories = {"regularizer": Memory(network.device)}

    def __call__(self, batch: Batch, step: int) -> None:
        if self.refiner:
            draft = self.refiner.draft(batch, seed_for(self.settings.seed, "refiner", step))
            batch = self.refiner.relabel(draft)
        gradient, loss, goal = self.gradient(batch, step)
        self.meter.add("optimizer/gradient_norm", self.optimizer.descend(gradient, loss, step))
        if self.refiner:
            self.refiner.learn(draft, goal.pseudo_labels, self.network, self.meter, step)
        if self.average:
            self.average.update(step)
        if goal.pseudo_labels:
            self.watch.observe(goal.pseudo_labels, batch.unlabeled_rows, self.meter)

    def gradient(self, batch: Batch, step: int) -> tuple[Tensor, Tensor, Goal]:
        """∇L(θ + ε) + β ∇S(θ), and that loss. Memory never holds the activations of more than two passes."""
        objective, rule, regularizer = self.method.objective, self.method.rule, self.method.regularizer
        seed = seed_for(self.settings.seed, "step", step)
        clean, probe = self._passes(batch, seed)

        # The penalty comes first, so that the pseudo-labels can reuse its clean pass.
        terms = {}
        if regularizer:
            inconsistency, perturbed_side = regularizer.penalty(probe, self.memories["regularizer"])
            terms["iam"] = regularizer.beta * inconsistency
            self.meter.add("inconsistency/S", inconsistency)
        elif isinstance(rule, WorstOffset) and self.settings.logs_after(step + 1):
            with torch.no_grad():
                self.meter.add("inconsistency/S", probe.inconsistency(rule))

        goal = objective.goal(batch, clean)
        same_images = len(goal.views) == len(clean.views) and all(map(is_, goal.views, clean.views))
        surface = Surface(clean if same_images else Pass(self.network, goal.views, seed_for(seed, "loss")), goal.terms)
        if regularizer and (rule or surface.forward is not probe.clean):
            gradient = self.network.gradient(terms["iam"])
            gradient += rule.gradient(surface, probe) if rule else surface.gradient()
        else:
            gradient = rule.gradient(surface, probe) if rule else surface.gradient(plus=terms.get("iam", 0))
        if regularizer:
            gradient.add_(perturbed_side, alpha=regularizer.beta)

        terms |= surface.seen
        loss = total(terms).detach()
        for name, term in (terms | {"total": loss}).items():
            self.meter.add(f"loss/{name}", term)
        return gradient, loss, goal

    def _passes(self, batch: Batch, seed: int) -> tuple[Pass, Probe]:
        """The pass over the labeled images and weak views, and a probe of it or of a sample of its images."""
        network, search, views = self.network, self.method.search, batch.labeled + batch.weak
        in_fp32 = search is not None and search.needs_fp32(network.size, self.settings.model.pretrained)
        if search is None or search.subsample == 1:
            clean = probed = Pass(network, views, seed_for(seed, "clean"), in_fp32=in_fp32)
        else:
            clean = Pass(network, views, seed_for(seed, "clean"))
            sample = [view[:: search.subsample] for view in views]
            probed = Pass(network, sample, seed_for(seed, "sample"), update_statistics=False, in_fp32=in_fp32)
        return clean, Probe(probed, seed_for(seed, "probe"))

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
        } | self.memories
