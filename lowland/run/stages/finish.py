"""The end of a run: it scores the model, calibrates it on images that it did not train on, and saves it."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowland.data.images import Rows
from lowland.data.split import fair_sample
from lowland.data.table import other_in
from lowland.heads.appearance import Appearance
from lowland.heads.calibration import HeldOut, confidence_of, fit_temperature
from lowland.models.backbone import Backbone
from lowland.models.embedding import Features, model_and_inputs
from lowland.models.scoring import (
    EvalLoader,
    accuracy,
    evaluations_of,
    largest_class,
    mean_accuracy,
    of_role,
    outputs,
    scores_of,
    shared_outputs,
)
from lowland.run.experiment import Experiment
from lowland.run.folder.journal import Journal
from lowland.run.folder.result import Agreement, ChosenHead, Result, as_fields, installed_versions, read_metrics
from lowland.run.folder.run_folder import SavedModel
from lowland.run.selection import Outcome
from lowland.run.stages.begin import Run
from lowland.run.stages.folds import FoldPredictions
from lowland.utils import hardware
from lowland.utils.distributed import DistributedContext

MOST_DESCRIBED = 1000
Predict = Callable[[Rows], Tensor]


class Calibration(NamedTuple):
    held_out: HeldOut | None
    appearance: Appearance | None
    agreement: Agreement | None = None
    logits: Tensor | None = None
    """Of the held-out images."""


def calibrate(
    experiment: Experiment,
    backbone: Backbone,
    features: Features | None,
    folds: FoldPredictions | None,
    distributed: DistributedContext,
) -> Calibration:
    model, inputs = model_and_inputs(backbone, experiment.table, features)
    predict = partial(shared_outputs, model, inputs, workers=int(experiment.settings.workers), distributed=distributed)
    held_out, logits = _held_out(experiment, backbone, predict, folds) or (None, None)
    agreement = _agreement(experiment, backbone, predict, calibrates=not held_out)
    return Calibration(held_out, _appearance(experiment, backbone, features, held_out, distributed), agreement, logits)


def _agreement(experiment: Experiment, backbone: Backbone, predict: Predict, calibrates: bool) -> Agreement | None:
    """Compares a student with its teacher. With no held-out label, the teacher's probabilities calibrate it."""
    table = experiment.table
    if table.taught is None or not len(rows := table.compared):
        return None
    logits, taught = predict(rows), torch.from_numpy(table.taught[rows]).double()
    if calibrates and backbone.head:
        backbone.scale_logits(1 / fit_temperature(logits, taught))
    return Agreement(share=(logits.argmax(1) == taught.argmax(1)).double().mean().item(), images=len(rows))


def _held_out(
    experiment: Experiment, backbone: Backbone, predict: Predict, folds: FoldPredictions | None
) -> tuple[HeldOut, Tensor] | None:
    """Fits a temperature to held-out images, and divides the backbone's head by it. That changes no predicted class.

    Returns the predictions that the model abstains by, and their logits. Held-out domains go first.
    """
    table, split, data = experiment.table, experiment.split, experiment.settings.data
    by_domain = bool(folds and folds.score["by_domain"])
    only_test_is_fair = table.suggested and len(split.test) and not table.are_suggested(split.test)
    if only_test_is_fair and not by_domain:
        role, rows, logits = "test", split.test, predict(split.test)
    elif folds and (by_domain or not len(split.val)):
        role, rows, logits = "cross-validated", *folds.fair()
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
    found = HeldOut(temperature, role, domains, rows, labels, predicted, confidence, table.are_suggested(rows), other)
    return found, logits.log_softmax(1) / temperature


