"""Predicts labeled images that the model did not train on, by which it is scored and calibrated."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lowland.common.data.images import UNKNOWN, Rows
from lowland.common.data.split import folds_of, without
from lowland.common.evaluation.embedding import model_and_inputs
from lowland.common.evaluation.outputs import shared_outputs
from lowland.common.experiment import Experiment
from lowland.common.features.calibration import HeldOut, fit_temperature
from lowland.common.features.heads import logistic_head
from lowland.common.features.validation import Mask, accuracy_interval, cross_validated
from lowland.common.models.backbone import Backbone
from lowland.common.runs.journal import Journal
from lowland.common.runs.result import CrossValidation
from lowland.common.stages.head import Embedded, fit_head
from lowland.common.stages.train import build_loop, train
from lowland.common.utils.console import each_warning_once, warn
from lowland.common.utils.distributed import SINGLE_PROCESS, DistributedContext

FOLDS = 5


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


def calibrate(
    experiment: Experiment,
    backbone: Backbone,
    embedded: Embedded | None,
    folds: Folds | None,
    distributed: DistributedContext,
) -> HeldOut | None:
    """Fits a temperature on the validation images, or else on the folds, and divides the backbone's head by it."""
    table, rows = experiment.table, experiment.split.val
    if len(rows):
        model, inputs = model_and_inputs(backbone, table, embedded.features if embedded else None)
        logits = shared_outputs(model, inputs, rows, int(experiment.settings.workers), distributed)
    elif folds:
        rows, logits = folds.rows, folds.logits
    else:
        return None
    temperature = 1.0  # only a linear head can hold another
    if backbone.head:
        temperature = fit_temperature(logits, torch.from_numpy(table.labels[rows]))
        backbone.scale_logits(1 / temperature)
    return HeldOut.of(rows, logits, table.labels[rows], temperature)


def _cross_validate(experiment: Experiment, backbone: Backbone, embedded: Embedded) -> Folds | None:
    table, split, pool = experiment.table, experiment.split, experiment.split.pool
    folds, units = folds_of(table, pool, split.labeled, FOLDS, experiment.settings.split_seed)
    is_labeled = np.isin(pool, split.labeled)
    scored = is_labeled & (folds != UNKNOWN)
    if never := len(split.labeled) - int(scored.sum()):
        warn(
            f"Cross-validation cannot score {never:,} of the {len(split.labeled):,} labeled images, since a class "
            "would be left with none. Label at least two of each class, which are not copies or of one group."
        )
    if not scored.any():
        return None
    features, labels = embedded.features[pool], torch.from_numpy(table.labels[pool])

    def as_the_run_does(kept: Mask) -> nn.Linear:
        none = pool[:0]
        rest = replace(split, labeled=without(split.labeled, pool[~kept]), pool=pool[kept], test=none, oracle=none)
        fold = replace(experiment, split=rest).with_settings(compile=False, cuda_graph=False, track_curvature=False)
        own = backbone.copy()
        if fold.fits_head:
            fit_head(fold, own, embedded, SINGLE_PROCESS)
        if fold.settings.steps:
            train(build_loop(fold, own, embedded, SINGLE_PROCESS), own, Journal())
        return own.linear

    def by_labels_alone(kept: Mask) -> nn.Linear:
        known = np.flatnonzero(kept & is_labeled)
        return logistic_head(features[known], labels[known].to(features.device), embedded.classes)

    logits = cross_validated(as_the_run_does, features, folds, scored)
    right = (logits.argmax(1) == labels[scored]).numpy()
    right_alone = cross_validated(by_labels_alone, features, folds, scored).argmax(1) == labels[scored]
    score = CrossValidation(
        accuracy=float(right.mean()),
        interval=list(accuracy_interval(right, units[scored])),
        labels_alone=right_alone.double().mean().item(),
        images=len(right),
        folds=len(np.unique(folds[scored])),
    )
    return Folds(pool[scored], logits, score)
