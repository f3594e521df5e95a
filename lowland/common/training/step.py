"""One training step, for every trainer and every combination of parts."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowland.common.context import Context, Counts, Memory, Shifts
from lowland.common.data.batches import Batch
from lowland.common.engine.average import Average, ModelEma
from lowland.common.engine.network import ForwardOptions, Network
from lowland.common.methods.closure import CleanPass, LossClosure, total
from lowland.common.methods.kinds import Averaging, Refiner, Regularizer, Relabeler, Rule
from lowland.common.objective import AuxiliaryLoss, LogitAdjustment, Objective, PseudoLabels
from lowland.common.part import Method, kind_of
from lowland.common.run_settings import RunSettings
from lowland.common.training.monitors.pseudo_labels import PseudoLabelMonitor
from lowland.common.training.parts import PartRunner
from lowland.common.utils.meter import Meter
from lowland.common.utils.randomness import seed_for
from lowland.common.utils.stateful import Stateful

Contexts = dict[str, Context]


class Gradients(NamedTuple):
    model: Tensor
    modules: dict[str, Tensor]
    """By the name of the part that owns each."""
    loss: Tensor
    pseudo_labels: PseudoLabels | None
    restarts_optimizer: bool


class Step(Stateful):
    """Holds all that training changes. It reads nothing back from the device."""

    def __init__(
        self,
        settings: RunSettings,
        method: Method,
        counts: Counts,
        network: Network,
        refiner: Relabeler | None,
        monitor: PseudoLabelMonitor,
    ) -> None:
        self.settings = settings
        self.method = method
        self.counts = counts
        self.network = network
        self.refiner = refiner
        self.monitor = monitor
        self.meter = Meter(network.device)
        self.parts = {
            name: PartRunner(name, part, network, settings, counts, self.meter) for name, part in method.parts.items()
        }
        self.modules = {name: part.optimizer for name, part in self.parts.items() if part.optimizer}
        self.optimizer = (method.one(Rule) or Rule()).optimizer(network, settings, self.memory_of("rule"))
        self.average: Average | None = None
        if averaging := method.one(Averaging):
            self.average = averaging.start(network.model)
        elif settings.ema:
            self.average = ModelEma(network.model, settings.ema)
        if self.average and "ema" in method.other_weights:
            ema = self.average.model
            network.other_weights["ema"] = {name: ema.get_parameter(name).detach() for name in network.weights}
        self.initial_weights = None
        if "initial" in method.other_weights:
            self.initial_weights = network.other_weights["initial"] = Memory(network.device)

    def __call__(self, batch: Batch, step: int) -> None:
        contexts = self.schedule(step)
        if self.refiner:
            (of_refiner,) = (contexts[name] for name in self.method.of(Refiner))
            refined = self.refiner.relabel(batch, of_refiner)
            batch = refined.relabeled
        gradients = self.gradient(batch, contexts)
        self.update(gradients, step)
        if self.refiner:
            self.refiner.learn(refined, gradients.pseudo_labels, of_refiner)
        if self.average:
            self.average.update(step)
        if gradients.pseudo_labels:
            self.monitor.observe(gradients.pseudo_labels, batch.unlabeled_rows, self.meter)

    def schedule(self, step: int) -> Contexts:
        if self.initial_weights == {}:  # not before now, since the head may have been fitted
            self.initial_weights.update({name: w.detach().clone() for name, w in self.network.weights.items()})
        return {name: part.context(step) for name, part in self.parts.items()}

    def gradient(self, batch: Batch, contexts: Contexts) -> Gradients:
        """∇L(θ + ε) + β ∇S(θ), where L is the sum of the losses, the rule picks ε, and S is the penalty."""
        method, batch = self.method, self._smoothed(batch)
        ((main, objective),) = method.of(Objective).items()
        clean = self._clean_pass(objective, batch, contexts[main].step)

        # The penalty comes first, so that the pseudo-labels can reuse its run of the clean pass.
        penalties = {name: part.penalty(clean, contexts[name]) for name, part in method.of(Regularizer).items()}
        shifts = Shifts()
        for name, adjustment in method.of(LogitAdjustment).items():
            shifts = shifts.plus(adjustment.shifts(batch, clean, contexts[name]))
        goals = {
            name: self.parts[name].goal(batch, clean, contexts[name]._replace(shifts=shifts))
            for name in (main, *method.of(AuxiliaryLoss))
        }

        modules = {name: optimizer.network for name, optimizer in self.modules.items()}
        closure = LossClosure(clean, goals, self.settings.batch_size, modules, penalties)
        rules = (partial(rule.gradient, context=contexts[name]) for name, rule in method.of(Rule).items())
        gradient, terms = closure.whole_gradient(next(rules, None))

        loss = total(terms).detach()
        for name, term in (terms | {"total": loss}).items():
            self.meter.add(f"loss/{name}", term)
        pseudo_labels = next(filter(None, (goal.pseudo_labels for goal in goals.values())), None)
        restarts = any(goal.restarts_optimizer for goal in goals.values())
        return Gradients(gradient, closure.module_gradients, loss, pseudo_labels, restarts)

    def update(self, gradients: Gradients, step: int) -> None:
        if gradients.restarts_optimizer:
            for optimizer in (self.optimizer, *self.modules.values()):
                optimizer.restart()
        self.meter.add("optimizer/gradient_norm", self.optimizer.step(gradients.model, gradients.loss, step))
        # A module sees the whole batch in every process, so its gradients are averaged, and not added up.
        distributed = self.network.parallel.distributed
        for name, optimizer in self.modules.items():
            mean = distributed.all_reduce(gradients.modules[name]) / distributed.world_size
            optimizer.step(optimizer.network.loss_scale.unscale(mean), gradients.loss, step)

    @property
    def networks(self) -> list[Network]:
        """Those that classify images."""
        return [self.network, self.refiner.optimizer.network] if self.refiner else [self.network]

    def memory_of(self, kind: str) -> Memory:
        memories = (runner.memory for runner in self.parts.values() if kind_of(runner.part) == kind)
        return next(memories, Memory(self.network.device))

    def diverged(self) -> bool:
        """Whether any loss so far was not finite. This does read the device."""
        networks = [*self.networks, *(optimizer.network for optimizer in self.modules.values())]
        return any(network.loss_scale.diverged for network in networks)

    def holders(self) -> dict[str, Any]:
        refiner = self.refiner and self.refiner.optimizer
        own = {"model": self.optimizer, "average": self.average, "refiner": refiner, "meter": self.meter}
        of_parts = {key: holder for part in self.parts.values() for key, holder in part.holders().items()}
        return own | {"initial": self.initial_weights} | of_parts

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A memory that a checkpoint of 0.1.0 has no key for is empty.
        super().load_state_dict({part.memory_key: {} for part in self.parts.values()} | state)

    def _clean_pass(self, objective: Objective, batch: Batch, step: int) -> CleanPass:
        asked = [part.clean_options(self.network) for part in self.method.parts.values()]
        options = ForwardOptions(any(each.in_fp32 for each in asked), any(each.recompute_activations for each in asked))
        seed = seed_for(self.settings.seed, "step", step)
        return CleanPass(self.network, objective.clean_views(batch), seed, options, objective.predictions)

    def _smoothed(self, batch: Batch) -> Batch:
        if not (smoothing := self.settings.label_smoothing):
            return batch
        labels, classes = batch.labels, self.counts.classes
        if labels.ndim == 1:
            labels = (labels[:, None] == torch.arange(classes, device=labels.device)).to(self.network.dtype)
        return batch._replace(labels=(1 - smoothing) * labels + smoothing / classes)
