"""Cross-validates a frozen model, by fitting and training its head without each fold in turn."""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lowland.common.data.images import Rows
from lowland.common.data.split import without
from lowland.common.evaluation.scores import largest_class, scores_of
from lowland.common.experiment import Experiment
from lowland.common.features.heads import constant_head, logistic_head
from lowland.common.features.validation import FEWEST_AT_RANDOM, Mask, accuracy_interval, cross_validated
from lowland.common.models.backbone import Backbone
from lowland.common.runs.journal import Journal
from lowland.common.runs.result import CrossValidation
from lowland.common.stages.auto_head import AutoHeadOfRun
from lowland.common.stages.deal import deal_of
from lowland.common.stages.embed import Embedded
from lowland.common.stages.head import fit_head
from lowland.common.stages.names import head_of_names
from lowland.common.stages.train import build_loop, train
from lowland.common.utils.console import each_warning_once, warn
from lowland.common.utils.distributed import SINGLE_PROCESS, DistributedContext
from lowland.common.utils.errors import some


class Folds(NamedTuple):
    """What cross-validation found."""

    rows: Rows
    logits: Tensor
    score: CrossValidation


def cross_validate(
    experiment: Experiment, backbone: Backbone, embedded: Embedded | None, distributed: DistributedContext
) -> Folds | None:
    """Cross-validates a frozen model that lacks test or validation images, as far as its labels allow."""
    if not (embedded and experiment.cross_validates):
        return None
    with each_warning_once():
        return distributed.run_on_main(partial(_cross_validate, experiment, backbone, embedded))


def _cross_validate(experiment: Experiment, backbone: Backbone, embedded: Embedded) -> Folds | None:
    table, split, pool = experiment.table, experiment.split, embedded.pool
    folds, origins, units, scored = deal_of(experiment, embedded.features, pool)
    is_labeled = np.isin(pool, split.labeled)
    if experiment.is_zero_shot:  # the head can be scored on a class that no other fold has
        folds, scored = folds.clip(min=0), ~np.isin(pool, table.seen)
    if never := len(split.labeled) - int(scored.sum()):
        cause = "a class would be left with none. Label at least two of each class that share no origin"
        if experiment.has_several_sources:
            cause = "no other domain has their class. Label each class in at least two"
        if np.isin(split.labeled, table.seen).any():
            cause = f"{experiment.settings.model.start_from} has trained on them. Label other images"
        warn(f"Cross-validation cannot score {never:,} of the {len(split.labeled):,} labeled images, since {cause}.")
    fair = scored & np.isin(pool, table.at_random)  # a model's picks are easier or harder than most images
    only_fair = fair.sum() >= FEWEST_AT_RANDOM
    scored = fair if only_fair else scored
    lacking = experiment.classes_without_label
    if lacking and experiment.settings.data.classes and not only_fair:
        warn(f"The accuracy is unknown, since no image is labeled as {some(lacking)}. Label some of each class.")
        return None
    if not scored.any():
        return None
    features, labels = embedded.features[pool], torch.from_numpy(table.labels[pool])

    from_names = cache(partial(head_of_names, experiment, backbone))
    head_without = experiment.head_without or AutoHeadOfRun(experiment, backbone, embedded).without

    def as_the_run_does(kept: Mask) -> nn.Linear:
        none = pool[:0]
        rest = replace(split, labeled=without(split.labeled, pool[~kept]), pool=pool[kept], test=none, oracle=none)
        fold = replace(experiment, split=rest).with_settings(compile=False, cuda_graph=False, track_curvature=False)
        own = backbone.with_own_head()
        if fold.fits_head and backbone.settings.fit_head == "text":
            own.linear.load_state_dict(from_names().state_dict())
        elif fold.fits_head and experiment.chooses_head:
            own.linear.load_state_dict(head_without(kept, len(table.classes)).state_dict())
        elif fold.fits_head:
            fit_head(fold, own, embedded, SINGLE_PROCESS)
        if fold.settings.steps:
            train(build_loop(fold, own, embedded, SINGLE_PROCESS), own, Journal())
        return own.linear

    def by_labels_alone(kept: Mask) -> nn.Linear:
        known = np.flatnonzero(kept & is_labeled)
        if not len(known):
            return constant_head(features.shape[1], len(table.classes))
        return logistic_head(features[known], labels[known].to(features.device), len(table.classes))

    truth = torch.from_numpy(table.labels[pool[scored]])
    logits = cross_validated(as_the_run_does, features, folds, origins, scored)
    right = (logits.argmax(1) == truth).numpy()
    right_alone = cross_validated(by_labels_alone, features, folds, origins, scored).argmax(1) == truth
    places = experiment.place_of(pool[scored])
    if only_fair:
        places.append(f"{len(right):,} random images")
    if experiment.has_several_sources:  # each was new to the head that predicted it
        places = ["new domains", *places[1:]]
    balanced = scores_of({"": torch.stack([truth, logits.argmax(1)])}, table.classes)["balanced_accuracy"]
    assert balanced is not None
    score = CrossValidation(
        accuracy=float(right.mean()),
        interval=list(accuracy_interval(right, units[scored])),
        labels_alone=right_alone.double().mean().item(),
        images=len(right),
        folds=len(np.unique(folds[scored])),
        by_domain=experiment.has_several_sources,
        tested_on=" of ".join(places),
        balanced_accuracy=balanced,
        largest_class=largest_class(truth.numpy()),
    )
    return Folds(pool[scored], logits, score)
