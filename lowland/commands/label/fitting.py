"""What the labels so far give: the page's guesses, and the accuracy that a run on them would state."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from lowland.commands.label.heap import Chunk, Heap
from lowland.commands.label.labels import State
from lowland.data.images import UNKNOWN
from lowland.data.split import Split
from lowland.data.table import OTHER
from lowland.heads.calibration import confidence_of, fit_temperature, likely_wrong
from lowland.heads.classifier import FewLabelClassifier, UselessNames
from lowland.heads.graph import Pool
from lowland.heads.what_to_label import most_useful
from lowland.models.embedding import Features
from lowland.run.experiment import Recipe, draw_experiment
from lowland.run.stages.folds import cross_validate
from lowland.run.stages.head import texts_of
from lowland.utils.messages import InputError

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


class Guesser:
    """Fits a classifier to the images that are embedded so far."""

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self._images: Chunk | None = None
        self._pools: dict[int, Pool] = {}  # by the number of classes

    @property
    def is_behind(self) -> bool:
        """Whether enough images have been embedded since the last fit to call for a new one."""
        known, now = len(self._images.paths) if self._images else 0, self.heap.embedded
        return now > (known if self.heap.is_embedded else GROWTH * known)

    def guesses(self, state: State) -> Guesses:
        if self.is_behind:
            self._images, self._pools = self.heap.so_far(), {}
        assert self._images is not None
        paths, _, features = self._images
        try:
            classifier = self._fit(self._images, state, self.heap.backbone.settings.reads_names)
        except UselessNames:  # the classes with no label wait for their first
            classifier = self._fit(self._images, state, reads_names=False)
        if not classifier:
            return Guesses({}, [])
        probabilities = torch.from_numpy(classifier.predict_proba(features))
        confidences, labels = (
            probabilities.amax(1).tolist(),
            classifier.classes_[probabilities.argmax(1).numpy()].tolist(),
        )
        by_path = {paths[row]: (labels[row], confidences[row]) for row in np.argsort(confidences, kind="stable")[::-1]}
        decided = np.array([path in state.decisions for path in paths])
        return Guesses(
            by_path, [paths[row] for row in most_useful(classifier.pool_.points, decided, QUEUE, probabilities)]
        )

    def _fit(self, images: Chunk, state: State, reads_names: bool) -> FewLabelClassifier | None:
        """Returns None unless there are two classes to tell apart."""
        backbone, settings, decisions = self.heap.backbone, self.heap.recipe.settings, state.decisions
        labels = [(path in decisions and decisions[path].label) or UNKNOWN for path in images.paths]
        classes = sorted(name for name in (*state.classes, OTHER) if name in labels or (reads_names and name != OTHER))
        if len(classes) < 2 or len(labels) < 3:
            return None
        kind, find_other = settings.model.fit_head, settings.model.find_other
        classifier = FewLabelClassifier(kind=kind, other=OTHER, find_other=find_other, widths=backbone.widths)  # type: ignore[arg-type]
        texts, pool = texts_of(backbone, classes, {}) if reads_names else {}, self._pools.get(len(classes))
        classifier.fit(images.features, labels, images.hashes, classes=classes, pool=pool, **texts)
        self._pools = {len(classes): classifier.pool_}
        return classifier


def verdict_of(recipe: Recipe, heap: Heap) -> Verdict:
    """Cross-validates as the run of `recipe` would, on those of its images that are embedded."""
    images = heap.so_far()
    places = {key: place for place, key in enumerate(images.hashes.tolist())}
    try:
        experiment = draw_experiment(recipe)
        rows = np.flatnonzero(np.isin(experiment.table.hashes, images.hashes))
        split = Split(**{role: own[np.isin(own, rows)] for role, own in vars(experiment.split).items()})
        features = Features(rows, images.features[[places[key] for key in experiment.table.hashes[rows].tolist()]])
        folds = (
            cross_validate(replace(experiment, split=split), heap.backbone, features) if len(split.labeled) else None
        )
    except InputError:  # the labels do not allow a run yet
        folds = None
    if not folds:
        return Verdict(None, {})
    table, score = experiment.table, folds.score
    labels, predicted = table.labels[folds.rows], folds.logits.argmax(1).numpy()
    confidence = confidence_of(folds.logits, fit_temperature(folds.logits, torch.from_numpy(labels)))
    wrong = np.flatnonzero(likely_wrong(labels, predicted, confidence))
    doubts = {
        table.images.name(folds.rows[place]): (table.classes[labels[place]], table.classes[predicted[place]])
        for place in wrong[np.argsort(-confidence[wrong])]
    }
    if table.are_suggested(folds.rows[folds.counted]) or score["images"] < FEWEST_TO_SCORE:
        return Verdict(None, doubts)
    low, high = score["interval"]
    scored_on = score.get("tested_on") or f"{score['images']:,} labeled images"
    return Verdict(
        {"share": score["accuracy"], "low": low, "high": high, "images": score["images"], "on": scored_on}, doubts
    )
