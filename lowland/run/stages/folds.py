"""Cross-validates a frozen model, by fitting and training its head without each fold in turn."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from lowland.data.images import Mask, Rows
from lowland.data.split import fair_sample, without
from lowland.heads.appearance import Appearance
from lowland.heads.linear import linear
from lowland.models.backbone import Backbone
from lowland.models.embedding import Features
from lowland.models.scoring import largest_class, scores_of
from lowland.run.experiment import Experiment
from lowland.run.folder.journal import Journal
from lowland.run.folder.result import CrossValidation
from lowland.run.stages.head import fit_classifier
from lowland.run.stages.train import build_loop, train
from lowland.utils.distributed import SINGLE_PROCESS
from lowland.utils.messages import some, warn

if TYPE_CHECKING:
    from lowland.heads.classifier import FewLabelClassifier

MOST_COMPARED = 1000


class FoldPredictions(NamedTuple):
    """The logits of labeled images, each by a head that was fitted without its fold."""

    rows: Rows
    logits: Tensor
    counted: Rows
    """The places of those that the score is about."""
    score: CrossValidation

    def fair(self) -> tuple[Rows, Tensor]:
        return self.rows[self.counted], self.logits[self.counted]


def cross_validate(
    experiment: Experiment, backbone: Backbone, features: Features, classifier: "FewLabelClassifier | None" = None
) -> FoldPredictions | None:
    """Cross-validates as far as the labels allow. `classifier` is the run's, if this process has fitted it."""
    table, split, pool = experiment.table, experiment.split, experiment.head_pool
    classifier = classifier or fit_classifier(experiment, backbone, features)
    # The classifier's classes are sorted. On the labeling page, they may include an `other` that the table lacks.
    order, sorted_classes = np.searchsorted(classifier.classes_, table.classes), np.argsort(table.classes)

    def trained(head: nn.Linear, kept: Mask) -> nn.Linear:
        labeled, none = without(split.labeled, pool[~kept]), pool[:0]
        fold = replace(experiment, split=replace(split, labeled=labeled, pool=pool[kept], test=none, oracle=none))
        fold = fold.with_settings(compile=False, cuda_graph=False, track_curvature=False)
        own = backbone.with_own_head()
        own.take_head(linear(head.weight[order], head.bias[order]))
        train(build_loop(fold, own, features, SINGLE_PROCESS), own, Journal())
        return linear(own.linear.weight[sorted_classes], own.linear.bias[sorted_classes])

    found = classifier.cross_validate(np.isin(pool, table.at_random), trained if experiment.settings.steps else None)
    _warn_of_unscored(experiment, len(found.rows) if found else 0)
    lacking = experiment.classes_without_label
    if lacking and experiment.settings.data.classes and not (found and found.only_random):
        warn(f"The accuracy is unknown, since no image is labeled as {some(lacking)}. Label some of each class.")
        return None
    if not found:
        return None

    rows, logits, counted = pool[found.rows], found.logits[:, order], np.flatnonzero(found.counted[found.rows])
    images, places = int(found.counted.sum()), experiment.place_of(rows[counted])
    passes_for_a_sample = not places  # even random picks may not be one, if the heap has grown since
    if found.only_random:
        places.append(f"{images:,} random images")
    if experiment.has_several_sources:  # each was new to the head that predicted it
        places = ["new domains", *places[1:]]
    elif passes_for_a_sample and _misses_the_pool(experiment, features):
        places = ["images like the labeled ones"]
        warn(
            "Many unlabeled images look unlike all labeled ones, and the accuracy says nothing of them. "
            "For a figure about all images, label random ones, as `lowland label` lets you."
        )
    answers = torch.stack([torch.from_numpy(table.labels[rows]), logits.argmax(1)])[:, counted]
    scores = scores_of({"": answers}, table.classes)
    score = CrossValidation(
        accuracy=found.accuracy,
        interval=list(found.interval),
        labels_alone=found.labels_alone,
        images=images,
        folds=found.folds,
        by_domain=experiment.has_several_sources,
        tested_on=" of ".join(places),
        balanced_accuracy=scores["balanced_accuracy"] or 0.0,
        class_accuracy=scores["class_accuracy"],
        largest_class=largest_class(table.labels[rows[counted]]),
    )
    return FoldPredictions(rows, logits, counted, score)


def _misses_the_pool(experiment: Experiment, features: Features) -> bool:
    """Whether many of the unlabeled images lie far from the labeled ones, which are then no sample of them."""
    table, labeled = experiment.table, experiment.split.labeled
    rest = fair_sample(table, without(experiment.head_pool, labeled), MOST_COMPARED)
    labeled = fair_sample(table, labeled, MOST_COMPARED)
    own, others = features[labeled].cpu(), features[rest].cpu()
    labels = torch.from_numpy(table.labels[labeled])
    appearance = Appearance.of(own, labels, len(table.classes), torch.zeros_like(labels))
    if not (appearance and len(rest)):
        return False
    nearest = (others.double() @ normalize(appearance.sums[0]).T).argmax(1)
    return appearance.has_many_far(appearance.distances_of(others, nearest), nearest.numpy())


def _warn_of_unscored(experiment: Experiment, scored: int) -> None:
    labeled = experiment.split.labeled
    cause = "a class would be left with none. Label at least two of each class that share no origin"
    if experiment.has_several_sources:
        cause = "no other domain has their class. Label each class in at least two"
    if np.isin(labeled, experiment.table.seen).any():
        cause = f"{experiment.settings.model.start_from} has trained on them. Label other images"
    if unscored := len(labeled) - scored:
        warn(f"Cross-validation cannot score {unscored:,} of the {len(labeled):,} labeled images, since {cause}.")
