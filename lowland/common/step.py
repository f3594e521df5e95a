"""One training step, for every task and every combination of parts."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lowland.common.context import Context, Counts, Memory, Shifts
from lowland.common.data.batches import Batch
from lowland.common.engine.average import Average, ModelEma
from lowland.common.engine.network import ForwardOptions, LossScale, Network
from lowland.common.engine.optimizer import Stateful
from lowland.common.methods.closure import CleanPass, LossClosure, total
from lowland.common.methods.kinds import Averaging, Refiner, Regularizer, Relabeler, Rule
from lowland.common.objective import AuxiliaryLoss, LogitAdjustment, Objective, PseudoLabels, distributions
from lowland.common.part import Method, is_static
from lowland.common.part_runner import PartRunner, on_device
from lowland.common.run_settings import RunSettings
from lowland.models.layers import FEATURES
from lowland.utils.meter import Meter
from lowland.utils.randomness import step_seed

# Each term's gradient is measured ten times in a run, but at least and at most so many steps apart.
MEASURE_EVERY = 50, 1024


class PseudoLabelMonitor:
    def __init__(self, hidden_labels: Tensor, classes: list[str], commonest_share: float) -> None:
        """`hidden_labels` is -1 where a row has none. `commonest_share` is the largest class's share of any labels."""
        self.hidden_labels = hidden_labels
        self.classes = classes
        self.commonest_share = commonest_share

    def observe(self, pseudo_labels: PseudoLabels, rows: Tensor, meter: Meter) -> None:
        classes, weights = pseudo_labels.classes, pseudo_labels.weights
        truth, zeros = self.hidden_labels[rows], weights.new_zeros(len(self.classes))
        meter.add("pseudo_labels/accepted", weights.mean())
        meter.add("pseudo_labels/accuracy", (weights * (classes == truth)).sum(), (weights * (truth >= 0)).sum())
        meter.add("pseudo_labels/classes", zeros.index_add(0, classes, weights), weights.sum())
        meter.add("pseudo_labels/guesses", zeros.index_add(0, classes, torch.ones_like(weights)), len(classes))


