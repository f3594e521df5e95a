"""Fits the head to the labels so far, by the stages of a run. The page's guesses and accuracy come from that head."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from lowland.common.data.images import UNKNOWN, Files, Rows
from lowland.common.data.scan import THUMBNAIL
from lowland.common.data.sources.aliases import AT_RANDOM
from lowland.common.data.split import Split
from lowland.common.data.table import OTHER, ImageTable
from lowland.common.evaluation.embedding import Features
from lowland.common.experiment import Experiment
from lowland.common.features.calibration import confidence_of, fit_temperature, likely_wrong
from lowland.common.features.validation import accuracy_interval
from lowland.common.features.what_to_label import most_useful
from lowland.common.models.backbone import Backbone
from lowland.common.stages.auto_head import UselessNames
from lowland.common.stages.embed import Embedded
from lowland.common.stages.folds import cross_validate
from lowland.common.stages.head import fit_head
from lowland.common.utils.distributed import SINGLE_PROCESS
from lowland.labeling.heap import Heap, Part
from lowland.labeling.labels import State

QUEUE = 20  # how many images each fit proposes to label next
GROWTH = 1.25  # the neighbor graph is made anew once the embedded images have grown by this factor
FEWEST_TO_SCORE = 5


class Guesses(NamedTuple):
    by_path: dict[str, tuple[str, float]]
    """Each embedded image's class and confidence, the surest first."""
    useful: list[str]
    """The paths of the images to label next."""


class Verdict(NamedTuple):
    accuracy: dict[str, Any] | None
    """By cross-validation, on the images that were picked at random."""
    doubts: dict[str, tuple[str, str]]
    """By path, each label that looks wrong, with the class that it seems to be."""


@dataclass
class Fit:
    experiment: Experiment
    backbone: Backbone
    embedded: Embedded
    paths: list[str]
    decided: Rows
    at_random: Rows

    @torch.no_grad()
    def guesses(self) -> Guesses:
        probabilities = self.backbone.linear(self.embedded.features.values).softmax(1)
        confidences, labels = (each.tolist() for each in probabilities.max(1))
        classes, order = self.experiment.table.classes, np.argsort(confidences, kind="stable")[::-1]
        by_path = {self.paths[row]: (classes[labels[row]], confidences[row]) for row in order}
        useful = most_useful(self.embedded.smoothed.values, probabilities, torch.from_numpy(self.decided), QUEUE)
        return Guesses(by_path, [self.paths[row] for row in useful])

    def verdict(self) -> Verdict:
        if not (folds := cross_validate(self.experiment, self.backbone, self.embedded, SINGLE_PROCESS)):
            return Verdict(None, {})
        table = self.experiment.table
        labels, predicted = table.labels[folds.rows], folds.logits.argmax(1).numpy()
        confidence = confidence_of(folds.logits, fit_temperature(folds.logits, torch.from_numpy(labels)))
        wrong = np.flatnonzero(likely_wrong(labels, predicted, confidence))
        doubts = {
            self.paths[folds.rows[place]]: (table.classes[labels[place]], table.classes[predicted[place]])
            for place in wrong[np.argsort(-confidence[wrong])]
        }
        if len(self.at_random) < FEWEST_TO_SCORE:
            return Verdict(None, doubts)
        # The only label of a class may be in no fold. Without that label, the head would have missed it.
        right = np.isin(self.at_random, folds.rows[predicted == labels])
        low, high = accuracy_interval(right, table.origins[self.at_random])
        return Verdict({"share": right.mean(), "low": low, "high": high, "images": len(right)}, doubts)


class Fitter:
    def __init__(self, heap: Heap) -> None:
        self.heap, self.backbone = heap, heap.backbone
        self._part: Part | None = None
        self._embedded: Embedded | None = None

    @property
    def is_behind(self) -> bool:
        """Whether enough images have been embedded since the last fit to call for a new one."""
        known, now = len(self._part.paths) if self._part else 0, self.heap.embedded
        return now > (known if self.heap.is_embedded else GROWTH * known)

    def fit(self, state: State) -> Fit | None:
        """Fits the head to the embedded images, unless there are not yet two classes to tell apart."""
        if self.is_behind:
            self._part, self._embedded = self.heap.so_far(), None
        assert self._part is not None
        try:
            return self._fit(self._part, state, self.backbone.settings.reads_names)
        except UselessNames:  # the classes with no label wait for their first
            return self._fit(self._part, state, reads_names=False)

    def _fit(self, part: Part, state: State, reads_names: bool) -> Fit | None:
        paths, decisions = part.paths, state.decisions
        decided = np.array([row for row, path in enumerate(paths) if path in decisions], np.int64)
        given = {row: label for row in decided if (label := decisions[paths[row]].label)}
        used = set(given.values())
        classes = sorted(name for name in (*state.classes, OTHER) if name in used or (reads_names and name != OTHER))
        if len(classes) < 2 or len(paths) < 3:
            return None

        table = self._table(part, classes, given)
        every, labeled = np.arange(len(paths)), np.array(list(given), np.int64)
        split = Split(labeled, every, every[:0], every[:0], every[:0])
        count = max(2, len(state.classes))
        if not self._embedded or self._embedded.classes != count:  # otherwise the last fit's neighbor graph serves
            self._embedded = Embedded(Features(every, part.features), every, count, self.backbone.blocks)
        experiment = fit_head(Experiment(self.heap.recipe, table, split), self.backbone, self._embedded, SINGLE_PROCESS)
        at_random = np.array([row for row in given if decisions[paths[row]].picked == AT_RANDOM], np.int64)
        return Fit(experiment, self.backbone, self._embedded, paths, decided, at_random)

    def _table(self, part: Part, classes: list[str], given: dict[int, str]) -> ImageTable:
        """Returns the table of the embedded images. Scanning them for near copies is left to the run."""
        count, pixel_range = len(part.paths), self.heap.recipe.settings.data.pixel_range
        labels, unknown = np.full(count, UNKNOWN), np.full(count, UNKNOWN)
        labels[list(given)] = [classes.index(name) for name in given.values()]
        return ImageTable(
            name="",
            images=Files(part.paths, pixel_range),
            hashes=part.hashes,
            likeness=part.hashes,
            splits=np.zeros(count, np.int64),
            labels=labels,
            classes=classes,
            domains=unknown,
            domain_names=[],
            groups=unknown,
            group_names=[],
            marks=[()] * count,
            origins=np.unique(part.hashes, return_inverse=True)[1],
            thumbnails=np.broadcast_to(np.uint8(0), (count, THUMBNAIL, THUMBNAIL)),
            channels=3,
            pixel_range=pixel_range,
            faults={},
        )
