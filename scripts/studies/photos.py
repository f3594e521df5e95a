"""The figures of the photos recipes that no sweep gives.

`python -m scripts.studies.photos STUDY FOLDER [KEY=VALUE ...]`.

Each study goes through a run's own stages, but loads the backbones once and writes nothing.

- heads: the default head beside the labels alone, the names alone, and itself with the names mixed up
  or with no search for junk.
- junk: four classes in ten become `other` in the test images, and stay in the pool with no label.
- absent: the pool has half of the classes, and no label.
- interval: how often the cross-validated interval holds the test accuracy.
- shift: a run on each domain of a DOMAIN/CLASS folder predicts each domain.

FOLDER must have test images, or else data.test must cut some.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import sem
from sklearn.metrics import balanced_accuracy_score

from lowland.commands.inference.summary import Summary
from lowland.data.images import UNKNOWN, Rows
from lowland.data.table import OTHER, ImageTable
from lowland.models.backbone import Backbone
from lowland.run.experiment import Experiment, draw_experiment
from lowland.run.recipes import changed, load_recipe
from lowland.run.stages.backbone import first_backbone
from lowland.run.stages.finish import Calibration, calibrate
from lowland.run.stages.folds import FoldPredictions, cross_validate
from lowland.run.stages.head import embed_images, fit_head
from lowland.utils import hardware
from lowland.utils.distributed import SINGLE_PROCESS
from lowland.utils.messages import quietly

SEEDS, MANY_SEEDS, PROMISE = 5, 20, 0.95
Figures = Iterator[dict[str, float]]


class Fitted(NamedTuple):
    experiment: Experiment
    backbone: Backbone
    folds: FoldPredictions | None
    calibration: Calibration


class Study:
    def __init__(self, folder: str, *overrides: str) -> None:
        self.base = draw_experiment(load_recipe("ssl/photos", f"data.source={folder}", "workers=0", *overrides))
        self.table, self.backbone = self.base.table, first_backbone(self.base, hardware.best_device())
        every = np.arange(len(self.table.labels))
        whole = replace(self.base, split=replace(self.base.split, test=every))
        features = embed_images(whole, self.backbone, SINGLE_PROCESS)
        assert features is not None
        self.features = features

    def heads(self) -> Figures:
        names = self.table.classes
        mixed_up = dict(zip(names, [*names[1:], names[0]], strict=True))
        rivals: dict[str, dict[str, Any]] = {"default": {}, "names alone": {"model.fit_head": "text"}}
        rivals["no search for junk"] = {"model.find_other": False}
        if self.base.settings.data.labels != 0:
            rivals |= {"labels alone": {"model.fit_head": "probe"}, "wrong names": {"data.classes": mixed_up}}
        for seed in range(SEEDS):
            figures = dict[str, float]()
            for name, keys in rivals.items():
                right, predicted = self._tested(fitted := self._fit(self._drawn(self.table, seed, keys)))
                balanced = balanced_accuracy_score(self.table.labels[fitted.experiment.split.test], predicted)
                figures |= {name: right.mean(), f"{name}, balanced": balanced}
            yield figures

    def junk(self) -> Figures:
        for seed in range(MANY_SEEDS):
            count = len(self.table.classes)
            kept = np.sort(np.random.default_rng(seed).permutation(count)[: round(0.6 * count)])
            numbers = np.full(count, len(kept))
            numbers[kept] = np.arange(len(kept))
            labels, training = numbers[self.table.labels], self.table.rows("train")
            labels[training[labels[training] == len(kept)]] = UNKNOWN
            table = replace(self.table, labels=labels, classes=[*(self.table.classes[each] for each in kept), OTHER])
            fitted = self._fit(self._drawn(table, seed), validated=True)
            right, _ = self._tested(fitted)
            figures = {"accuracy": right.mean()}
            if held_out := fitted.calibration.held_out:
                summary = self._summary(fitted, fitted.experiment.split.test)
                least = None if summary.differs() else held_out.least_confidence(PROMISE)
                sure = np.array(summary.confidence) >= (least or np.inf)
                figures |= {"keeps any": sure.any(), "kept": sure.mean()}
                figures["right of the kept"] = right[sure].mean() if sure.any() else np.nan
            yield figures

    def absent(self) -> Figures:
        for seed in range(SEEDS):
            present = np.random.default_rng(seed).permutation(len(self.table.classes))[: len(self.table.classes) // 2]
            figures = dict[str, float]()
            for name, head in (("default", "auto"), ("names alone", "text")):
                drawn = self._drawn(self.table, seed, {"data.labels": 0, "model.fit_head": head})
                pool = drawn.split.pool[np.isin(self.table.labels[drawn.split.pool], present)]
                right, _ = self._tested(self._fit(replace(drawn, split=replace(drawn.split, pool=pool))))
                of_present = np.isin(self.table.labels[drawn.split.test], present)
                figures |= {name: right.mean(), f"{name}, on the present classes": right[of_present].mean()}
            yield figures

    def interval(self) -> Figures:
        for seed in range(MANY_SEEDS):
            fitted = self._fit(self._drawn(self.table, seed), validated=True)
            assert fitted.folds
            (low, high), accuracy = fitted.folds.score["interval"], self._tested(fitted)[0].mean()
            yield {"stated": fitted.folds.score["accuracy"], "test": accuracy, "held": low <= accuracy <= high}

    def shift(self) -> Figures:
        """Prints a line for each pair of domains, and yields how the estimates fared."""
        for seed, (trained_on, own) in enumerate(self.table.by_domain(np.arange(len(self.table.labels))).items()):
            labels = np.where(np.isin(np.arange(len(self.table.labels)), own), self.table.labels, UNKNOWN)
            drawn = self._drawn(replace(self.table, labels=labels), seed)
            split = replace(drawn.split, pool=np.intersect1d(drawn.split.pool, own))
            fitted = self._fit(replace(drawn, split=split), validated=True)
            for name, rows in self.table.by_domain(np.setdiff1d(self.features.rows, split.pool)).items():
                summary = self._summary(fitted, rows)
                accuracy, estimate = np.mean(summary.predicted == self.table.labels[rows]), summary.estimate()
                print(f"{trained_on} to {name}: {accuracy:.1%}.", summary.lines(0)[-1])
                yield {"estimated": bool(estimate), "over 3 under it": bool(estimate and accuracy < estimate[0] - 0.03)}

    def _drawn(self, table: ImageTable, seed: int, keys: dict[str, Any] | None = None) -> Experiment:
        with quietly():
            return draw_experiment(
                changed(self.base.recipe, {"seed": self.base.settings.seed + seed} | (keys or {})), table
            )

    def _fit(self, experiment: Experiment, validated: bool = False) -> Fitted:
        backbone = replace(self.backbone, settings=experiment.settings.model)
        with quietly():
            features = embed_images(experiment, backbone, SINGLE_PROCESS)
            experiment, classifier = fit_head(experiment, backbone, features, SINGLE_PROCESS)
            if not validated:
                return Fitted(experiment, backbone, None, Calibration(None, None))
            assert features
            folds = cross_validate(experiment, backbone, features, classifier)
            return Fitted(experiment, backbone, folds, calibrate(experiment, backbone, features, folds, SINGLE_PROCESS))

    def _tested(self, fitted: Fitted) -> tuple[np.ndarray, Rows]:
        """Returns which test images it gets right, and its predictions."""
        rows = fitted.experiment.split.test
        predicted = fitted.backbone.linear(self.features[rows]).argmax(1).cpu().numpy()
        return predicted == fitted.experiment.table.labels[rows], predicted

    def _summary(self, fitted: Fitted, rows: Rows) -> Summary:
        summary, features = Summary(fitted.experiment.table.classes, *fitted.calibration[:2]), self.features[rows]
        with torch.no_grad():
            summary.add(fitted.backbone.linear(features), features)
        return summary


def report(figures: Figures) -> None:
    rounds = list(figures)
    for name in rounds[0]:
        values = 100 * np.array([each[name] for each in rounds], float)
        print(f"{name}: {np.nanmean(values):.1f} ± {sem(values, nan_policy='omit'):.1f}, from {np.nanmin(values):.1f}")
        print("  by seed:", *values.round(1))


if __name__ == "__main__":
    report(getattr(Study(*sys.argv[2:]), sys.argv[1])())