class Schedule(NamedTuple):
    """All that the host works out for a step."""

    step: int
    contexts: dict[str, Context]
    lr: Tensor
    of_average: Mapping[str, Tensor]
    measures_terms: bool = False
    """Whether the step logs the norm of each term's gradient."""

    @property
    def phase(self) -> Hashable:
        """Steps of one phase dispatch the same operations, if every part is static."""
        return self.measures_terms, *(
            (context.phase, *((name, scalar.shape, scalar.dtype) for name, scalar in context.scalars.items()))
            for context in self.contexts.values()
        )

    @property
    def tensors(self) -> list[Tensor]:
        scalars = [self.of_average, *(context.scalars for context in self.contexts.values())]
        return [self.lr, *(tensor for each in scalars for tensor in each.values())]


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
        self.parts = {name: PartRunner(name, method, network, settings, counts, self.meter) for name in method.parts}
        self.modules = {name: part.optimizer for name, part in self.parts.items() if part.optimizer}
        self.optimizer = (method.one(Rule) or Rule()).optimizer(network, settings, self.memory_of("rule"))
        self.optimizer.lr_factor_at = cast(Objective, method.objective).lr_factor_at
        self.average: Average | None = None
        if averaging := method.one(Averaging):
            self.average = averaging.start(network.model)
        elif settings.ema:
            self.average = ModelEma(network.model)
        if self.average and "ema" in method.other_weights:
            ema = self.average.model
            network.other_weights["ema"] = {name: ema.get_parameter(name).detach() for name in network.weights}
        self.initial_weights = None
        if "initial" in method.other_weights:
            self.initial_weights = network.other_weights["initial"] = Memory(network.device)
            self.initial_weights.update({name: weight.detach().clone() for name, weight in network.weights.items()})

    def __call__(self, batch: Batch, step: int) -> None:
        self.run(batch, self.schedule(step))

    def schedule(self, step: int, can_measure_terms: Callable[[], bool] = lambda: True) -> Schedule:
        if not step and self.average:
            self.average.begin()
        lr = self.optimizer.scheduled_lr(step)
        contexts = {name: part.context(step, lr) for name, part in self.parts.items()}
        of_average = next((contexts[name].scalars for name in self.method.of(Averaging)), {})
        if self.settings.ema and not self.method.averaging:
            of_average = {"share": on_device(ModelEma.share_at(step, self.settings.ema), self.network)}
        return Schedule(step, contexts, lr, of_average, self._measures_terms(step) and can_measure_terms())

    def run(self, batch: Batch, schedule: Schedule) -> None:
        """The device's share of the step, which is what a CUDA graph holds."""
        if self.refiner:
            (of_refiner,) = (schedule.contexts[name] for name in self.method.of(Refiner))
            refined = self.refiner.relabel(batch, of_refiner)
            batch = refined.relabeled
        gradients = self.gradient(batch, schedule)
        self.update(gradients, schedule.lr)
        if self.refiner:
            self.refiner.learn(refined, gradients.pseudo_labels, of_refiner)
        if self.average:
            self.average.update(schedule.of_average)
            for name in self.method.of(Averaging):
                self.average.see(batch.labeled, self.network, schedule.contexts[name].seed_for())
        if gradients.pseudo_labels:
            self.monitor.observe(gradients.pseudo_labels, batch.unlabeled_rows, self.meter)
        for runner in self.parts.values():
            if is_static(runner.part):
                runner.memory.keep_addresses()

    def gradient(self, batch: Batch, schedule: Schedule) -> Gradients:
        """∇L(θ + ε) + β ∇S(θ), where L is the sum of the losses, the rule picks ε, and S is the penalty."""
        method, contexts = self.method, schedule.contexts
        ((main, objective),) = method.of(Objective).items()
        if smoothing := self.settings.label_smoothing:
            labels = distributions(batch.labels, contexts[main])
            batch = batch._replace(labels=(1 - smoothing) * labels + smoothing / self.counts.classes)
        clean = self._clean_pass(objective, batch, contexts[main], schedule.step)

        # The penalty comes first, so that the pseudo-labels can reuse its run of the clean pass.
        penalties = {name: part.penalty(clean, contexts[name]) for name, part in method.of(Regularizer).items()}
        shifts = Shifts()
        for name, adjustment in method.of(LogitAdjustment).items():
            shifts = shifts.plus(adjustment.shifts(batch, clean, contexts[name]))
        goals, unblended = {}, clean.on(batch.labeled + batch.weak) if objective.uses_labels else clean
        for name in (main, *method.of(AuxiliaryLoss)):
            contexts[name].shifts = shifts
            goals[name] = self.parts[name].goal(batch, clean if name == main else unblended, contexts[name])

        modules = {name: optimizer.network for name, optimizer in self.modules.items()}
        closure = LossClosure(clean, goals, self.settings.batch_size, modules, penalties)
        rules = (partial(rule.gradient, closure, contexts[name]) for name, rule in method.of(Rule).items())
        gradient, terms = closure.whole_gradient(next(rules, None), schedule.measures_terms)
        clean.cache.clear()  # its entries point back at the pass, and that circle would keep the batch alive

        loss = total(terms).detach()
        for name, term in (terms | {"total": loss}).items():
            self.meter.add(f"loss/{name}", term)
        for name, length in closure.gradient_norms.items():
            self.meter.add(f"gradient_norm/{name}", length)
        pseudo_labels = next(filter(None, (goal.pseudo_labels for goal in goals.values())), None)
        restarts = any(goal.restarts_optimizer for goal in goals.values())
        return Gradients(gradient, closure.module_gradients, loss, pseudo_labels, restarts)

    def update(self, gradients: Gradients, lr: Tensor) -> None:
        if gradients.restarts_optimizer:
            for optimizer in (self.optimizer, *self.modules.values()):
                optimizer.restart()
        self.meter.add("optimizer/gradient_norm", self.optimizer.step(gradients.model, gradients.loss, lr))
        # A module sees the whole batch in every process, so its gradients are averaged, and not added up.
        distributed = self.network.parallel.distributed
        for name, optimizer in self.modules.items():
            mean = distributed.all_reduce(gradients.modules[name]) / distributed.world_size
            optimizer.step(optimizer.network.loss_scale.unscale(mean), gradients.loss, lr)

    @property
    def networks(self) -> list[Network]:
        """Those that classify images."""
        return [self.network, self.refiner.optimizer.network] if self.refiner else [self.network]

    def memory_of(self, kind: str) -> Memory:
        memories = (runner.memory for runner in self.parts.values() if runner.part.kind == kind)
        return next(memories, Memory(self.network.device))

    def diverged(self) -> bool:
        """Whether any loss so far was not finite. This does read the device."""
        return any(scale.diverged for scale in self._loss_scales())

    def was_skipped(self) -> bool:
        """Whether the last step left a network as it was, as after an overflow in fp16. This does read the device."""
        return any(scale.calm_steps == 0 for scale in self._loss_scales())

    def tensors(self) -> dict[str, list[Tensor]]:
        """By holder, all that a step may write to. They are the tensors themselves, and not copies."""
        optimizers = [self.optimizer, *self.modules.values(), *([self.refiner.optimizer] if self.refiner else [])]
        unsaved = [[*each.network.model.buffers(), each.network.loss_scale.diverged] for each in optimizers]
        by_holder = self.state_dict() | {"buffers": unsaved}
        return {
            name: [leaf for leaf in tree_leaves(own) if isinstance(leaf, Tensor)] for name, own in by_holder.items()
        }

    def holders(self) -> dict[str, Any]:
        refiner = self.refiner and self.refiner.optimizer
        own = {"model": self.optimizer, "average": self.average, "refiner": refiner, "meter": self.meter}
        of_parts = {key: holder for part in self.parts.values() for key, holder in part.holders().items()}
        return own | {"initial": self.initial_weights} | of_parts

    def _loss_scales(self) -> list[LossScale]:
        networks = [*self.networks, *(optimizer.network for optimizer in self.modules.values())]
        return [network.loss_scale for network in networks]

    def _measures_terms(self, step: int) -> bool:
        method, (least, most) = self.method, MEASURE_EVERY
        several = method.objective.uses_unlabeled or method.of(AuxiliaryLoss) or method.regularizer
        is_due = (step + 1) % min(max(least, self.settings.steps // 10), most) == 0
        return bool(several) and is_due

    def _clean_pass(self, objective: Objective, batch: Batch, context: Context, step: int) -> CleanPass:
        # Without batch statistics, separate passes give the same loss, and spare the weak views a backward pass.
        companions = objective.companions(batch) if self.network.normalizes_batches else []
        reads_features = self.method.declaring("needs_clean_features") or (
            companions and self.method.declaring("needs_features")
        )
        asked = [part.clean_options(self.network) for part in self.method.parts.values()]
        options = ForwardOptions(
            in_fp32=any(each.in_fp32 for each in asked),
            recompute_activations=any(each.recompute_activations for each in asked),
            layers=(FEATURES,) if reads_features else (),
        )
        seed = step_seed(self.settings.seed, "step", step)
        keeps_graph = bool(companions) and not self.method.rule
        views = objective.clean_views(batch, context)
        return CleanPass(self.network, views, seed, options, objective.predictions, companions, keeps_graph)
