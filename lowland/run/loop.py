"""The one training loop: it steps, times, logs and saves."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import torch

from lowland.common.capture import runner_of
from lowland.common.data.batches import Batches
from lowland.common.engine.network import norm
from lowland.common.flops import CountedStep
from lowland.models.layers import share_frozen
from lowland.run.folder.journal import Journal
from lowland.run.monitors import CollapseMonitor, PenaltyMonitor
from lowland.run.selection import Outcome, Selection
from lowland.utils import hardware
from lowland.utils.messages import Stopped, TrainingError, progress
from lowland.utils.meter import Metrics

T = TypeVar("T")


class Stopwatch:
    _running_since: float

    def __init__(self, device: torch.device, images_per_step: int) -> None:
        self.device = device
        self.images_per_step = images_per_step
        self._restart()

    def watch(self, batches: Iterable[T]) -> Iterator[T]:
        """Passes the batches on, one for each step."""
        self._restart()
        asked = time.perf_counter()
        for index, batch in enumerate(batches):
            self._waiting += time.perf_counter() - asked
            self._steps += 1
            yield batch
            if index == 0:  # the first step starts the workers, picks kernels and compiles
                self._wait_for_device()
                self._restart()
            asked = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._wait_for_device()
        self._seconds += time.perf_counter() - self._running_since
        yield
        self._running_since = time.perf_counter()

    def read(self) -> Metrics:
        """The means since the last reading. Call it while paused."""
        metrics = {
            "time/seconds_per_step": self._seconds / self._steps,
            "time/images_per_second": self.images_per_step * self._steps / self._seconds,
            "time/share_waiting_for_data": self._waiting / self._seconds,
        }
        self._restart()
        return metrics

    def _restart(self) -> None:
        self._steps, self._seconds, self._waiting = 0, 0.0, 0.0
        self._running_since = time.perf_counter()

    def _wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


class Loop:
    def __init__(self, step: CountedStep, batches: Batches, selection: Selection) -> None:
        self.step = step
        self.batches = batches
        self.selection = selection
        self.settings = step.settings
        self.distributed = step.network.parallel.distributed
        self.done = step.flops = 0
        classes, commonest_share = step.monitor.classes, step.monitor.commonest_share
        unlabeled = sum(sampler.size for sampler in selection.experiment.trainer.unlabeled_samplers())
        self.collapse_monitor = CollapseMonitor(classes, commonest_share, self.settings.steps, unlabeled)
        self.penalty_monitor = PenaltyMonitor(step.counts.classes)
        self.curvature = None
        if self.settings.track_curvature:
            from lowland.run.track_curvature import CurvatureMonitor  # SciPy takes a second to import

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
