"""The one training loop: it steps, logs, evaluates and saves."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch

from lowland.common.data.images import Rows
from lowland.common.data.split import Split
from lowland.common.evaluation.calibration import HeldOut
from lowland.common.evaluation.outputs import EvalLoader
from lowland.common.evaluation.scores import balanced_accuracy, class_accuracy, of_role
from lowland.common.models.backbones import timm_args_of
from lowland.common.models.freezing import share_frozen
from lowland.common.models.lora import merged
from lowland.common.runs.pictures import confusion_picture, view_grid
from lowland.common.runs.result import CrossValidation, Result, installed_versions, read_metrics
from lowland.common.runs.run_folder import RunFolder, SavedModel
from lowland.common.runs.tracking import MetricsLogger
from lowland.common.training.build import build_step, trunk_of
from lowland.common.training.capture import explain_eager, runner_of
from lowland.common.training.fit_head import fit_heads
from lowland.common.training.frozen import FrozenTrunk
from lowland.common.training.held_out import cross_validate
from lowland.common.training.monitors.penalty import PenaltyMonitor
from lowland.common.training.provenance import provenance
from lowland.common.training.selection import Selection
from lowland.common.training.stopwatch import Stopwatch
from lowland.common.training.trainer import Trainer
from lowland.common.utils import hardware
from lowland.common.utils.console import note
from lowland.common.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.common.utils.errors import InputError, Stopped, TrainingError, some
from lowland.common.utils.interruption import deferred_signals
from lowland.common.utils.meter import Metrics
from lowland.common.utils.passed import PYTHON, passed
from lowland.common.utils.progress import progress

MOST_CLASSES_IN_A_PICTURE = 1000


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        folder: RunFolder,
        device: torch.device,
        distributed: DistributedContext,
        checkpoint: dict[str, Any] | None,
        trunk: FrozenTrunk | None = None,
    ) -> None:
        """Builds everything, but writes nothing. A frozen model's `trunk` is given where it has its features."""
        self.trainer = trainer
        self.folder = folder
        self.device = device
        self.distributed = distributed
        self.step, self.batches = build_step(trainer, device, distributed, bool(checkpoint), trunk)
        self.settings = self.step.settings
        self.trunk = trunk_of(self.batches)
        self.views = self.trunk or EvalLoader(trainer.table.images, self.batches.preprocessing)
        self.selection = Selection(trainer, self.step, self.views, distributed)
        self.penalty_monitor = PenaltyMonitor(self.step.counts.classes)
        self.curvature = None
        if self.settings.track_curvature:
            from lowland.common.training.monitors.curvature import CurvatureMonitor  # SciPy takes a second to import

            self.curvature = CurvatureMonitor(
                trainer, self.views, self.step.optimizer, self.step.counts, self.step.memory_of("rule")
            )
        self.done = 0
        self._log_sizes: dict[str, int] = {}
        self._started = time.monotonic()
        if checkpoint:
            if self.trunk and checkpoint["trunk"] != self.trunk.embedding.fingerprint:
                raise InputError(
                    f"The weights of '{self.settings.model.name}' are not those that the run in {folder.path} started "
                    "with. Put them back, or choose another folder with --out."
                )
            try:
                self.step.load_state_dict(checkpoint["step"])
            except (KeyError, ValueError, RuntimeError) as error:
                raise InputError(
                    f"The checkpoint in {folder.path} does not fit the model and the parts as they are now "
                    f"({' '.join(str(error).split()):.200}). Put their code back, or choose another folder with --out."
                ) from error
            self.selection.restore(checkpoint["selected"], checkpoint.get("start", {}))
            if self.curvature:
                self.curvature.information = checkpoint["information"]
            self.done, self._log_sizes = checkpoint["done"], checkpoint["log_sizes"]
            self._started -= checkpoint["seconds"]

    def run(self, config: str, recipe_keys: dict[str, Any]) -> Result:
        """Every process trains, and only the main process writes."""
        self._announce()
        with self._explaining_faults():  # it may take long, and the cache keeps what it has done, so a signal ends it
            if self.trunk:
                self.trunk.embed(self.trainer.split.rows, int(self.settings.workers), self.distributed)
            self._fit_heads()
        with self._explaining_faults(), deferred_signals(impatient=self.distributed.world_size == 1) as signals:
            if not self.distributed.is_main:
                self._train(None, signals)
            else:
                self.folder.write_config(config)
                self.folder.write_split(
                    self.trainer.split, self.trainer.describe_data() | provenance(self.trainer, self.folder)
                )
                if self.settings.model.name.startswith(PYTHON):
                    self.folder.write_pickle(passed(self.settings.model.name))
                logger = MetricsLogger(self.folder, self._log_sizes, self.done)
                if not self.done:
                    logger.recipe(recipe_keys)
                    self._show_views(logger)
                self._train(logger, signals)
                self._show_confusion(logger)
            held_out, cross_validation = self._held_out()
            if self.distributed.is_main:
                self.folder.finish(self._saved_model(held_out), self._result(cross_validation), held_out)
        result = self.distributed.run_on_main(self.folder.read_result)
        if self.distributed.any_process(bool(signals)):  # a sweep must not go on to its next run
            raise Stopped("Stopped, but only after the run had finished.", *signals[:1])
        return result

    def _fit_heads(self) -> None:
        if self.trainer.fits_head and not self.done:
            fit_heads(self.trainer, self.step, self.views)

    def _train(self, logger: MetricsLogger | None, signals: list[int]) -> None:
        settings = self.settings
        if (settings.evaluate_start or not settings.steps) and not self.done:
            if self.step.average:  # it was copied before the head was fitted
                self.step.average.model.load_state_dict(self.step.network.model.state_dict())
            metrics = self.selection.evaluate(0)
            if logger:
                logger.numbers(0, metrics)
        if not settings.steps:
            return
        for other in self.step.networks[1:]:  # only now that nothing will write to them
            share_frozen(other.model, self.step.network.model)
        take_step = runner_of(self.step)
        stop_asked = self.distributed.start_any_process(False)
        stopwatch = Stopwatch(self.device, self.batches.images_per_step)
        batches = self.batches.load(range(self.done, settings.steps), self.device, int(settings.workers))
        with (
            progress(settings.method, settings.steps, "steps", self.done) as bar,
            closing(batches),
            hardware.fastest_kernels(),
        ):
            for batch in stopwatch.watch(batches):
                take_step(batch, self.done)
                self.done += 1
                bar.advance()
                if settings.logs_after(self.done) or self.selection.validates_after(self.done):
                    with stopwatch.paused():
                        metrics = self._measure() | stopwatch.read()
                        bar.remark = f"loss {metrics['loss/total']:.3f}  {self.selection}"
                        if logger:
                            logger.numbers(self.done, metrics)
                # Several processes hear each other's answer a step later, so that none has to wait for it.
                stopping = (stop_asked() if self.distributed.launched else bool(signals)) and self.done < settings.steps
                if self.done < settings.steps and not stopping:
                    stop_asked = self.distributed.start_any_process(bool(signals))
                if stopping or self.done % settings.checkpoint_every == 0 or self.done == settings.steps:
                    with stopwatch.paused():
                        self._stop_if_diverged()
                        if logger:
                            self._save(logger)
                if stopping:
                    self.distributed.any_process(True)  # wait for the save: a launcher ends all once one exits
                    message = f"Stopped at step {self.done:,}, and saved. The same command goes on from there."
                    raise Stopped(message, *signals[:1])

    def _measure(self) -> Metrics:
        self._stop_if_diverged()
        metrics = self.step.meter.read()
        metrics["optimizer/learning_rate"] = self.step.optimizer.lr_at(self.done - 1)
        for monitor in (self.step.monitor, self.penalty_monitor):
            monitor.check(metrics, self.done / self.settings.steps)
        if self.settings.evaluates_after(self.done):
            metrics |= self.selection.evaluate(self.done)
            metrics |= self.curvature.measure(self.done) if self.curvature and self.distributed.is_main else {}
        elif self.selection.validates_after(self.done):
            metrics |= self.selection.validate_average(self.done)
        return metrics

    def _held_out(self) -> tuple[HeldOut | None, CrossValidation | None]:
        """The predictions that calibrate the model, and the score of a frozen one that has no others."""
        split, calibrate, held_out, score = self.trainer.split, self.settings.calibrate, None, None
        if self.trunk and self.trainer.cross_validates:
            folds = partial(cross_validate, self.trainer, self.trunk.features.flatten(1), self._logits_of_fold)
            held_out, score = self.distributed.run_on_main(folds) or (None, None)
        if calibrate and len(split.val):
            held_out = HeldOut.of(split.val, self.selection.logits(split.val), self.trainer.table.labels[split.val])
        return held_out if calibrate else None, score

    def _logits_of_fold(self, split: Split, rows: Rows) -> torch.Tensor:
        settings = self.settings.model_copy(update={"compile": False, "cuda_graph": False, "track_curvature": False})
        trainer = type(self.trainer)(settings, self.trainer.method, self.trainer.table, split)
        fold = Loop(trainer, self.folder, self.device, SINGLE_PROCESS, None, self.trunk)
        fold._fit_heads()
        fold._train(None, [])
        return fold.selection.logits(rows)

    def _saved_model(self, held_out: HeldOut | None) -> SavedModel:
        weights, model = merged(self.selection.best["weights"]), self.step.network.model
        if held_out:
            head = [f"{self.step.network.head}.{name}" for name in ("weight", "bias")]
            weights |= {name: weights[name] / held_out.temperature for name in head}
        if self.trunk:
            weights, model = self.trunk.with_head(weights), self.trunk.embedding.trunk
        timm_args = timm_args_of(model) if self.settings.model.is_in_repository else None
        return SavedModel(weights, self.batches.preprocessing, timm_args)

    def _save(self, logger: MetricsLogger) -> None:
        self.folder.checkpoints.write(
            {
                "done": self.done,
                "step": self.step.state_dict(),
                "selected": self.selection.trained,
                "start": self.selection.start,
                "trunk": self.trunk and self.trunk.embedding.fingerprint,
                "information": self.curvature and self.curvature.information,
                "log_sizes": logger.sizes(),
                "seconds": time.monotonic() - self._started,
            }
        )

    def _stop_if_diverged(self) -> None:
        if self.step.diverged():
            last = self.folder.checkpoints.last
            kept = f"{last} is the last good checkpoint. " if last.exists() else ""
            raise TrainingError(
                f"The loss or its gradient stopped being finite by step {self.done:,}. {kept}Start a new run with a "
                "lower optimizer.lr, with optimizer.clip, or at a higher precision."
            )

    @contextmanager
    def _explaining_faults(self) -> Iterator[None]:
        resume = "the same command goes on from the last checkpoint"
        try:
            yield
        except torch.OutOfMemoryError as error:
            smaller = max(
                1, (self.settings.micro_batch or self.settings.batch_size // self.distributed.world_size) // 2
            )
            less = "cuda_graph=false or " * bool(self.settings.cuda_graph) + f"micro_batch={smaller}"
            raise TrainingError(f"The GPU ran out of memory. With {less}, {resume}.") from error
        except OSError as error:
            raise TrainingError(
                f"The run in {self.folder.path} stopped: {error}. Once that is mended, {resume}."
            ) from error
        except RuntimeError as error:
            if not str(error).startswith("DataLoader worker"):  # torch has no class for it
                raise
            raise TrainingError(
                f"A loader worker died, as they do when memory or /dev/shm runs out. With fewer `workers`, {resume}."
            ) from error

    def _announce(self) -> None:
        settings, split = self.settings, self.trainer.split
        where = (f"{self.distributed.world_size} × " if self.distributed.world_size > 1 else "") + hardware.describe(
            self.device
        )
        work = f"for {settings.steps:,} steps in {settings.precision}" if settings.steps else "with a fitted head"
        adapting = f", adapting to {some(self.trainer.targets)}" * bool(self.trainer.targets)
        note(
            f"Training {settings.method} into {self.folder.path}\n"
            f"  {len(split.labeled):,} labeled of {len(split.unlabeled):,} training images, {len(split.val):,} for "
            f"validation, {len(split.test):,} for test{adapting}\n"
            f"  {settings.model.name} {work} on {where}"
        )
        explain_eager(self.trainer.settings, self.trainer.method, self.device)
        if self.done:
            note(f"Resuming at step {self.done:,}.")
        self.trainer.warn_of_doubts()

    def _result(self, cross_validation: CrossValidation | None) -> Result:
        test, classes = of_role(self.selection.best["confusions"], "test"), self.trainer.table.classes
        times = [line["time/seconds_per_step"] for line in read_metrics(self.folder.metrics) if line["step"]]
        return Result(
            method=self.settings.method,
            accuracy=self.selection.accuracy("test"),
            balanced_accuracy=balanced_accuracy(test, classes),
            class_accuracy=class_accuracy(test, classes),
            val_accuracy=self.selection.accuracy("val"),
            selection=self.selection.rule,
            step=self.selection.best["step"],
            seconds=time.monotonic() - self._started,
            seconds_per_step=median(times or [0.0]),
            versions=installed_versions(),
            hardware=hardware.describe(self.device),
            processes=self.distributed.world_size,
            cross_validation=cross_validation,
            adapted_to=self.trainer.targets,
        )

    def _show_views(self, logger: MetricsLogger) -> None:
        batch = self.batches[0]
        for name, views in (("labeled", batch.labeled), ("weak", batch.weak), ("strong", batch.strong)):
            if views:
                logger.picture(f"views/{name}", view_grid(views), 0)

    def _show_confusion(self, logger: MetricsLogger) -> None:
        for name, confusion in self.selection.best["confusions"].items():
            if name.split("/")[0] == "test" and len(confusion) <= MOST_CLASSES_IN_A_PICTURE:
                picture = confusion_picture(confusion.to_dense(), self.trainer.table.classes)
                logger.picture(f"confusion/{name}", picture, self.selection.best["step"])
