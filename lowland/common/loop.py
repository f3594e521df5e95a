"""The one training loop: it steps, logs, evaluates, selects and saves."""

import platform
import time
from contextlib import closing
from importlib.metadata import version
from statistics import median
from typing import Any

import torch

from lowland.common import hardware
from lowland.common.assembly import assemble
from lowland.common.console import note
from lowland.common.errors import TrainingError
from lowland.common.evaluation import confusions
from lowland.common.meter import Metrics
from lowland.common.pictures import confusion_picture, view_grid
from lowland.common.progress import progress
from lowland.common.run_folder import Result, RunFolder
from lowland.common.scores import accuracy, balanced_accuracy, class_accuracy, mean_accuracy, of_role
from lowland.common.stopwatch import Stopwatch
from lowland.common.tracking import Tracker, read_metrics
from lowland.common.trainer import Trainer


class Loop:
    def __init__(self, trainer: Trainer, folder: RunFolder, device: torch.device) -> None:
        """Builds everything and picks up the folder's checkpoint, but writes nothing."""
        self.trainer = trainer
        self.folder = folder
        self.device = device
        self.step, self.batches = assemble(trainer, device)
        self.settings = self.step.settings
        self.done = 0
        self.selected: dict[str, Any] = {}
        self._log_sizes: dict[str, int] = {}
        self._started = time.monotonic()
        if state := folder.read_checkpoint():
            self.step.load_state_dict(state["step"])
            self.done, self.selected, self._log_sizes = state["done"], state["selected"], state["log_sizes"]
            self._started -= state["seconds"]
            note(f"Resuming at step {self.done:,}.")

    def run(self, recipe_keys: dict[str, Any]) -> Result:
        with closing(Tracker(self.folder, self._log_sizes)) as tracker:
            if not self.done:
                tracker.recipe(recipe_keys)
                self._show_views(tracker)
            self._train(tracker)
            self._show_confusion(tracker)
        result = self._result()
        self.folder.write_result(result)
        return result

    def _train(self, tracker: Tracker) -> None:
        settings = self.settings
        steps = range(self.done, settings.steps)
        stopwatch = Stopwatch(self.device, self.batches.images_per_step)
        with progress(settings.method, settings.steps, "steps", self.done) as bar:
            for batch in stopwatch.watch(self.batches.load(steps, self.device, int(settings.workers))):
                self.step(batch, self.done)
                self.done += 1
                bar.advance()
                if settings.logs_after(self.done):
                    with stopwatch.paused():
                        metrics = self._measure() | stopwatch.read()
                        tracker.numbers(self.done, metrics)
                        bar.remark = self._remark(metrics)
                if self.done % settings.checkpoint_every == 0 or self.done == settings.steps:
                    with stopwatch.paused():
                        self._save(tracker)

    def _measure(self) -> Metrics:
        self._stop_if_diverged()
        metrics = self.step.meter.read()
        metrics["optimizer/learning_rate"] = self.settings.optimizer.rate(self.done - 1, self.settings.steps)
        self.step.watch.check(metrics, self.done / self.settings.steps)
        return metrics | (self._evaluate() if self.settings.evaluates_after(self.done) else {})

    def _evaluate(self) -> Metrics:
        """Scores the model, and selects it unless an earlier one did as well on the validation images."""
        raw, average = self.step.network.model, self.step.average
        models = {"accuracy": average.model, "raw_accuracy": raw} if average else {"accuracy": raw}
        sets = self.trainer.scored_sets()
        with progress("evaluating", sum(map(len, sets.values())), "images") as bar:
            catalog, preprocessing, workers = self.trainer.catalog, self.batches.preprocessing, self.settings.workers
            scores = confusions(list(models.values()), catalog, preprocessing, sets, int(workers), bar.advance)

        score = mean_accuracy(of_role(scores[0], "val"))
        if score is None or not self.selected or score > self._selected_accuracy("val"):
            weights = models["accuracy"].state_dict()
            self.selected = {
                "step": self.done,
                "confusions": scores[0],
                "weights": {name: tensor.cpu().contiguous().clone() for name, tensor in weights.items()},
            }
        return {
            f"{kind}/{name}": accuracy(confusion)
            for kind, by_set in zip(models, scores, strict=True)
            for name, confusion in by_set.items()
        }

    def _save(self, tracker: Tracker) -> None:
        self._stop_if_diverged()
        self.folder.write_checkpoint(
            {
                "done": self.done,
                "step": self.step.state_dict(),
                "selected": self.selected,
                "log_sizes": tracker.sizes(),
                "seconds": time.monotonic() - self._started,
            }
        )

    def _stop_if_diverged(self) -> None:
        if self.step.diverged():
            kept = f"{self.folder.checkpoint} is the last good checkpoint. " if self.folder.checkpoint.exists() else ""
            raise TrainingError(
                f"The loss or its gradient stopped being finite by step {self.done:,}. {kept}Start a new run with a "
                "lower optimizer.lr, with optimizer.clip, or at a higher precision."
            )

    def _result(self) -> Result:
        self.folder.write_model(self.selected["weights"], self.batches.preprocessing)
        packages = ("lowland", "torch", "timm", "albumentations", "numpy")
        test, classes = of_role(self.selected["confusions"], "test"), self.trainer.catalog.classes
        return Result(
            method=self.settings.method,
            accuracy=mean_accuracy(test),
            balanced_accuracy=balanced_accuracy(test, classes),
            class_accuracy=class_accuracy(test, classes),
            val_accuracy=self._selected_accuracy("val"),
            selection=self.trainer.selection if len(self.trainer.split.val) else "last",
            step=self.selected["step"],
            seconds=time.monotonic() - self._started,
            seconds_per_step=median(line["time/seconds_per_step"] for line in read_metrics(self.folder.metrics)),
            versions={"python": platform.python_version()} | {name: version(name) for name in packages},
            hardware=hardware.describe(self.device),
        )

    def _selected_accuracy(self, role: str) -> Any:
        return mean_accuracy(of_role(self.selected["confusions"], role))

    def _remark(self, metrics: Metrics) -> str:
        role = "val" if len(self.trainer.split.val) else "test"
        score = self._selected_accuracy(role) if self.selected else None
        return f"loss {metrics['loss/total']:.3f}" + ("" if score is None else f"  {role} {score:.1%}")

    def _show_views(self, tracker: Tracker) -> None:
        batch = self.batches[0]
        for name, views in (("labeled", batch.labeled), ("weak", batch.weak), ("strong", batch.strong)):
            if views:
                tracker.picture(f"views/{name}", view_grid(views), 0)

    def _show_confusion(self, tracker: Tracker) -> None:
        for name, confusion in self.selected["confusions"].items():
            if name.split("/")[0] == "test":
                picture = confusion_picture(confusion, self.trainer.catalog.classes)
                tracker.picture(f"confusion/{name}", picture, self.selected["step"])
