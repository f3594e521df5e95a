"""The one training loop: it steps, logs and saves."""

from contextlib import closing
from typing import Any

from lowland.common.data.batches import Batches
from lowland.common.engine.network import norm
from lowland.common.models.freezing import share_frozen
from lowland.common.runs.journal import Journal
from lowland.common.training.build import unlabeled_samplers
from lowland.common.training.capture import runner_of
from lowland.common.training.flops import CountedStep
from lowland.common.training.monitors.collapse import CollapseMonitor
from lowland.common.training.monitors.penalty import PenaltyMonitor
from lowland.common.training.selection import Outcome, Selection
from lowland.common.training.stopwatch import Stopwatch
from lowland.common.utils import hardware
from lowland.common.utils.console import progress
from lowland.common.utils.errors import Stopped, TrainingError
from lowland.common.utils.meter import Metrics


class Loop:
    def __init__(self, step: CountedStep, batches: Batches, selection: Selection) -> None:
        self.step = step
        self.batches = batches
        self.selection = selection
        self.settings = step.settings
        self.distributed = step.network.parallel.distributed
        self.done = step.flops = 0
        classes, commonest_share = step.monitor.classes, step.monitor.commonest_share
        unlabeled = sum(sampler.size for sampler in unlabeled_samplers(selection.experiment))
        self.collapse_monitor = CollapseMonitor(classes, commonest_share, self.settings.steps, unlabeled)
        self.penalty_monitor = PenaltyMonitor(step.counts.classes)
        self.curvature = None
        if self.settings.track_curvature:
            from lowland.common.training.monitors.curvature import CurvatureMonitor  # SciPy takes a second to import

            watched = step.optimizer, step.counts, step.memory_of("rule")
            self.curvature = CurvatureMonitor(selection.experiment, selection.inputs, *watched)

    def run(self, journal: Journal) -> None:
        """Takes the steps that are left. Once a signal asks it to end, it saves and raises Stopped."""
        settings, device, classes = self.settings, self.step.network.device, self.selection.experiment.table.classes
        if not self.done:
            journal.views(self.batches)
            if self.selection.evaluates_start:
                journal.numbers(0, self.selection.evaluate(0) | {"flops": 0}, classes)
        for other in self.step.networks[1:]:  # only now that nothing will write to them
            share_frozen(other.model, self.step.network.model)
        take_step = runner_of(self.step)
        stop_asked = self.distributed.start_any_process(False)
        stopwatch = Stopwatch(device, self.batches.images_per_step)
        batches = self.batches.load(range(self.done, settings.steps), device, int(settings.workers))
        with (
            progress(settings.method, settings.steps, "steps", self.done) as bar,
            closing(batches),
            hardware.fastest_kernels(),
        ):
            for batch in stopwatch.watch(batches):
                take_step(batch, self.done)
                self.step.add_flops()
                self.done += 1
                bar.advance()
                if settings.logs_after(self.done) or self.selection.validates_after(self.done):
                    with stopwatch.paused():
                        self._stop_if_diverged(journal)
                        metrics = self._measure() | stopwatch.read()
                        bar.remark = f"loss {metrics['loss/total']:.3f}  {self.selection}"
                        journal.numbers(self.done, metrics, classes)
                # Several processes hear each other's answer a step later, so that none has to wait for it.
                asked = stop_asked() if self.distributed.launched else bool(journal.signals)
                is_last = self.done == settings.steps
                if not (asked or is_last):
                    stop_asked = self.distributed.start_any_process(bool(journal.signals))
                if asked or is_last or self.done % settings.checkpoint_every == 0:
                    with stopwatch.paused():
                        self._stop_if_diverged(journal)
                        journal.save(self.state_dict())
                if asked and not is_last:
                    self.distributed.any_process(True)  # wait for the save: a launcher ends all once one exits
                    message = f"Stopped at step {self.done:,}, and saved. The same command goes on from there."
                    raise Stopped(message, *journal.signals[:1])

    def outcome(self) -> Outcome:
        return self.selection.outcome()._replace(flops=self.step.flops, collapsed=self.collapse_monitor.collapsed)

    def state_dict(self) -> dict[str, Any]:
        return {
            "done": self.done,
            "step": self.step.state_dict(),
            "selection": self.selection.state_dict(),
            "information": self.curvature.information if self.curvature else None,
            "flops": self.step.flops,
            "collapse": self.collapse_monitor.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = state["done"]
        self.step.load_state_dict(state["step"])
        self.selection.load_state_dict(state["selection"])
        self.step.flops = state.get("flops")
        if "collapse" in state:
            self.collapse_monitor.load_state_dict(state["collapse"])
        if self.curvature:
            self.curvature.information = state["information"]

    def _measure(self) -> Metrics:
        metrics, network = self.step.meter.read(), self.step.network
        metrics["optimizer/learning_rate"] = self.step.optimizer.lr_at(self.done - 1)
        metrics["optimizer/weight_norm"] = norm(network.flatten(network.weights.values())).item()
        if guesses := metrics.get("pseudo_labels/guesses"):
            metrics["pseudo_labels/largest_class"] = max(guesses)
        if self.step.flops is not None:
            metrics["flops"] = self.step.flops
        if self.settings.evaluates_after(self.done):
            metrics |= self.selection.evaluate(self.done)
            if self.curvature and self.distributed.is_main:
                metrics |= self.curvature.measure(self.done)
        elif self.selection.validates_after(self.done):
            metrics |= self.selection.validate_average(self.done)
        self.penalty_monitor.check(metrics, self.done / self.settings.steps)
        self.collapse_monitor.check(metrics, self.done)
        return metrics

    def _stop_if_diverged(self, journal: Journal) -> None:
        if self.step.diverged():
            kept = f"{last} is the last good checkpoint. " if (last := journal.last_checkpoint()) else ""
            raise TrainingError(
                f"The loss or its gradient stopped being finite by step {self.done:,}. {kept}Start a new run with a "
                "lower optimizer.lr, with optimizer.clip, or at a higher precision."
            )