def _appearance(
    experiment: Experiment,
    backbone: Backbone,
    features: Features | None,
    held_out: HeldOut | None,
    distributed: DistributedContext,
) -> Appearance | None:
    """Describes a sample of the held-out images.

    With none held out, it describes a frozen model's pool, or else the images on which a student is compared.
    """
    table, classes = experiment.table, len(experiment.table.classes)
    stored = features if backbone.settings.frozen else None
    rows = np.intersect1d(experiment.split.pool, stored.rows) if stored else table.compared
    if held_out:  # beside a held-out domain, the source domains show how far apart domains lie
        rows = held_out.rows if held_out.new_domains is None else np.union1d(held_out.rows, experiment.split.val)
    if not backbone.head or not len(rows := fair_sample(table, rows, MOST_DESCRIBED)):
        return None
    if stored:
        own = stored[rows]
    else:
        images = EvalLoader(table.images, backbone.preprocessing, backbone.precision)
        workers = int(experiment.settings.workers)
        own = outputs(backbone.features, images, rows, backbone.device, workers, distributed)
    predicted = backbone.linear(own.to(backbone.device)).argmax(1)
    return Appearance.of(own.cpu(), predicted.cpu(), classes, torch.from_numpy(table.domains[rows]))


def score(experiment: Experiment, backbone: Backbone, features: Features | None, run: Run, journal: Journal) -> Outcome:
    """Scores a backbone that no loop has trained, and logs that as the run's last step."""
    settings, table = experiment.settings, experiment.table
    model, inputs = model_and_inputs(backbone, table, features)
    sets = experiment.trainer.scored_sets()
    answers = evaluations_of([model], table, inputs, sets, int(settings.workers), run.distributed)[0].answers
    journal.numbers(settings.steps, {f"accuracy/{name}": accuracy(each) for name, each in answers.items()})
    return Outcome("last", settings.steps, answers)


def finish(
    experiment: Experiment,
    backbone: Backbone,
    outcome: Outcome,
    folds: FoldPredictions | None,
    calibration: Calibration,
    run: Run,
    journal: Journal,
    head: ChosenHead | None = None,
) -> Result:
    """Saves the model and, last of all, the result."""
    folder, settings, table = run.folder, experiment.settings, experiment.table
    if run.distributed.is_main:
        tested = of_role(outcome.answers, "test")
        journal.confusions(tested, table.classes, outcome.step)
        if folds:
            rows, logits = folds.fair()
            answers = {"cross-validated": torch.stack([torch.from_numpy(table.labels[rows]), logits.argmax(1)])}
            journal.confusions(answers, table.classes, outcome.step)
        times = [time for line in read_metrics(folder.metrics) if (time := line.get("time/seconds_per_step"))]
        result = Result(
            method=settings.method,
            **as_fields(scores_of(tested, table.classes)),
            val_accuracy=mean_accuracy(of_role(outcome.answers, "val")),
            selection=outcome.selection,
            step=outcome.step,
            seconds=run.seconds(),
            seconds_per_step=median(times or [0.0]),
            versions=installed_versions(),
            hardware=hardware.describe(run.device),
            processes=run.distributed.world_size,
            cross_validation=folds.score if folds else None,
            adapted_to=settings.data.target_domains,
            tested_on=tested_on(experiment),
            largest_class=largest_class(table.labels[experiment.split.test]) if tested else None,
            head=head,
            agreement=calibration.agreement,
            flops=outcome.flops,
            collapsed=outcome.collapsed,
        )
        if settings.model.frozen:
            journal.scores(result.scores(), outcome.step)
        timm_args = backbone.timm_args if settings.model.is_in_repository or settings.model.second else None
        weights = backbone.model.state_dict()
        model = SavedModel(weights, backbone.preprocessing, table.pixel_range, backbone.precision, timm_args)
        folder.finish(model, result, calibration.held_out, calibration.logits, calibration.appearance)
    return run.distributed.run_on_main(folder.read_result)


def tested_on(experiment: Experiment) -> str:
    """Says what the test images are, where "test accuracy" alone would promise more."""
    data = experiment.settings.data
    fold = [f"fold {data.fold + 1} of {data.folds}"] if data.folds else []
    return " of ".join(fold + experiment.place_of(experiment.split.test))
