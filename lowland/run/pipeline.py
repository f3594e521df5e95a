"""A run is a sequence of stages: read, split, [embed, fit a head], [train], calibrate, finish."""

from lowland.run.experiment import Experiment, Recipe
from lowland.run.folder.result import Result
from lowland.run.stages.backbone import first_backbone
from lowland.run.stages.begin import Run, announce, explaining_faults, open_run, read
from lowland.run.stages.finish import calibrate, finish, score
from lowland.run.stages.folds import cross_validate
from lowland.run.stages.head import chosen_head, embed_images, fit_head
from lowland.run.stages.names import require_readable_names
from lowland.run.stages.provenance import draw_split
from lowland.run.stages.settle import settle
from lowland.run.stages.train import build_loop, frozen_trunk, train
from lowland.utils.messages import each_warning_once


def run_stages(recipe: Recipe, run: Run) -> Result:
    """Takes a new or a stopped run to its result. Every process goes through it, and only the main one writes."""
    distributed = run.distributed
    table = read(recipe, run)
    experiment = Experiment(recipe, table, run.stored.split) if run.stored else draw_split(recipe, table)
    backbone = first_backbone(experiment, run.device, distributed, run.checkpoint)
    if not run.stored:
        require_readable_names(experiment, backbone)
    experiment = settle(experiment, backbone, distributed)
    announce(experiment, recipe, run)

    with explaining_faults(experiment, run):
        features = embed_images(experiment, backbone, distributed, resuming=bool(run.checkpoint))
        classifier = loop = folds = trunk = None
        if experiment.fits_head and not run.checkpoint:
            experiment, classifier = fit_head(experiment, backbone, features, distributed)
        if experiment.settings.steps:
            loop = build_loop(experiment, backbone, features, distributed, run.checkpoint)
            trunk = frozen_trunk(loop, backbone)

        # Nothing is written before this, so bad input leaves no run behind.
        parameters = classifier and classifier.get_params()
        with open_run(experiment, backbone, run, trunk, head_parameters=parameters) as journal:
            outcome = train(loop, backbone, journal) if loop else score(experiment, backbone, features, run, journal)
            if features and experiment.cross_validates:
                with each_warning_once():
                    folds = distributed.run_on_main(lambda: cross_validate(experiment, backbone, features, classifier))
            calibration = calibrate(experiment, backbone, features, folds, distributed)
            chosen = chosen_head(classifier, experiment, backbone)
            return finish(experiment, backbone, outcome, folds, calibration, run, journal, chosen)
