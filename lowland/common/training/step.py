"""One training step, for every trainer and every combination of parts."""

from operator import is_
from typing import Any

import torch
from torch import Tensor

from lowland.common.context import Context, Counts, Memory
from lowland.common.data.batches import Batch
from lowland.common.engine.average import Average, ModelEma
from lowland.common.engine.network import ForwardOptions, Network
from lowland.common.engine.passes import Pass
from lowland.common.methods.inconsistency import PerturbationSearch, PerturbationSettings
from lowland.common.methods.kinds import LossClosure, Rule, total
from lowland.common.methods.method import Method
from lowland.common.methods.sft import Refiner
from lowland.common.methods.swad import SwadAverage
from lowland.common.objective import Goal
from lowland.common.run_settings import RunSettings
from lowland.common.training.monitors.pseudo_labels import PseudoLabelMonitor
from lowland.common.utils.meter import Meter
from lowland.common.utils.randomness import seed_for
from lowland.common.utils.stateful import Stateful


class Step(Stateful):
    """Holds all that training changes. It reads nothing back from the device."""

    def __init__(
        self,
        settings: RunSettings,
        method: Method,
        counts: Counts,
        network: Network,
        refiner: Refiner | None,
        monitor: PseudoLabelMonitor,
    ) -> None:
        self.settings = settings
        self.method = method
        self.counts = counts
        self.network = network
        self.refiner = refiner
        self.monitor = monitor
        self.meter = Meter(network.device)
        self.memories = {kind: Memory(network.device) for kind in ("objective", "rule", "regularizer")}
        rule = method.rule or Rule()
        self.optimizer = rule.optimizer(network, settings.optimizer, settings.steps, self.memories["rule"])
        self.average: Average | None = None
        if method.averaging:
            self.average = SwadAverage(network.model, method.averaging)
        elif settings.ema:
            self.average = ModelEma(network.model, settings.ema)

    @property
    def networks(self) -> list[Network]:
        return [self.network, self.refiner.optimizer.network] if self.refiner else [self.network]

    def __call__(self, batch: Batch, step: int) -> None:
        if self.refiner:
            draft = self.refiner.draft(batch, seed_for(self.settings.seed, "refiner", step))
            batch = self.refiner.relabel(draft)
        gradient, loss, goal = self.gradient(batch, step)
        if goal.restarts_optimizer:
            self.optimizer.restart()
        self.meter.add("optimizer/gradient_norm", self.optimizer.step(gradient, loss, step))
        if self.refiner:
            self.refiner.learn(draft, goal.pseudo_labels, self.network, self.meter, step)
        if self.average:
            self.average.update(step)
        if goal.pseudo_labels:
            self.monitor.observe(goal.pseudo_labels, batch.unlabeled_rows, self.meter)

    def gradient(self, batch: Batch, step: int) -> tuple[Tensor, Tensor, Goal]:
        """∇L(θ + ε) + β ∇S(θ), and that loss. Memory never holds the activations of more than two passes."""
        objective, rule, regularizer = self.method.objective, self.method.rule, self.method.regularizer
        network, seed = self.network, seed_for(self.settings.seed, "step", step)
        context = {kind: Context(step, seed_for(seed, kind), kept, self.counts) for kind, kept in self.memories.items()}
        clean, search = self._clean_pass(objective.clean_views(batch), seed)

        # The penalty comes first, so that the pseudo-labels can reuse its clean pass.
        terms = {}
        if regularizer:
            inconsistency, perturbed_side = regularizer.penalty(search, self.memories["regularizer"])
            terms["iam"] = regularizer.beta * inconsistency
            self.meter.add("inconsistency/S", inconsistency)
        elif isinstance(rule, PerturbationSettings) and self.settings.logs_after(step + 1):
            with torch.no_grad():
                self.meter.add("inconsistency/S", search.inconsistency(rule))

        goal = objective.goal(self._smoothed(batch), clean, context["objective"])
        forward = self._loss_pass(goal, clean, seed)
        closure = LossClosure(forward, goal.terms, search, self.settings.batch_size)
        if regularizer and not rule and forward is search.clean:  # one backward pass serves both
            gradient = network.gradient(closure.loss(forward.logits) + terms["iam"])
        else:
            clean_side = network.gradient(terms["iam"]) if regularizer else None
            if rule or forward is not clean:
                clean.forget_graph()
            gradient = rule.gradient(closure, context["rule"]) if rule else closure.gradient()
            if clean_side is not None:
                gradient += clean_side
        if regularizer:
            gradient.add_(perturbed_side, alpha=regularizer.beta)
        if network.keeps_statistics and not (clean.has_run_unperturbed or forward.has_run_unperturbed):
            with torch.no_grad():  # a rule that only ever perturbs would leave BatchNorm's statistics behind
                forward.at(None)

        terms |= closure.last_terms
        loss = total(terms).detach()
        for name, term in (terms | {"total": loss}).items():
            self.meter.add(f"loss/{name}", term)
        return gradient, loss, goal

    def diverged(self) -> bool:
        """Whether any loss so far was not finite. This does read the device."""
        return any(network.loss_scale.diverged for network in self.networks)

    def holders(self) -> dict[str, Any]:
        refiner = self.refiner and self.refiner.optimizer
        own = {"model": self.optimizer, "average": self.average, "refiner": refiner, "meter": self.meter}
        return own | self.memories

    def _clean_pass(self, views: list[Tensor], seed: int) -> tuple[Pass, PerturbationSearch]:
        """With a probe of it, or of a sample of its images."""
        network, search = self.network, self.method.search
        in_fp32 = search is not None and search.needs_fp32(network.size, self.settings.model.pretrained)
        if search is None or search.subsample == 1:
            held_beside_another = self.method.regularizer is not None
            options = ForwardOptions(in_fp32, recompute_activations=held_beside_another)
            clean = probed = Pass(network, views, seed_for(seed, "clean"), options=options)
        else:
            clean = Pass(network, views, seed_for(seed, "clean"))
            sample = [view[:: search.subsample] for view in views]
            probed = Pass(
                network, sample, seed_for(seed, "sample"), update_statistics=False, options=ForwardOptions(in_fp32)
            )
        return clean, PerturbationSearch(probed, seed_for(seed, "probe"), self.method.objective.predictions)

    def _loss_pass(self, goal: Goal, clean: Pass, seed: int) -> Pass:
        features = self.method.objective.needs_features
        same_images = len(goal.views) == len(clean.views) and all(map(is_, goal.views, clean.views))
        if same_images and not features:
            return clean
        due = not (same_images and clean.has_run_unperturbed)
        return Pass(
            self.network,
            goal.views,
            seed_for(seed, "loss"),
            update_statistics=due,
            options=ForwardOptions(features=features),
        )

    def _smoothed(self, batch: Batch) -> Batch:
        if not (smoothing := self.settings.label_smoothing):
            return batch
        labels, classes = batch.labels, self.counts.classes
        if labels.ndim == 1:
            labels = (labels[:, None] == torch.arange(classes, device=labels.device)).to(self.network.dtype)
        return batch._replace(labels=(1 - smoothing) * labels + smoothing / classes)
