"""The end of a run: its scores, its model and its result."""

from statistics import median

import torch

from lowland.common.evaluation.embedding import model_and_inputs
from lowland.common.evaluation.outputs import evaluations_of
from lowland.common.evaluation.scores import accuracy, largest_class, mean_accuracy, of_role, scores_of
from lowland.common.experiment import Experiment
from lowland.common.models.backbone import Backbone
from lowland.common.runs.journal import Journal
from lowland.common.runs.result import Result, as_fields, installed_versions, read_metrics
from lowland.common.runs.run_folder import SavedModel
from lowland.common.stages.begin import Run
from lowland.common.stages.calibrate import Calibration
from lowland.common.stages.embed import Embedded
from lowland.common.stages.folds import Folds
from lowland.common.training.selection import Outcome
from lowland.common.utils import hardware


def score(experiment: Experiment, backbone: Backbone, embedded: Embedded | None, run: Run, journal: Journal) -> Outcome:
    """Scores a backbone that no loop has trained, and logs that as the run's last step."""
    settings, table = experiment.settings, experiment.table
    model, inputs = model_and_inputs(backbone, table, embedded.features if embedded else None)
    sets = experiment.scored_sets()
    answers = evaluations_of([model], table, inputs, sets, int(settings.workers), run.distributed)[0].answers
    journal.numbers(settings.steps, {f"accuracy/{name}": accuracy(each) for name, each in answers.items()})
    return Outcome("last", settings.steps, answers)


def finish(
    experiment: Experiment,
    backbone: Backbone,
    outcome: Outcome,
    folds: Folds | None,
    calibration: Calibration,
    run: Run,
    journal: Journal,
) -> Result:
    """Saves the model and, last of all, the result."""
    folder, settings, table = run.folder, experiment.settings, experiment.table
    if run.distributed.is_main:
        tested = of_role(outcome.answers, "test")
        journal.confusions(tested, table.classes, outcome.step)
        if folds:
            labels = torch.from_numpy(table.labels[folds.rows])
            answers = {"cross-validated": torch.stack([labels, folds.logits.argmax(1)])}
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
            head=experiment.head,
            agreement=calibration.agreement,
            flops=outcome.flops,
            collapsed=outcome.collapsed,
        )
        if settings.model.frozen:
            journal.scores(result.scores(), outcome.step)
        timm_args = backbone.timm_args if settings.model.is_in_repository or settings.model.second else None
        weights = backbone.model.state_dict()
        model = SavedModel(weights, backbone.preprocessing, table.pixel_range, backbone.precision, timm_args)
        folder.finish(model, result, calibration.held_out, calibration.appearance)
    return run.distributed.run_on_main(folder.read_result)


def tested_on(experiment: Experiment) -> str:
    """Says what the test images are, where "test accuracy" alone would promise more."""
    data = experiment.settings.data
    fold = [f"fold {data.fold + 1} of {data.folds}"] if data.folds else []
    return " of ".join(fold + experiment.place_of(experiment.split.test))
