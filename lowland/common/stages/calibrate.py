"""Calibrates a model on labeled images that it did not train on, and records what those look like."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from lowland.common.data.split import fair_sample
from lowland.common.data.table import other_in
from lowland.common.evaluation.embedding import model_and_inputs
from lowland.common.evaluation.outputs import EvalLoader, outputs, shared_outputs
from lowland.common.experiment import Experiment
from lowland.common.features.appearance import Appearance
from lowland.common.features.calibration import HeldOut, confidence_of, fit_temperature
from lowland.common.models.backbone import Backbone
from lowland.common.runs.result import Agreement
from lowland.common.stages.embed import Embedded
from lowland.common.stages.folds import Folds
from lowland.common.utils.distributed import DistributedContext

MOST_DESCRIBED = 1000


class Calibration(NamedTuple):
    held_out: HeldOut | None
    appearance: Appearance | None
    agreement: Agreement | None = None


def calibrate(
    experiment: Experiment,
    backbone: Backbone,
    embedded: Embedded | None,
    folds: Folds | None,
    distributed: DistributedContext,
) -> Calibration:
    held_out = _held_out(experiment, backbone, embedded, folds, distributed)
    agreement = _agreement(experiment, backbone, embedded, not held_out, distributed)
    return Calibration(held_out, _appearance(experiment, backbone, embedded, held_out, distributed), agreement)


def _agreement(
    experiment: Experiment,
    backbone: Backbone,
    embedded: Embedded | None,
    calibrates: bool,
    distributed: DistributedContext,
) -> Agreement | None:
    """Compares a student with its teacher. With no held-out label, the teacher's probabilities calibrate it."""
    table = experiment.table
    if table.taught is None or not len(rows := table.compared):
        return None
    model, inputs = model_and_inputs(backbone, table, embedded.features if embedded else None)
    logits = shared_outputs(model, inputs, rows, int(experiment.settings.workers), distributed)
    taught = torch.from_numpy(table.taught[rows]).double()
    if calibrates and backbone.head:
        backbone.scale_logits(1 / fit_temperature(logits, taught))
    return Agreement(share=(logits.argmax(1) == taught.argmax(1)).double().mean().item(), images=len(rows))


def _held_out(
    experiment: Experiment,
    backbone: Backbone,
    embedded: Embedded | None,
    folds: Folds | None,
    distributed: DistributedContext,
) -> HeldOut | None:
    """Fits a temperature to held-out images, and divides the backbone's head by it. That changes no predicted class.

    Returns the predictions that the model abstains by, which are of whole held-out domains where there are any.
    """
    table, split, data = experiment.table, experiment.split, experiment.settings.data
    model, inputs = model_and_inputs(backbone, table, embedded.features if embedded else None)
    predict = partial(shared_outputs, model, inputs, workers=int(experiment.settings.workers), distributed=distributed)
    by_domain = bool(folds and folds.score["by_domain"])
    only_test_is_fair = table.suggested and len(split.test) and not table.are_suggested(split.test)
    if only_test_is_fair and not by_domain:
        role, rows, logits = "test", split.test, predict(split.test)
    elif folds and (by_domain or not len(split.val)):
        role, rows, logits = "cross-validated", folds.rows, folds.logits
    elif len(split.val):
        role, rows, logits = "validation", split.val, predict(split.val)
    elif len(split.test) and not table.is_benchmark:  # a benchmark's test images leave no trace in the model
        role, rows, logits = "test", split.test, predict(split.test)
    else:
        return None
    # Only a linear head can hold a temperature.
    temperature = fit_temperature(logits, torch.from_numpy(table.labels[rows])) if backbone.head else 1.0
    if data.test_domains and not (by_domain or data.target_domains):
        role, rows, logits, by_domain = "test", split.test, predict(split.test), True
    if backbone.head:
        backbone.scale_logits(1 / temperature)
    domains, predicted = table.domains[rows] if by_domain else None, logits.argmax(1).numpy()
    labels, confidence = table.labels[rows], confidence_of(logits, temperature)
    other = other_in(table.classes) if len(table.classes) > 2 else None
    return HeldOut(temperature, role, domains, rows, labels, predicted, confidence, table.are_suggested(rows), other)


def _appearance(
    experiment: Experiment,
    backbone: Backbone,
    embedded: Embedded | None,
    held_out: HeldOut | None,
    distributed: DistributedContext,
) -> Appearance | None:
    """Describes a sample of the held-out images.

    With none held out, it describes a frozen model's pool, or else the images on which a student is compared.
    """
    table, classes = experiment.table, len(experiment.table.classes)
    stored = embedded.features if embedded and backbone.settings.frozen else None
    rows = np.intersect1d(experiment.split.pool, stored.rows) if stored else table.compared
    if held_out:  # beside a held-out domain, the source domains show how far apart domains lie
        rows = held_out.rows if held_out.new_domains is None else np.union1d(held_out.rows, experiment.split.val)
    if not backbone.head or not len(rows := fair_sample(table, rows, MOST_DESCRIBED)):
        return None
    if stored:
        features = stored[rows]
    else:
        images = EvalLoader(table.images, backbone.preprocessing, backbone.precision)
        workers = int(experiment.settings.workers)
        features = outputs(backbone.features, images, rows, backbone.device, workers, distributed)
    predicted = backbone.linear(features.to(backbone.device)).argmax(1)
    return Appearance.of(features.cpu(), predicted.cpu(), classes, torch.from_numpy(table.domains[rows]))
